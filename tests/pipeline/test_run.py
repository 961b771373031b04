import re
import shutil
import time
from dataclasses import replace
from datetime import datetime, timedelta
from types import SimpleNamespace

import pytest
import torch
import yaml
from safetensors.torch import load_file

from draftsmith import Decoder, DraftsmithError, Evaluation, Recipe, evaluate_drafter, train_drafter
from draftsmith.data.chat.format import ChatFormat
from draftsmith.data.source import Reader, Source
from draftsmith.decode.engine import Engine
from draftsmith.files import exclusive
from draftsmith.pipeline.planning.budget import TimeBudget, rate_so_far
from draftsmith.pipeline.planning.timing import Rates
from draftsmith.pipeline.run import phases as run
from draftsmith.train.batches.corpus import Corpus
from tests import tiny


def texts(folder):
    """The training and the validation examples of a run, each as (prompt, answer)."""
    corpus, decode = Corpus(folder / "corpus"), tiny.byte_tokenizer().decode
    return [
        [
            (decode(each.tokens[:start]), decode(each.tokens[start:]))
            for each in part
            for start in [each.mask.index(True)]
        ]
        for part in (corpus.training, corpus.validation)
    ]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("template", [tiny.CHATML, None])
def test_a_model_alone_is_enough_for_a_drafter_and_its_results(template, tmp_path):
    name = tiny.build(tmp_path / "target", tokenizer=tiny.byte_tokenizer(template))
    evaluation = train_drafter(tiny.recipe(name, tmp_path / "run", data__max_length=200))
    assert Evaluation.load(tmp_path / "run") == evaluation
    assert (evaluation.prompts, evaluation.identical) == (2, 2)
    assert list(evaluation.by_proposer) == ["drafter", "lookup", "both"]


def test_no_held_out_prompt_is_trained_on_even_through_a_duplicate(llama, target, tmp_path):
    rows = [{"prompt": f"{word} {index}"} for index in range(20) for word in ("say", "SAY ")]
    data = tiny.write_rows(tmp_path / "rows.jsonl", rows)
    train_drafter(tiny.recipe(llama, tmp_path / "run", data__sources=data, data__rows=None))

    def keys(prompts):
        return {"".join(prompt.lower().split()) for prompt in prompts}

    chat, measured = ChatFormat(target.tokenizer), Reader(Source(path=str(tmp_path / "run" / "heldout.jsonl")))
    training, validation = (keys(prompt for prompt, _ in part) for part in texts(tmp_path / "run"))
    test = keys(target.tokenizer.decode(chat.first_prompt(row)) for row in measured)
    assert (len(training), len(validation), len(test), len(training | validation | test)) == (16, 2, 2, 20)


def test_a_datasets_answers_train_and_the_targets_own_validate_under_the_recipes_chat(llama, tmp_path, capsys):
    rows = [{"prompt": str(index), "completion": "given"} for index in range(20)] + tiny.questions(6)
    data = {"data__sources": tiny.write_rows(tmp_path / "rows.jsonl", rows), "data__rows": None}
    train_drafter(tiny.recipe(llama, tmp_path / "run", data__answers="dataset", chat__system_prompt="Hi.", **data))

    training, validation = texts(tmp_path / "run")
    assert {answer for _, answer in training} == {"given<|im_end|>"}
    assert not any("given" in answer for _, answer in validation)
    assert all(prompt.startswith("<|im_start|>system\nHi.") for prompt, _ in training + validation)
    log = capsys.readouterr().err
    assert log.index("no answer: ") < log.index(f"{6 * len(training)} of them supervised") < log.index("Step 0")


def test_data_with_nothing_to_supervise_stops_the_run(llama, prompts, tmp_path):
    with pytest.raises(DraftsmithError, match=r"no token to train on \(no answer: 12\)"):
        train_drafter(tiny.recipe(llama, tmp_path / "run", data__sources=prompts, data__answers="dataset"))
    # Nothing was worth keeping, so the corrected recipe may have the folder.
    assert train_drafter(tiny.recipe(llama, tmp_path / "run", data__sources=prompts)).prompts == 2


