"""Decoding within a fixed number of pages."""

import pytest

from draftsmith.decode.pairing import load_pairing
from draftsmith.decode.scheduler import Budget
from draftsmith.decode.sequence import Request
from draftsmith.decode.settings import Sampling, Speculation
from draftsmith.heads import HEADS
from draftsmith.models.loading import Loading
from tests import tiny

SHARED = tiny.random_tokens(50)
PROMPTS = [SHARED[: 50 - 9 * (seed % 3)] + tiny.random_tokens(seed + 1, seed + 1) for seed in range(6)]


def paired(target, drafter, **speculation):
    return load_pairing(target, str(drafter), Speculation(**speculation), Loading())


@pytest.mark.parametrize(("temperature", "size"), [(0.0, "tree_size"), (1.0, "num_speculative_tokens")])
def test_preempted_sequences_finish_as_if_they_had_run_alone(target, near_copy, temperature, size):
    pairing = paired(target, near_copy, **{size: 4})
    requests = [Request(each, Sampling(max_new_tokens=45, temperature=temperature, seed=3)) for each in PROMPTS]
    engine = pairing.engine(4, Budget(pages=12, prefill_tokens=7))
    answers = engine.run(requests)

    assert engine.scheduler.tally.preemptions
    assert [each.tokens for each in answers] == [pairing.engine(1).run([each])[0].tokens for each in requests]
    while engine.scheduler.prefixes.evict():
        pass
    assert [len(cache.pages.free) for cache in engine.scheduler.caches] == [12, 12]


@pytest.mark.parametrize("method", [*HEADS, "draft-model"])
def test_a_drafter_reads_no_shared_prefix_again_and_drafts_the_same(method, target, near_copy, tmp_path):
    drafter = near_copy if method == "draft-model" else tiny.random_head(target, tmp_path, method)
    pairing = paired(target, drafter, tree_size=3)

    def first_logits(engine, prompt):
        session, starts = engine.proposer.feed.session, []
        observe, session.observe = session.observe, lambda updates: (starts.append(updates[0].start), observe(updates))
        generation = engine.add(Request(prompt, Sampling(max_new_tokens=3)))
        while not generation.sources:
            engine.step()
        logits = session.first([generation.slot])
        engine.remove(generation)
        return starts[0], logits

    engine = pairing.engine(2, Budget(pages=30, prefill_tokens=11))
    first_logits(engine, [*SHARED, 5, 6])
    (start, shared), (_, alone) = first_logits(engine, [*SHARED, 7]), first_logits(pairing.engine(1), [*SHARED, 7])
    assert start == len(SHARED) - 1
    assert (shared - alone).abs().max() < 1e-4


def test_a_long_prompt_is_read_in_chunks_between_the_rounds_of_others(target):
    engine = paired(target, "none").engine(2, Budget(pages=30, prefill_tokens=10))
    early = engine.add(Request([5], Sampling(max_new_tokens=40)))
    engine.step()
    late = engine.add(Request(SHARED, Sampling(max_new_tokens=2)))
    while not late.sources:
        engine.step()
    assert len(early.sources) == 1 + len(SHARED) // 10


def test_the_least_recently_used_prefix_is_evicted_first(target):
    engine = paired(target, "none").engine(1, Budget(pages=9, prefill_tokens=64))
    first, second, third = (tiny.random_tokens(40, seed) for seed in range(3))
    order = [first, second, first, third, first, second]
    answers = [engine.run([Request(prompt, Sampling(max_new_tokens=1))])[0] for prompt in order]
    assert [each.cached for each in answers] == [0, 0, 39, 0, 39, 0]


def test_a_request_that_must_wait_for_pages_evicts_no_prefix_meanwhile(target):
    engine = paired(target, "none").engine(2, Budget(pages=16, prefill_tokens=256))
    engine.run([Request(SHARED, Sampling(max_new_tokens=1))])
    prompts = tiny.random_tokens(100, 1), SHARED + tiny.random_tokens(130, 2)
    first, second = engine.run([Request(prompt, Sampling(max_new_tokens=5)) for prompt in prompts])
    assert first.times[-1] < second.times[0]
    assert second.cached == len(SHARED) - 1
