"""A run that chooses its method, or its starting weights."""

import json

import pytest
import torch

from draftsmith import DraftsmithError, Recipe, train_drafter
from draftsmith.data.chat.format import ChatFormat
from draftsmith.data.rows import Row
from draftsmith.evaluate.prediction.engine_costs import DrafterShape, EngineCosts
from draftsmith.evaluate.prediction.roofline import Roofline
from draftsmith.formats.folder import DrafterFolder
from draftsmith.models.hardware import Hardware
from draftsmith.models.loading.target import load_target
from draftsmith.pipeline.planning.defaults import defaults_for
from draftsmith.pipeline.planning.shapes import Shapes
from draftsmith.pipeline.run import choosing
from draftsmith.pipeline.run.choosing import candidates
from draftsmith.pipeline.run.folder import RunFolder
from draftsmith.report.verdict import remarks
from draftsmith.train.batches.corpus import Corpus
from tests import tiny
from tests.formats.drafts import drafted_logits


def method_of(folder):
    return json.loads((folder / "config.json").read_text())["method"]


@pytest.mark.parametrize("slow", ["eagle3", "dspark"])
def test_the_best_predicted_speedup_wins_and_is_trained_as_if_it_had_been_named(
    slow, llama, target, prompts, tmp_path, monkeypatch
):
    def costs(_, drafter, *__):
        return {
            "verify": [1],
            "first_draft_step": 9 * (type(drafter).__name__.lower() == slow),
            "further_draft_step": 0,
        }

    monkeypatch.setattr(choosing, "step_costs", costs)
    results = train_drafter(tiny.recipe(llama, tmp_path / "run", method="eagle3, dspark", data__sources=prompts))

    (winner, loser) = results.training["methods"]
    assert (loser["method"], method_of(tmp_path / "run")) == (slow, winner["method"])
    assert 4 * (winner["steps"] + loser["steps"]) <= winner["steps"] + loser["steps"] + 6
    train_drafter(Recipe.load(tmp_path / "run" / "recipe.yaml", {"out": str(tmp_path / "again")}))
    assert torch.equal(drafted_logits(tmp_path / "again", target), drafted_logits(tmp_path / "run", target))


@pytest.mark.parametrize(("step", "winner"), [(0.0, "draft-model"), (90.0, "eagle3")])
def test_a_named_sibling_competes_as_it_is_and_at_the_engine_s_costs(
    step, winner, llama, near_copy, target, prompts, tmp_path
):
    shape = DrafterShape.of("draft-model", Roofline.of(DrafterFolder.open(str(near_copy)), llama))
    costs = {"first_draft_step": step, "further_draft_step": step, "num_speculative_tokens": 3}
    EngineCosts(engine="vllm", hardware="l4", drafter=shape, **costs).save(target.identity.fingerprint)
    keys = {"method": "eagle3,draft-model", "drafter__student": str(near_copy), "data__sources": prompts}
    results = train_drafter(tiny.recipe(llama, tmp_path / "run", **keys))

    found = {each["method"]: each for each in results.training["methods"]}
    assert (method_of(tmp_path / "run"), found["draft-model"]["steps"]) == (winner, 0)
    assert "for draft-model is by costs measured in vLLM on l4" in " ".join(remarks(results))
    assert "Draftsmith's decoder" in found["eagle3"]["basis"]


def test_auto_with_a_sibling_still_tries_the_heads_and_refuses_a_wrong_one(llama, near_copy, target, tmp_path):
    recipe = Recipe(target=llama, method="auto")
    plain, named = (
        candidates(each, target) for each in (recipe, recipe.with_keys({"drafter.student": str(near_copy)}))
    )
    assert named[:-1] == [each.with_keys({"drafter": {}}) for each in plain[:-1]] and len(named) == 6
    assert named[-1].options.student == str(near_copy)
    (tmp_path / "empty").mkdir()
    with pytest.raises(DraftsmithError, match="empty"):
        candidates(recipe.with_keys({"drafter.student": str(tmp_path / "empty")}), target)


def test_a_resumed_run_keeps_its_choice_and_the_command_shows_the_comparison(
    llama, prompts, tmp_path, monkeypatch, run
):
    recipe = tiny.recipe(llama, tmp_path / "run", method="auto", data__sources=prompts)
    (file := tmp_path / "recipe.yaml").write_text(json.dumps(recipe.model_dump(mode="json", exclude_unset=True)))
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("draftsmith.pipeline.run.phases.train_on_corpus", lambda *_: 1 / 0)
        train_drafter(recipe)
    standings = RunFolder(recipe).standings()
    monkeypatch.setattr(choosing, "fit", lambda *_: pytest.fail("a method was tried again"))
    status, output, _ = run("train", file)
    assert status == 0 and method_of(tmp_path / "run") == standings[0]["method"]
    assert len(standings) == 6 and all(each["method"] in output for each in standings) and "predicted speedup" in output


