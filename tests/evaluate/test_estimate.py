import pytest

from draftsmith import evaluate_drafter
from draftsmith.evaluate.prediction.cost_model import CostModel


def test_the_model_is_the_closed_formula():
    model = CostModel([0.7], 0.1, 0.1)
    for length in model.lengths:
        assert model.time_per_token(length) == pytest.approx((0.1 * length + 1) * (1 - 0.7) / (1 - 0.7 ** (length + 1)))
    assert model.best_length() == 4
    assert model.break_even() == pytest.approx(0.1)  # where one token pays for its step: 1 + a = 1 + r
    assert CostModel([0.7], 2.0, 2.0).break_even() is None


def test_acceptance_by_position_one_pass_drafting_and_measured_passes():
    model = CostModel([0.5, 0.4], first_step=0.2, further_step=0.0, verify=[1.0, 1.1, 1.3])
    assert (model.tokens(3), model.cost(1), model.cost(3)) == pytest.approx((1 + 0.5 + 0.2 + 0.08, 1.3, 1.5))


def test_the_command_prints_the_table_the_best_length_and_the_break_even(run):
    status, printed, _ = run("estimate", "--acceptance", 0.7, "--cost-ratio", 0.1)
    assert status == 0
    assert "0.7 (given) 0.65 0.55 0.51 0.50 0.51" in " ".join(printed.split())
    assert "Best K: 4, with 2.77 tokens per round and a speedup of 1.98×." in printed
    assert "Break-even acceptance: 0.10." in printed


def test_given_results_it_puts_predicted_beside_measured(run, medusa, prompts, tmp_path):
    found = evaluate_drafter(medusa, data=prompts, limit=8, num_speculative_tokens=2, out=tmp_path / "out")
    printed = run("estimate", tmp_path / "out" / "results.json")[1]
    predicted = 1 / CostModel.measured(found).time_per_token(2)
    assert (
        f"At K=2: predicted {predicted:.2f}×, measured {found.headline['by_proposer']['drafter']['speedup']:.2f}×."
        in printed
    )
    assert "K=4" in printed and "K=5" not in printed  # it has four heads


@pytest.mark.parametrize(
    "arguments",
    [
        [],
        ["--acceptance", 0.5],
        ["--acceptance", 1.5, "--cost-ratio", 0.1],
        ["--acceptance", "nan", "--cost-ratio", 0.1],
        ["--acceptance", 0.5, "--cost-ratio", 0.1, "--verify-cost", "1,x"],
        ["missing.json"],
    ],
)
def test_bad_input_is_a_clear_error(run, arguments):
    status, printed, log = run("estimate", *arguments)
    assert (status, printed, log.startswith("Error: ")) == (2, "", True)
