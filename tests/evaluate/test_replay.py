from dataclasses import replace
from itertools import takewhile
from operator import eq

import pytest
import torch

from draftsmith.decode.model_pair import load_pair
from draftsmith.decode.sequence import Request
from draftsmith.distill.teacher import LocalTeacher
from draftsmith.evaluate.replay import Replayer, record
from draftsmith.options.decoding import Sampling, Speculation
from draftsmith.options.loading import Loading
from tests import tiny


def untimed(stats):
    return replace(stats, prefill_seconds=0, decode_seconds=0, draft_seconds=0, verify_seconds=0)


@pytest.mark.parametrize("drafter", ["ngram", "medusa", "near_copy", "eagle3", "dflash"])
@pytest.mark.parametrize(
    ("speculation", "temperature"),
    [({"num_speculative_tokens": 3}, 0.0), ({"tree_size": 60}, 0.0), ({"tree_size": 60}, 0.8)],
)
@pytest.mark.exhaustive
def test_replay_and_real_decoding_give_equal_counts(drafter, speculation, temperature, target, request, tmp_path):
    if drafter in ("eagle3", "dflash"):
        drafter = tiny.random_head(target, tmp_path, drafter, taps=[1, 3])
    elif drafter != "ngram":
        drafter = request.getfixturevalue(drafter)
    pair = load_pair(target, str(drafter), Speculation(**speculation), Loading())
    sampling, shared = Sampling(max_new_tokens=30, temperature=temperature, seed=1), tiny.random_tokens(20)
    requests = [Request(shared + tiny.random_tokens(40 * seed, seed), sampling) for seed in range(4)]

    real = pair.engine(1).run(requests)
    replayed = Replayer(target, pair.drafter, pair.speculation, 3).replay(
        record(LocalTeacher(target), requests, (1, 2, 3), 2)
    )

    assert [untimed(each.stats) for each in replayed] == [untimed(each.stats) for each in real]
    assert [each.sources for each in replayed] == [each.sources for each in real]
    assert sum(each.stats.drafted for each in real)


def test_replay_accepts_what_the_draft_model_itself_would_write(llama, target, near_copy):
    """Counted with transformers alone: a round keeps the draft as far as it agrees with the target's answer."""
    prompt, length, chain = tiny.random_tokens(20), 40, 3
    answer, student = tiny.greedy(tiny.stock(llama), prompt, length), tiny.stock(near_copy)
    for layer in student.modules():
        if isinstance(layer, torch.nn.Linear):  # a drafter's are rounded on a CPU
            layer.weight = torch.nn.Parameter(layer.weight.half().float())
    expected = ["target"]
    while len(expected) < len(answer):
        done = len(expected)
        draft = tiny.greedy(student, prompt + answer[:done], chain)
        agreed = sum(takewhile(bool, map(eq, draft, answer[done:-1])))
        expected += ["drafter"] * agreed + ["target"]
    assert 5 < expected.count("drafter") < 28

    pair = load_pair(target, str(near_copy), Speculation(num_speculative_tokens=chain), Loading())
    recordings = record(LocalTeacher(target), [Request(prompt, Sampling(max_new_tokens=length))], (), 1)
    (replayed,) = Replayer(target, pair.drafter, pair.speculation, 1).replay(recordings)
    assert replayed.sources[:-1] == expected[:-1]  # the last token ends a round, whoever proposed it
    assert (replayed.stats.accepted, replayed.stats.rounds) == (expected.count("drafter"), expected.count("target") - 1)
