"""Comparing two drafters on the same answers, and one drafter with its own record."""

import json

import numpy as np
import pytest

from draftsmith import (
    DraftsmithError,
    compare_drafters,
    evaluate_drafter,
    export_drafter,
    sweep_drafters,
    train_drafter,
)
from draftsmith.distill.store import Store
from draftsmith.distill.teacher import LocalTeacher
from draftsmith.evaluate.paired import paired
from draftsmith.files import write_text
from draftsmith.models.loading.target import load_target
from tests import tiny


@pytest.fixture(scope="module")
def far_copy(tmp_path_factory):
    return tiny.build(tmp_path_factory.mktemp("far-copy"), noise=0.06)


def test_pairing_finds_a_difference_that_the_prompts_own_spread_would_hide():
    rounds = np.random.default_rng(0).integers(20, 90, 30)
    a, b = [(100, count) for count in rounds], [(100, count - 1 - count % 2) for count in rounds]
    assert paired(a, b)["better"] == "b" and paired(b, a)["better"] == "a"
    assert paired(a, b[::-1])["better"] is paired(a, a)["better"] is paired(a[:4], b[:4])["better"] is None


def test_it_has_each_drafter_s_own_chain_and_names_the_better(llama, near_copy, far_copy, prompts, run):
    asked = "--target", llama, "--data", prompts, "--max-new-tokens", 16
    found = json.loads(run("compare", far_copy, near_copy, *asked, "--json")[1])
    own = [
        evaluate_drafter(name, target=llama, data=prompts, max_new_tokens=16, acceptance_only=True).credited["chain"]
        for name in (far_copy, near_copy)
    ]
    assert found["difference"] == pytest.approx(own[1]["mean_accepted_length"] - own[0]["mean_accepted_length"])
    assert 0 < found["interval"][0] < found["difference"] < found["interval"][1] and found["better"] == "b"
    assert found["by_category"].keys() == {"a", "b"}
    assert found["predicted_speedup"]["a"] < found["predicted_speedup"]["b"]
    assert "A accepts more" in run("compare", near_copy, far_copy, *asked)[1]


def test_prompts_that_either_trained_on_are_left_out(medusa, near_copy, llama, prompts):
    found = compare_drafters(near_copy, medusa, target=llama, data=prompts, max_new_tokens=4)
    assert (found.trained_on, found.prompts) == (3, 27)
    with pytest.raises(DraftsmithError, match="takes two drafters"):
        compare_drafters(medusa, "ngram")


def test_they_are_left_out_on_a_later_day_too_if_the_template_prints_the_date(prompts, cache, tmp_path):
    dated = tiny.byte_tokenizer("{{ strftime_now('%Y') }}" + tiny.CHATML)
    target = load_target(tiny.build(tmp_path / "target", tokenizer=dated))
    write_text(Store(LocalTeacher(target)).root / "date", "2020-01-01")
    train_drafter(tiny.recipe(target.identity.id, tmp_path / "run", data__sources=prompts))
    assert compare_drafters(tmp_path / "run", tmp_path / "run", data=prompts, max_new_tokens=4).trained_on == 12


def test_a_repeated_prompt_is_one_piece_of_evidence(llama, near_copy, far_copy, tmp_path):
    data = tiny.write_rows(tmp_path / "same.jsonl", tiny.questions(1) * 10)
    found = compare_drafters(far_copy, llama, target=llama, data=data, max_new_tokens=16)
    assert found.difference > 0 and (found.prompts, found.better) == (1, None)


def test_a_sweep_pairs_later_drafters_with_the_first(llama, near_copy, far_copy, prompts, tmp_path):
    asked = {"target": llama, "data": prompts, "max_new_tokens": 16, "acceptance_only": True}
    first, second = sweep_drafters(
        [far_copy, near_copy], out=tmp_path / "out", num_speculative_tokens=4, **asked
    ).results
    assert "against_first" not in first and second["against_first"]["better"] == "b"
    assert second["against_first"]["a"] == pytest.approx(first["mean_accepted_length"])


def test_eval_shows_the_recorded_figure_and_fails_below_a_minimum(medusa, run, tmp_path):
    recorded = json.loads((medusa / "results.json").read_text())["headline"]["chain"]["mean_accepted_length"]
    for drafter in medusa, export_drafter(medusa, out=tmp_path / "export").folder:
        asked = "eval", drafter, "--data", medusa / "heldout.jsonl", "--acceptance-only", "--min-acceptance-length"
        status, printed, _ = run(*asked, recorded)
        assert status == 0 and f"training, a chain of 4 made {recorded:.2f}" in printed
    status, printed, log = run(*asked, recorded + 0.01)
    assert status == 1 and "below the minimum" in log and "tokens per round" in printed