def test_choosing_keeps_to_a_quarter_of_the_minutes(llama, prompts, tmp_path, monkeypatch):
    """Every trial takes a minute of the clock."""
    clock, fit = [0.0], choosing.fit
    monkeypatch.setattr(choosing, "time", type("Clock", (), {"monotonic": lambda: clock[0]}))
    monkeypatch.setattr(choosing, "fit", lambda *given: clock.append(clock.pop() + 60) or fit(*given))
    recipe = tiny.recipe(llama, tmp_path / "run", method="auto", minutes=14, data__sources=prompts)
    tried = {each["method"] for each in train_drafter(recipe).training["methods"]}
    assert tried == {"eagle3", "dspark", "dflash2"} and clock[0] <= 14 * 60 / 4


def test_only_what_the_engine_serves_for_this_target_is_tried(tmp_path):
    target = load_target(tiny.build(tmp_path, "gpt2"))
    recipe = Recipe(target=str(tmp_path), method="auto", engine="vllm")
    for asked in recipe, recipe.with_keys({"engine": None}):
        assert [each.method for each in candidates(asked, target)] == ["eagle", "draft-model"]
    with pytest.raises(DraftsmithError, match="it has no medusa"):
        candidates(recipe.with_keys({"method": "eagle,medusa"}), target)
    with pytest.raises(DraftsmithError, match="unknown method 'eagel'"):
        recipe.with_keys({"method": "eagle3,eagel"})


def test_a_warm_start_is_refitted_only_if_it_begins_behind_a_primed_head(tmp_path, capsys):
    """The target gives one answer to every prompt, which a primed head drafts."""
    rows = tiny.questions(30)
    chat, answer = ChatFormat(tiny.byte_tokenizer()), {"role": "assistant", "content": "abcdefghijk"}
    known = [Row(messages=({"role": "user", "content": row["prompt"]}, answer)) for row in rows[::8]]
    name = tiny.taught(tmp_path / "target", chat.tokenizer, [chat.examples(row)[0][0] for row in known])
    data = {"method": "eagle3", "data__sources": tiny.write_rows(tmp_path / "rows.jsonl", rows)}
    target, stranger = load_target(name), tmp_path / "stranger"
    tiny.random_head(target, stranger, "eagle3")
    train_drafter(tiny.recipe(name, tmp_path / "first", init_from=str(stranger), **data))
    assert "a freshly primed head" in capsys.readouterr().err
    train_drafter(tiny.recipe(name, tmp_path / "second", init_from=str(tmp_path / "first"), train__steps=0, **data))
    assert "a freshly primed head" not in capsys.readouterr().err
    assert torch.equal(drafted_logits(tmp_path / "second", target), drafted_logits(tmp_path / "first", target))


def test_a_timed_run_on_few_prompts_adds_self_written_ones_by_default(llama, prompts):
    def share(**keys):
        recipe = Recipe.load(None, {"target": llama, "data.sources": prompts} | keys)
        return defaults_for(recipe, Shapes(recipe, recipe.loading), Hardware(None, 1, 1e9)).get("data.self_written")

    assert (share(minutes=5), share(), share(minutes=5, **{"data.self_written": 0})) == (0.5, None, None)


def test_self_written_prompts_are_mixed_into_the_training_data_alone(terse, prompts, tmp_path):
    data = {"data__sources": prompts, "data__self_written": 0.25, "data__max_length": 500}
    results = train_drafter(tiny.recipe(terse.identity.id, tmp_path / "run", **data))
    corpus, tokenizer = Corpus(tmp_path / "run" / "corpus"), tiny.byte_tokenizer()
    given = {f"<|im_start|>user\n{row['prompt']}<|im_end|>" for row in tiny.questions(30)}
    own = [
        [not tokenizer.decode(each.tokens).startswith(tuple(given)) for each in part]
        for part in (corpus.training, corpus.validation)
    ]
    assert own == [[False, False, False, True] * 3, [False] * 2]
    assert "9 of about 26 rows of your data and 3 self-written prompts" in " ".join(remarks(results))