def test_a_later_run_reuses_the_cache(llama, tmp_path, monkeypatch):
    add, decoded = Engine.add, []
    monkeypatch.setattr(Engine, "add", lambda engine, request: decoded.append(request) or add(engine, request))
    monkeypatch.setattr(run, "_measure", lambda *_: None)  # which decodes in any case
    train_drafter(tiny.recipe(llama, tmp_path / "first", data__max_length=200))
    assert len(decoded) >= 24  # each prompt, and its answer

    decoded.clear()
    train_drafter(tiny.recipe(llama, tmp_path / "second", data__max_length=200, method="draft-model"))
    assert not decoded and texts(tmp_path / "second") == texts(tmp_path / "first")


def test_minutes_resolve_into_counts_that_repeat_the_run(llama, prompts, tmp_path, monkeypatch):
    class Clock:
        """Each reading is a second later than the last."""

        now = 0

        def monotonic(self):
            self.now += 1
            return self.now

    clock = Clock()
    planners = "training", "run.phases", "run.writing", "run.fitting", "planning.budget"
    for module in *(f"pipeline.{name}" for name in planners), "train.loop", "evaluate.trial":
        monkeypatch.setattr(f"draftsmith.{module}.time", clock)
    clock.perf_counter = clock.monotonic
    monkeypatch.setattr(run, "time_rates", lambda *_, **__: Rates(decode=50, write=500, prefill=500, train=500))
    timed = {"minutes": 1, "data__rows": None, "train__steps": None, "data__batch_size": 2, "train__epochs": 50}
    train_drafter(tiny.recipe(llama, tmp_path / "timed", data__sources=prompts, **timed))

    stored = yaml.safe_load((tmp_path / "timed" / "recipe.yaml").read_text())
    assert 4 < stored["data"]["rows"] < 26
    assert 1 < stored["train"]["steps"] < 20
    train_drafter(Recipe.load(tmp_path / "timed" / "recipe.yaml", {"out": str(tmp_path / "again")}))
    first, second = (load_file(tmp_path / name / "model.safetensors") for name in ("timed", "again"))
    torch.testing.assert_close(first, second, atol=0, rtol=0)


def test_a_folder_with_another_run_or_other_files_is_left_untouched(llama, prompts, tmp_path):
    recipe = tiny.recipe(llama, tmp_path / "run", data__sources=prompts)
    first = train_drafter(recipe)
    before = contents(tmp_path)

    assert train_drafter(recipe) == first
    with pytest.raises(DraftsmithError, match=r"holds another run, which differs in train\.loss"):
        train_drafter(tiny.recipe(llama, tmp_path / "run", data__sources=prompts, train__loss="tv"))
    with pytest.raises(DraftsmithError, match="not this run's"):
        train_drafter(tiny.recipe(llama, tmp_path))
    assert contents(tmp_path) == before


def test_two_processes_cannot_share_a_folder(llama, tmp_path):
    with exclusive(tmp_path / "run" / ".lock", tmp_path), pytest.raises(DraftsmithError, match="Another process"):
        train_drafter(tiny.recipe(llama, tmp_path / "run"))


def test_changed_data_under_the_same_path_is_another_run(llama, tmp_path):
    data = tiny.write_rows(tmp_path / "rows.jsonl", tiny.questions(20))
    first = train_drafter(recipe := tiny.recipe(llama, tmp_path / "run", data__sources=data))
    tiny.write_rows(tmp_path / "rows.jsonl", tiny.questions(19))
    with pytest.raises(DraftsmithError, match="differs in the data's content"):
        train_drafter(recipe)
    tiny.write_rows(tmp_path / "rows.jsonl", tiny.questions(20))
    assert train_drafter(recipe) == first


def test_a_run_resumes_on_its_own_examples_after_the_cache_and_the_template_have_moved_on(prompts, cache, tmp_path):
    name, out = tiny.build(tmp_path / "target"), tmp_path / "run"
    train_drafter(recipe := tiny.recipe(name, out, data__sources=prompts, train__validate_every=3))
    expected = {key: each.clone() for key, each in load_file(out / "model.safetensors").items()}
    for path in cache, out / "checkpoints" / "step-0000006":
        shutil.rmtree(path)
    (out / "config.json").unlink()
    tiny.byte_tokenizer("Another day. " + tiny.CHATML).save_pretrained(name)

    with pytest.raises(DraftsmithError, match="has not finished"):
        Decoder.from_pretrained(drafter=out)
    train_drafter(recipe)

    torch.testing.assert_close(load_file(out / "model.safetensors"), expected, atol=1e-5, rtol=0)


