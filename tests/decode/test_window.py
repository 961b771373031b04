"""A windowed drafter keeps only the end of each sequence, and drafts as if it had kept it all."""

from dataclasses import replace

import pytest

from draftsmith.decode.batching.memory import KVBudget
from draftsmith.decode.engine import Engine
from draftsmith.decode.model_pair import load_pair
from draftsmith.decode.sequence import Request
from draftsmith.models.loading.target import load_target
from draftsmith.options.decoding import Sampling, Speculation
from tests import tiny

WINDOW = 20
HEADS = [("eagle3", 1), ("eagle3", 2), ("dspark", 2)]


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    long = load_target(tiny.build(tmp_path_factory.mktemp("long"), max_position_embeddings=2048))
    return replace(long, eos_ids=frozenset())


def windowed(target, folder, method, layers):
    tiny.random_head(target, folder, method, sliding_window=WINDOW, num_layers=layers)
    return load_pair(target, str(folder), Speculation(), target.loading).drafter


def conversation(engine):
    """Decodes three turns beside a short prompt, and returns all the drafter's logits."""
    seen, prompt = [], tiny.random_tokens(150)
    engine.round.drafting.logits_hooks.append(lambda batch, depth, logits: seen.append(logits.clone()))
    for turn in range(3):
        requests = [Request(asked, Sampling(max_new_tokens=45)) for asked in (prompt, tiny.random_tokens(9, turn + 1))]
        answer, _ = engine.run(requests)
        prompt = [*answer.tokens, *tiny.random_tokens(3 + 30 * turn, turn + 5)]
    return seen


@pytest.mark.parametrize("budget", [None, KVBudget(pages=64, prefill_tokens=40)], ids=["growing", "in chunks"])
@pytest.mark.parametrize(("method", "layers"), HEADS)
def test_it_drafts_as_with_its_whole_cache(method, layers, budget, target, tmp_path):
    drafter, chain = windowed(target, tmp_path, method, layers), Speculation(num_speculative_tokens=3)
    found = conversation(Engine(target, drafter, chain, slots=2, budget=budget))
    drafter.window = None  # Its layers still attend within the window, but the engine keeps every page.
    expected = conversation(Engine(target, drafter, chain, slots=2, budget=budget))
    for own, whole in zip(found, expected, strict=True):
        assert own.allclose(whole, atol=2e-3)


def test_its_cache_and_its_prefill_stop_growing_with_the_context(target, tmp_path):
    drafter, sizes, read = windowed(target, tmp_path, "eagle3", 1), {}, []
    drafter.fc.register_forward_hook(lambda _, inputs, output: read.append(len(output)))
    for length in 512, 1024:
        engine, read[:] = Engine(target, drafter, Speculation(num_speculative_tokens=3)), []
        engine.run([Request(tiny.random_tokens(length), Sampling(max_new_tokens=400))])
        sizes[length] = engine.round.drafting.pool.pages, read[0]
        assert engine.scheduler.window.blocks.held == 1
    assert sizes[512] == sizes[1024] and sizes[512][0] < 512 / 16 and sizes[512][1] < 2 * WINDOW


def test_the_next_turn_reuses_the_whole_conversation(target, tmp_path):
    engine = Engine(target, windowed(target, tmp_path, "eagle3", 1), Speculation(num_speculative_tokens=3))
    (first,) = engine.run([Request(tiny.random_tokens(300), Sampling(max_new_tokens=40))])
    (second,) = engine.run([Request([*first.tokens, 5, 6], Sampling(max_new_tokens=2))])
    assert second.cached == 336
