"""Decoding within a fixed number of pages."""

import pytest
import torch

from draftsmith.decode.batching.memory import KVBudget
from draftsmith.decode.model_pair import load_pair
from draftsmith.decode.proposals.beam import Beam
from draftsmith.decode.sequence import Request
from draftsmith.models.attention.pool import PAGE
from draftsmith.models.loading.target import load_target
from draftsmith.options.decoding import Sampling, Speculation
from draftsmith.options.loading import Loading
from tests import tiny
from tests.tiny import HEADS

SHARED = tiny.random_tokens(50)
PROMPTS = [SHARED[: 50 - 9 * (seed % 3)] + tiny.random_tokens(seed + 1, seed + 1) for seed in range(6)]


def paired(target, drafter, **speculation):
    return load_pair(target, str(drafter), Speculation(**speculation), Loading())


@pytest.mark.parametrize(("temperature", "size"), [(0.0, "tree_size"), (1.0, "num_speculative_tokens")])
def test_preempted_sequences_finish_as_if_they_had_run_alone(target, near_copy, temperature, size):
    pair = paired(target, near_copy, **{size: 4})
    requests = [Request(each, Sampling(max_new_tokens=45, temperature=temperature, seed=3)) for each in PROMPTS]
    engine = pair.engine(4, KVBudget(pages=12, prefill_tokens=7))
    answers = engine.run(requests)

    assert engine.scheduler.counts.preemptions
    assert [each.tokens for each in answers] == [pair.engine(1).run([each])[0].tokens for each in requests]
    assert engine.scheduler.blocks.held == 1  # the null page
    assert [pool.pages for pool in engine.pools] == [13, 13]


@pytest.mark.parametrize("method", [*HEADS, "draft-model"])
def test_a_drafter_drafts_the_same_after_a_cached_prefix_and_a_chunked_prefill(
    method, target, near_copy, tmp_path, monkeypatch
):
    drafter = near_copy if method == "draft-model" else tiny.random_head(target, tmp_path, method)
    pair, seen, grow = paired(target, drafter, num_speculative_tokens=3), [], Beam.grow
    monkeypatch.setattr(Beam, "grow", lambda self, logits, *rest: seen.append(logits) or grow(self, logits, *rest))

    def drafted(engine, prompt):
        seen.clear()
        (generation,) = engine.run([Request(prompt, Sampling(max_new_tokens=6))])
        return generation.cached, torch.cat(seen)

    engine = pair.engine(2, KVBudget(pages=30, prefill_tokens=11))
    drafted(engine, [*SHARED, 5, 6])
    (cached, shared), (_, alone) = drafted(engine, [*SHARED, 7]), drafted(pair.engine(1), [*SHARED, 7])
    assert cached == 3 * PAGE
    torch.testing.assert_close(shared, alone, atol=1e-3, rtol=1e-3)


def test_a_long_prompt_is_read_in_chunks_between_the_rounds_of_others(target):
    engine = paired(target, "none").engine(2, KVBudget(pages=30, prefill_tokens=10))
    early = engine.add(Request([5], Sampling(max_new_tokens=40)))
    engine.step()
    late = engine.add(Request(SHARED, Sampling(max_new_tokens=2)))
    while not late.sources:
        engine.step()
    assert len(early.sources) == 1 + len(SHARED) // 10


def test_the_least_recently_used_prefix_is_evicted_first(target):
    engine = paired(target, "none").engine(1, KVBudget(pages=5, prefill_tokens=64))
    first, second, third = (tiny.random_tokens(40, seed) for seed in range(3))
    order = [first, second, first, third, first, second]
    answers = [engine.run([Request(prompt, Sampling(max_new_tokens=1))])[0] for prompt in order]
    assert [each.cached for each in answers] == [0, 0, 2 * PAGE, 0, 2 * PAGE, 0]


def test_a_request_that_must_wait_for_pages_evicts_no_prefix_meanwhile(target):
    engine = paired(target, "none").engine(2, KVBudget(pages=16, prefill_tokens=256))
    engine.run([Request(SHARED, Sampling(max_new_tokens=1))])
    prompts = tiny.random_tokens(100, 1), SHARED + tiny.random_tokens(130, 2)
    first, second = engine.run([Request(prompt, Sampling(max_new_tokens=5)) for prompt in prompts])
    assert first.times[-1] < second.times[0]
    assert second.cached == 3 * PAGE


def test_one_long_prompt_among_many_short_ones_takes_at_most_twice_the_memory_of_the_live_tokens(tmp_path):
    target = load_target(tiny.build(tmp_path, max_position_embeddings=16_384, eos_token_id=tiny.VOCABULARY))
    prompts = [tiny.random_tokens(100 if seed else 8192, seed) for seed in range(64)]
    engine = paired(target, "ngram").engine(64)
    answers = engine.run([Request(prompt, Sampling(max_new_tokens=4)) for prompt in prompts])

    assert max(each.times[0] for each in answers) < min(each.times[-1] for each in answers)  # all were live at once
    token_bytes = 3 * 2 * 2 * 8 * 4  # layers, keys and values, heads, head size, float32
    allocated = sum(tensor.untyped_storage().nbytes() for pool in engine.pools for tensor in pool.tensors.values())
    assert 1 <= allocated / (token_bytes * sum(len(each.tokens) for each in answers)) <= 2


def test_a_sequence_that_outgrows_the_pool_fails_alone(target):
    engine = paired(target, "none").engine(2, KVBudget(pages=4, prefill_tokens=64))
    long, short = (engine.add(Request(prompt, Sampling(max_new_tokens=30))) for prompt in (SHARED + SHARED[:12], [5]))
    while len(engine):
        engine.step()
    assert "does not fit in the free memory" in long.error
    assert short.finish_reason == "length"
