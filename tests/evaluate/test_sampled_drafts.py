"""The replay of sampled drafts, against block verification as its paper states it."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from draftsmith.decode.model_pair import load_pair
from draftsmith.decode.sequence import Request
from draftsmith.distill.teacher import LocalTeacher
from draftsmith.evaluate.replay import Replayer, greedy_chain, record
from draftsmith.evaluate.sampled_drafts import SampledReplayer
from draftsmith.options.decoding import Sampling, Speculation
from tests import tiny

PROMPT, TEMPERATURE, SAMPLES = tiny.random_tokens(6), 0.8, 3000


def distribution(model, tokens, top_k=0):
    logits = model(torch.tensor([tokens])).logits[0, -1] / TEMPERATURE
    if top_k:
        logits = logits.masked_fill(logits < logits.topk(top_k).values[-1], -torch.inf)
    return logits.softmax(dim=0).double().numpy()


@torch.no_grad()
def enumerated(target, drafter, top_k):
    """The chances that block verification accepts at least one and both of two sampled tokens (Algorithm 2)."""
    p0, q0, found = distribution(target, PROMPT, top_k), distribution(drafter, PROMPT), np.zeros(2)
    for first in np.flatnonzero(p0):
        p1, q1 = distribution(target, [*PROMPT, first], top_k), distribution(drafter, [*PROMPT, first])
        weight = min(1, p0[first] / q0[first])
        residual = np.maximum(weight * p1 - q1, 0).sum()
        one, both = residual / (residual + 1 - weight + 1e-300), np.minimum(1, weight * p1 / q1)
        found += q0[first] * np.array([q1 @ (1 - (1 - one) * (1 - both)), q1 @ both])
    return found


def test_its_first_round_accepts_as_block_verification_does(target, llama, near_copy):
    endless, top_k = replace(target, eos_ids=frozenset()), 12
    drafter = load_pair(endless, near_copy, Speculation(), target.loading).drafter
    sampling = Sampling(temperature=TEMPERATURE, top_k=top_k, max_new_tokens=3)
    drawn = record(
        LocalTeacher(endless),
        [Request(PROMPT, sampling.model_copy(update={"seed": seed})) for seed in range(SAMPLES)],
        (),
        500,
    )
    # An answer's first token comes from the prefill, so each recording is made to begin with the prompt's last.
    earlier = [
        replace(found, request=Request(PROMPT[:-1], found.request.sampling.model_copy(update={"max_new_tokens": 4})))
        for found in drawn
    ]
    answers = SampledReplayer(endless, drafter, 2, 500).replay(earlier)
    assert [answer.tokens for answer in answers] == [found.tokens for found in drawn]

    accepted = np.cumprod([[source != "target" for source in answer.sources[1:3]] for answer in answers], axis=1)
    expected = enumerated(tiny.stock(llama), tiny.stock(near_copy), top_k)
    assert accepted.mean(axis=0) == pytest.approx(expected, abs=3 * (0.25 / SAMPLES) ** 0.5)
    assert 0.1 < expected[1] < expected[0] < 0.9


@pytest.mark.parametrize(("penalty", "is_whole"), [(1.0, True), (3.0, False)])
def test_the_target_as_its_own_drafter_is_always_accepted_unless_it_is_penalised(penalty, is_whole, target, llama):
    endless = replace(target, eos_ids=frozenset())
    drafter = load_pair(endless, llama, Speculation(), target.loading).drafter
    sampling = Sampling(temperature=1.0, max_new_tokens=41, repetition_penalty=penalty)
    drawn = record(
        LocalTeacher(endless), [Request(PROMPT, sampling.model_copy(update={"seed": n})) for n in range(8)], (), 8
    )
    rounds = [
        sum(answer.stats.rounds for answer in replayer.replay(drawn))
        for replayer in (SampledReplayer(endless, drafter, 3, 8), Replayer(endless, drafter, greedy_chain(3), 8))
    ]
    assert (rounds[0] <= 8 * 10 + 1) == is_whole and rounds[0] < rounds[1]
