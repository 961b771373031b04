"""Predictions for an engine, and the one chain length that all commands arrive at."""

import json
import shlex
import shutil
from dataclasses import replace

import pytest

from benchmarks.roofline import PUBLISHED, predicted, work_of
from draftsmith import DraftsmithError, Evaluation, evaluate_drafter, export_drafter, train_drafter
from draftsmith.evaluate.prediction.cost_model import CostModel, monotone
from draftsmith.evaluate.prediction.roofline import Machine, Roofline
from draftsmith.formats.folder import DrafterFolder
from draftsmith.models.footprint import Work
from draftsmith.models.loading.target import load_target
from draftsmith.report.verdict import remarks
from tests import tiny


@pytest.fixture(scope="module")
def trained(llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("for-vllm")
    data = {"data__sources": tiny.write_rows(folder / "rows.jsonl", tiny.questions(60)), "data__test_prompts": 8}
    data |= {"data__cache_dir": str(folder / "cache")}
    train_drafter(tiny.recipe(llama, folder / "run", method="eagle3", engine="vllm", **data))
    return folder / "run"


def length_of(export):
    return json.loads(shlex.split(export.command)[4])["num_speculative_tokens"]


@pytest.mark.parametrize("row", [row for row in PUBLISHED if row.speculative])
def test_the_roofline_is_near_the_published_figures_that_it_was_not_fitted_to(row):
    plain, speculative = predicted(row)
    ours, theirs = (speculative / plain, row.speculative / row.plain) if row.plain else (speculative, row.speculative)
    assert ours == pytest.approx(theirs, rel=0.25)


def test_shapes_are_counted_from_the_configs(llama, target, tmp_path):
    layer = 2 * 32 * 32 + 2 * 32 * 16 + 3 * 32 * 48 + 2 * 32
    head = tiny.random_head(target, tmp_path / "head", "eagle", draft_vocab_size=100)
    roofline = Roofline.of(DrafterFolder.open(str(head)), llama)
    assert roofline.target == Work(
        3, 3 * layer + 258 * 32, kv_bytes=3 * 2 * 16 * 2, attention_flops=3 * 4 * 32, output=258 * 32
    )
    assert (roofline.drafter.layers, roofline.drafter.dense) == (1, layer - 32 + 64 * 32 + 100 * 32)

    mixture = Work.of_model(load_target(tiny.build(tmp_path / "mixture", "mixtral")).lm)
    assert (mixture.experts, mixture.visited) == (3 * 4 * 3 * 32 * 48, 2 / 4)


def test_verifying_costs_more_in_a_mixture_and_under_load_and_a_large_target_gets_more_gpus():
    dense, h100 = work_of("Qwen3-8B"), Machine.parse("H100")
    mixture = replace(dense, dense=1e9, experts=16 * (dense.dense - 1e9), visited=1 / 16)

    def five_tokens(work, sequences):
        return h100.seconds(work, sequences, 5, 1000) / h100.seconds(work, sequences, 1, 1000)

    assert h100.seconds(mixture, 1, 1, 1000) == pytest.approx(h100.seconds(dense, 1, 1, 1000))
    assert five_tokens(dense, 1) < 1.05 and min(five_tokens(mixture, 1), five_tokens(dense, 256)) > 2
    assert [h100.holding(each).name for each in (dense, mixture)] == ["H100", "4 × H100"]
    assert Machine.parse("3.35e12, 989e12").seconds(dense, 1, 1, 1) == h100.seconds(dense, 1, 1, 1)


@pytest.mark.parametrize("text", ["h1000", "0xh100", "3.35,989", "nan,1e12", "1e12", ""])
def test_unknown_hardware_is_refused(text):
    with pytest.raises(DraftsmithError, match="There is no hardware"):
        Machine.parse(text)


def test_a_dip_in_the_measured_costs_does_not_decide_the_length():
    assert monotone([1, 3, 2, 2.2, 4]) == pytest.approx([1, 2.4, 2.4, 2.4, 4])
    chain, steps = {"longest": 4, "conditional_acceptance": [0.7]}, {"first_draft_step": 0.1, "further_draft_step": 0.1}
    noisy = [1, 1.3, 1.05, 1.25, 1.25]
    assert CostModel([0.7], 0.1, 0.1, noisy, 4).best_length() == 2
    assert CostModel.of(chain, steps | {"verify": noisy}).best_length() == 4


def test_with_an_engine_the_summary_the_report_and_the_card_lead_with_its_chain(run, trained, tmp_path):
    deployment = Evaluation.load(trained).deployment
    first, leading = deployment["by_concurrency"][0], "Predicted for vLLM, with one request at a time: a chain of"
    assert [row["batch_size"] for row in deployment["by_concurrency"]] == [1, 8, 32, 128]
    assert f"<h1>{leading} {first['num_speculative_tokens']}" in (trained / "report.html").read_text()
    printed = run("eval", trained, "--engine", "vllm", "--acceptance-only")[1]
    assert leading in printed and printed.index("predicted speedup") < printed.index("drafter alone")
    printed = run("eval", trained, "--engine", "vllm", "--acceptance-only", "--limit", 2)[1]
    assert "×" not in printed and "There is no predicted speedup: it takes 5 prompts" in printed

    export = export_drafter(trained, format="vllm", out=tmp_path / "out")
    card = (export.folder / "README.md").read_text()
    assert card.index(leading) < card.index("## Use") and length_of(export) == first["num_speculative_tokens"]


def test_a_run_too_short_for_a_forecast_says_so(trained):
    assert "There is no forecast for twice the time" in (trained / "report.html").read_text()


def test_a_forecast_without_a_chain_does_not_blame_the_curve(trained):
    results = Evaluation.load(trained)
    results = replace(results, training=results.training | {"growth": 0.1}, chain=None, headline=None)
    assert "no chain was measured" in "\n".join(remarks(results))


def test_a_forecast_that_lost_its_metrics_says_so(llama, prompts, tmp_path):
    train_drafter(recipe := tiny.recipe(llama, tmp_path / "run", data__sources=prompts, train__steps=1))
    for name in "results.json", "metrics.jsonl":
        (tmp_path / "run" / name).unlink()
    assert "its metrics.jsonl had been deleted" in "\n".join(remarks(train_drafter(recipe)))


def test_results_display_as_a_short_table_in_which_names_stay_text(trained):
    results = replace(Evaluation.load(trained), drafter="<b>\x1b[2J")
    html, text = results._repr_html_(), repr(results)
    assert "<th>drafter</th><td>&lt;b&gt;" in html and html.count("<tr>") == text.count("\n") < 14
    assert f"chain of 4: {results.credited['chain']['mean_accepted_length']:.2f}" in text and "\x1b" not in text


def test_the_hardware_and_the_load_choose_the_length_unless_one_is_given(run, trained, tmp_path):
    results = json.loads(((copy := shutil.copytree(trained, tmp_path / "run")) / "results.json").read_text())
    results["headline"]["chain"]["conditional_acceptance"] = [0.7]
    (copy / "results.json").write_text(json.dumps(results))
    slow = {"hardware": "1e12,1e9", "batch_size": 64}
    choices = {"idle": {"hardware": "l4"}, "loaded": slow, "given": slow | {"num_speculative_tokens": 7}}
    found = {
        name: length_of(export_drafter(copy, format="vllm", out=tmp_path / name, **each))
        for name, each in choices.items()
    }
    assert (found["idle"] > 1, found["loaded"], found["given"]) == (True, 1, 7)
    split = export_drafter(copy, format="vllm", out=tmp_path / "split", hardware="2xh100")
    assert split.command.endswith("--tensor-parallel-size 2")
    printed = run("estimate", copy, "--hardware", "l4")[1]
    assert f"Best K: {found['idle']}," in printed and "predictions, by the roofline of L4" in printed


def test_train_sweep_and_export_agree_on_the_length(run, medusa, prompts, tmp_path):
    """The heads know three of these prompts by heart, and a third draft token is dear."""
    found = evaluate_drafter(medusa, data=prompts, max_new_tokens=12, acceptance_only=True)
    costs = {"plain_step_seconds": 1, "verify": [1, 1, 1, 1.6, 1.5], "first_draft_step": 0.01, "further_draft_step": 0}
    copy = export_drafter(medusa, out=tmp_path / "copy").folder
    replace(found, costs=costs, settings=found.settings | {"batch_size": 1}).save(copy)

    printed = run("sweep", copy, "--data", prompts, "--acceptance-only", "--out", tmp_path / "sweep")[1]
    assert CostModel.measured(Evaluation.load(copy)).best_length() == 2
    assert "--num-speculative-tokens 2" in printed.splitlines()[-1]
    assert export_drafter(copy, format="medusa", out=tmp_path / "out").command.endswith("--speculate 2")
