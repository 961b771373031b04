"""Preparing a drafter for a long context, and reporting its acceptance there."""

import json
import math
import time

import numpy as np
import pytest
import torch

from draftsmith import Recipe, evaluate_drafter, train_drafter
from draftsmith.data.chat.format import ChatFormat
from draftsmith.data.records.traffic import UNLOGGED, Traffic
from draftsmith.data.rows import Example, Row
from draftsmith.decode.model_pair import load_pair
from draftsmith.distill.long_examples import joined, to_join
from draftsmith.distill.teacher import LocalTeacher
from draftsmith.evaluate import contexts, trial
from draftsmith.heads.batch import Batch
from draftsmith.models.loading.target import load_target
from draftsmith.options.decoding import Sampling, Speculation
from draftsmith.pipeline.evaluation import own_rows
from draftsmith.pipeline.planning.context import for_its_context
from draftsmith.report.verdict import remarks
from draftsmith.train.batches.corpus import Corpus, arrays_of
from draftsmith.train.batches.reach import within_reach
from draftsmith.train.trainee import Trainee
from tests import tiny


@pytest.mark.parametrize(
    ("keys", "traffic", "on_gpu", "expected"),
    [
        ({}, UNLOGGED, False, (None, None)),
        ({"max_context": 8192}, UNLOGGED, False, (8192, 512)),
        ({"max_context": 8192, "method": "dspark", "engine": "vllm,llama.cpp"}, UNLOGGED, True, (8192, 2048)),
        ({"max_context": 8192, "engine": "vllm,llama.cpp"}, UNLOGGED, True, (8192, None)),
        ({"max_context": 8192, "method": "eagle"}, UNLOGGED, True, (8192, None)),  # vLLM could no longer serve it.
        ({"max_context": 8192, "drafter.sliding_window": None}, UNLOGGED, True, (8192, None)),
        ({}, Traffic(prompt_tokens=30_000, answer_tokens=2000), True, (32_000, 2048)),
        ({}, Traffic(prompt_tokens=900, answer_tokens=200), False, (None, None)),
    ],
)
def test_a_long_context_gets_a_window_where_the_engines_can_run_one(keys, traffic, on_gpu, expected):
    chosen = for_its_context(Recipe.load(None, {"target": "any", **keys}).for_its_engine(), traffic, on_gpu)
    assert (chosen.max_context, chosen.options.sliding_window) == expected


def test_joined_examples_are_the_turns_of_one_conversation(target):
    chat = ChatFormat(target.tokenizer)
    turns = [({"role": "user", "content": f"Q{n}"}, {"role": "assistant", "content": f"A{n}"}) for n in range(3)]
    short = [arrays_of(chat.examples(Row(pair))[0][0]) for pair in turns]
    ((tokens, mask),) = joined(short, chat, target.eos_ids, 1000)
    (whole,) = chat.examples(Row(sum(turns, ())))[0]
    assert (tuple(tokens), tuple(mask)) == (whole.tokens, whole.mask)


def test_data_with_long_conversations_of_its_own_gets_no_more():
    assert len(to_join(np.array([100] * 80), 1000, 0.25)) == 20
    assert len(to_join(np.array([100] * 80 + [900] * 4), 1000, 0.25)) == 0


@pytest.mark.parametrize(("method", "layers"), [("eagle3", 1), ("eagle3", 2), ("dflash", 2)])
def test_a_windowed_head_has_the_same_loss_without_what_it_cannot_see(method, layers, target, tmp_path):
    options = {"sliding_window": 8, "num_layers": layers} | ({"anchor_share": 0.3} if method == "dflash" else {})
    trainee = Trainee(tiny.recipe(target.identity.id, tmp_path, method=method, drafter=options), target)
    for weight in trainee.trained().values():
        weight.data += 0.1 * torch.randn_like(weight)
    sizes = []
    for prompt in 40, 70:
        example = (
            Example((), ()).with_turn(tiny.random_tokens(prompt), [5] * 6).with_turn(tiny.random_tokens(30), [6] * 5)
        )
        features = target.lm.forward_full([example.tokens[:-1]] * 2, trainee.drafter.taps)
        whole = Batch.pack([example] * 2, features, trainee.drafter.anchor_share)
        short = Batch.pack(*within_reach([example] * 2, features, trainee.drafter.reach), trainee.drafter.anchor_share)
        assert trainee(short, 0).item() == pytest.approx(trainee(whole, 0).item(), rel=1e-4)
        sizes.append(len(short.labels))
    assert sizes[0] == sizes[1] < 2 * 60


def test_a_run_trains_on_long_examples_and_reports_acceptance_up_to_its_context(prompts, run, tmp_path):
    target = tiny.build(tmp_path / "target", max_position_embeddings=1024)
    keys = {"data__sources": prompts, "data__rows": 24, "data__max_length": 700, "data__test_prompts": 4}
    results = train_drafter(tiny.recipe(target, tmp_path / "run", method="eagle3", max_context=700, **keys))
    assert max(Corpus(tmp_path / "run" / "corpus").training.lengths) > 600
    assert json.loads((tmp_path / "run" / "config.json").read_text())["options"]["sliding_window"] == 512
    lengths = [point["prompt_tokens"] for point in results.by_context["points"]]
    assert lengths[0] < 50 and 450 < lengths[-1] < 700 and results.by_context["not_measured"] is None
    assert "gain kept" in (tmp_path / "run" / "report.html").read_text()

    beyond = evaluate_drafter(tmp_path / "run", max_context=4000, acceptance_only=True)
    assert "not measured at a context of 4,000 tokens: the target's context holds only 1,024" in " ".join(
        remarks(beyond)
    )
    assert "measures a drafter" in run("eval", "ngram", "--target", target, "--max-context", 700)[2]


def test_a_deadline_shortens_the_answers_at_every_context_alike(prompts, tmp_path, monkeypatch):
    target = load_target(tiny.build(tmp_path / "target", max_position_embeddings=1024, eos_token_id=tiny.VOCABULARY))
    pair = load_pair(target, str(tiny.random_head(target, tmp_path / "head", "eagle3")), Speculation(), target.loading)
    asked, lengths = (pair, LocalTeacher(target), own_rows("", prompts, 4), Sampling(), 800), []
    assert "too little time" in contexts.by_context(*asked, deadline=time.monotonic())["not_measured"]

    # The clock passes the deadline once the earlier turns have been written.
    monkeypatch.setattr(trial, "time", type("Clock", (), {"monotonic": lambda: math.inf}))
    monkeypatch.setattr(contexts, "loops", lambda answer: lengths.append(len(answer.new_tokens)))
    found = contexts.by_context(*asked, deadline=time.monotonic() + 1e6)
    assert found["not_measured"] is None and len(found["points"]) == 2 and max(lengths[:4]) == max(lengths[4:]) < 30
