import pytest
import torch

from draftsmith import Decoder, DraftsmithError
from draftsmith.decode import engine as engine_module
from draftsmith.decode.batching.blocks import BlockManager, extend_hashes
from draftsmith.decode.engine import Engine
from draftsmith.decode.sequence import Request
from draftsmith.models.attention.pool import PAGE
from draftsmith.models.model import Features
from draftsmith.options.decoding import Sampling
from tests import tiny

pytestmark = pytest.mark.gpu

SHARED = tiny.random_tokens(2 * PAGE + 8)
PROMPTS = [SHARED + tiny.random_tokens(3, seed) for seed in range(1, 6)] + [SHARED[:20], SHARED, [7]]


@pytest.fixture
def prefilled(monkeypatch):
    """The lengths of the chunks of prompts that the target computed."""
    lengths, prefill = [], engine_module.prefill
    monkeypatch.setattr(engine_module, "prefill", lambda *given: lengths.extend(given[2]) or prefill(*given))
    return lengths


@pytest.mark.parametrize("batch_size", [1, 3, 8])
def test_a_shared_prefix_is_computed_once_and_changes_no_answer_or_draft(batch_size, llama, medusa, prefilled):
    decoder = Decoder.from_pretrained(drafter=medusa, tree_size=4)
    results = decoder.generate_batch(PROMPTS, batch_size=batch_size, max_new_tokens=8)
    assert sum(prefilled) == sum(map(len, PROMPTS)) - 5 * 2 * PAGE - PAGE

    model = tiny.stock(llama)
    assert [result.token_ids for result in results] == [tiny.greedy(model, prompt, 8) for prompt in PROMPTS]
    alone = [Decoder(decoder._pair).generate(prompt, max_new_tokens=8) for prompt in PROMPTS]
    assert [each.stats.accepted_by_position for each in results] == [each.stats.accepted_by_position for each in alone]


def test_prefixes_outlast_a_smaller_batch_and_a_refused_prompt(llama, prefilled):
    decoder = Decoder.from_pretrained(llama)
    decoder.generate_batch(PROMPTS[:2], max_new_tokens=2)
    with pytest.raises(DraftsmithError, match="Shorten the prompt"):
        decoder.generate([5] * 300)
    decoder.generate(SHARED, max_new_tokens=2, batch_size=4)
    assert prefilled[-1] == len(SHARED) - 2 * PAGE


def test_a_later_turn_takes_over_the_earlier_one_with_its_features(target, prefilled):
    engine, sampling = Engine(target, slots=2, taps=[1]), Sampling(max_new_tokens=11)
    (first,) = engine.run([Request(SHARED, sampling, keep_features=True)])
    (second,) = engine.run([Request([*first.tokens, 9, 9], sampling, keep_features=True)])

    assert prefilled == [len(SHARED), len(SHARED) + 11 + 2 - 3 * PAGE]
    kept, fresh = Features.join(second.features), target.lm.forward_full([second.tokens[:-1]], [1]).to("cpu")
    torch.testing.assert_close((kept.hidden, kept.tapped), (fresh.hidden, fresh.tapped), atol=1e-4, rtol=1e-4)


def test_a_page_is_named_by_all_tokens_before_it_and_by_the_one_after_it():
    def changed(at):
        other = extend_hashes([], [token + (index == at) for index, token in enumerate(SHARED)])
        return [ours != theirs for ours, theirs in zip(extend_hashes([], SHARED), other, strict=True)]

    assert changed(0) == [True, True]
    assert changed(2 * PAGE) == [False, True]
    assert changed(2 * PAGE + 1) == [False, False]


def test_a_page_that_is_handed_out_again_loses_its_name():
    blocks, hashes = BlockManager(pages=3), extend_hashes([], SHARED)
    blocks.publish(pages := blocks.allocate(2), hashes, None)
    blocks.release(pages)
    assert blocks.allocate(1) == pages[1:]
    assert blocks.find(hashes, with_features=False) == (pages[:1], [])