def test_the_disk_estimate_decides_whether_features_are_cached(llama, prompts, cache, tmp_path, monkeypatch):
    monkeypatch.setattr(run, "free_disk_bytes", lambda _: 10_000)
    with pytest.raises(DraftsmithError, match=r"may take 0\.1 MB.*features=online"):
        train_drafter(tiny.recipe(llama, tmp_path / "run", data__sources=prompts, data__features="cached"))
    assert not cache.exists()
    train_drafter(tiny.recipe(llama, tmp_path / "run", data__sources=prompts))
    assert {path.parent.name for path in cache.rglob("*.*")} == {"answers"}


def test_writing_stops_at_its_share_of_the_time_or_once_one_pass_would_fill_the_rest(monkeypatch):
    monkeypatch.setattr(time, "monotonic", lambda: 0)
    budget = TimeBudget(
        writing_ends=50, training_ends=100, ends=120, rates=Rates(decode=10, write=100, prefill=50, train=50)
    )
    assert not budget.has_enough(tokens=2000, unwritten=1000, rounds=100, features_ready=True)
    assert budget.has_enough(tokens=2000, unwritten=1000, rounds=400, features_ready=True)
    assert budget.has_enough(tokens=4000, unwritten=1000, rounds=100, features_ready=True)
    assert replace(budget, training_ends=90).has_enough(tokens=2000, unwritten=1000, rounds=100, features_ready=False)


def test_a_first_batch_that_was_slow_to_read_does_not_end_the_writing(monkeypatch):
    rates = Rates(decode=30, write=300, prefill=1000, train=800)
    budget = TimeBudget(writing_ends=500, training_ends=1200, ends=1400, rates=rates)

    def stops(now, written):
        monkeypatch.setattr(time, "monotonic", lambda: now)
        return budget.has_enough(written + 16_000, 16_000, 256, True, rate_so_far(written, 16_000, now))

    assert not stops(now=150, written=500)
    assert stops(now=300, written=500)
    assert not stops(now=300, written=60_000)


def test_rows_that_the_template_refuses_or_that_are_huge_are_counted_and_stop_nothing(tmp_path, capsys):
    strict = "{% if messages[0].role != 'user' %}{{ raise_exception('The user begins') }}{% endif %}" + tiny.CHATML
    name = tiny.build(tmp_path / "target", tokenizer=tiny.byte_tokenizer(strict))
    greeted = [
        {"messages": [{"role": "assistant", "content": "Hi"}, {"role": "user", "content": each}]} for each in "abc"
    ]
    data = tiny.write_rows(tmp_path / "rows.jsonl", [*greeted, *tiny.questions(12), {"prompt": "a" * 10**7}])
    train_drafter(tiny.recipe(name, tmp_path / "run", data__sources=data, data__rows=None))
    log = capsys.readouterr().err
    assert "The user begins: 3" in log and "prompt of 64 tokens or more: 1" in log
    assert re.search(r"Warning: \d+ of \d+ answers were cut off", log)
    few = tiny.write_rows(tmp_path / "few.jsonl", [*greeted, *tiny.questions(2)])
    assert evaluate_drafter(tmp_path / "run", data=few, acceptance_only=True).prompts == 2
    assert "The user begins: 3" in capsys.readouterr().err


def test_a_template_that_prints_the_date_keeps_its_cache_overnight(prompts, tmp_path, monkeypatch):
    name = tiny.build(tmp_path / "target", tokenizer=tiny.byte_tokenizer("{{ strftime_now('%d') }}" + tiny.CHATML))
    train_drafter(tiny.recipe(name, tmp_path / "today", data__sources=prompts))
    tomorrow = datetime.now() + timedelta(days=1)
    monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", SimpleNamespace(now=lambda: tomorrow))
    monkeypatch.setattr("draftsmith.distill.store.date", SimpleNamespace(today=tomorrow.date))
    monkeypatch.setattr("draftsmith.distill.store.Store.save", lambda *_: pytest.fail("an answer was written again"))
    train_drafter(tiny.recipe(name, tmp_path / "tomorrow", data__sources=prompts))
