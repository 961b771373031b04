import pytest
import torch

from draftsmith import Decoder
from draftsmith.decode.engine import Engine
from draftsmith.decode.sequence import Request
from draftsmith.decode.settings import Sampling
from draftsmith.models.model import CausalLM, Features
from tests import tiny

SHARED = tiny.random_tokens(40)
PROMPTS = [SHARED + tiny.random_tokens(3, seed) for seed in range(1, 6)] + [SHARED[:20], SHARED, [7]]


@pytest.fixture
def read(monkeypatch):
    """The lengths of the chains that were read as prompts."""
    lengths, prefill = [], CausalLM.prefill

    def counted(self, chains, *rest):
        lengths.extend(len(chain.tokens) for chain in chains)
        return prefill(self, chains, *rest)

    monkeypatch.setattr(CausalLM, "prefill", counted)
    return lengths


@pytest.mark.parametrize("batch_size", [1, 3, 8])
def test_a_shared_prefix_is_computed_once_and_changes_no_answer_or_draft(batch_size, llama, medusa, read):
    decoder = Decoder.from_pretrained(drafter=medusa, tree_size=4)
    results = decoder.generate_batch(PROMPTS, batch_size=batch_size, max_new_tokens=8)
    assert sum(read) <= len(SHARED) + 5 * 4 + 3 + 20 * (batch_size == 1)

    model = tiny.stock(llama)
    assert [result.token_ids for result in results] == [tiny.greedy(model, prompt, 8) for prompt in PROMPTS]
    alone = [decoder.generate(prompt, max_new_tokens=8) for prompt in PROMPTS]
    assert [each.stats.accepted_by_position for each in results] == [each.stats.accepted_by_position for each in alone]


def test_a_later_turn_takes_over_the_earlier_one_with_its_features(target, read):
    engine, sampling = Engine(target, slots=2, taps=[1]), Sampling(max_new_tokens=6)
    (first,) = engine.run([Request(SHARED, sampling, keep_features=True)])
    (second,) = engine.run([Request([*first.tokens, 9, 9], sampling, keep_features=True)])

    assert read == [len(SHARED), 3]
    kept, fresh = Features.join(second.features), target.lm.forward_full([second.tokens[:-1]], [1])
    torch.testing.assert_close((kept.hidden, kept.tapped), (fresh.hidden, fresh.tapped), atol=1e-4, rtol=1e-4)
