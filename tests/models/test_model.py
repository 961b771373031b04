import pytest
import torch

from draftsmith.models.attention import sdpa
from draftsmith.models.attention.interface import KVCache
from draftsmith.models.attention.metadata import Context
from draftsmith.models.attention.packing import Packing
from draftsmith.models.loading.target import load_target
from tests import tiny
from tests.operators import Operators

pytestmark = pytest.mark.gpu

TABLE = [[5, 2], [3, 4], [1, 6]]  # the second is contiguous
ONE_OF_EACH_RULE = "qwen3_5_text", "kimi_linear", "nemotron_h"


def assert_close(ours, theirs):
    torch.testing.assert_close(ours.cpu(), theirs, atol=2e-4, rtol=2e-4)


@pytest.mark.parametrize("family", ["llama", "gemma2", "granite", "gpt2", "gpt_oss", "deepseek_v3", "llama4_text"])
def test_packed_sequences_get_the_models_own_logits_and_hidden_states(family, tmp_path):
    name = tiny.build(tmp_path, family)
    lm, model = load_target(name).lm, tiny.stock(name)
    sequences = [tiny.random_tokens(length, seed) for seed, length in enumerate([9, 9, 2, 14])]

    features = lm.forward_full(sequences, taps=[0, 2])

    for tokens, ours in zip(sequences, features.split([9, 9, 2, 14]), strict=True):
        theirs = model(torch.tensor([tokens]), output_hidden_states=True)
        assert_close(lm.output(ours.hidden), theirs.logits[0])
        taps = torch.cat([theirs.hidden_states[0][0], theirs.hidden_states[2][0]], dim=-1)
        assert_close(ours.tapped, taps)


@pytest.mark.parametrize("family", ["llama", "mistral", "gpt_oss", "deepseek_v3", "llama4_text", *ONE_OF_EACH_RULE])
@pytest.mark.parametrize("call_bytes", [0, 10**9], ids=["apart", "in one call"])
@torch.no_grad()
def test_a_tree_node_sees_its_own_path_and_the_kept_path_survives_beyond_the_window(
    family, call_bytes, tmp_path, monkeypatch
):
    monkeypatch.setattr(sdpa, "_CPU_CALL_BYTES", call_bytes)
    monkeypatch.setattr(sdpa, "QUERY_BLOCK", 5)
    name = tiny.build(tmp_path, family)
    lm, model = load_target(name).lm, tiny.stock(name)
    (pool := lm.new_pool(3)).grow(7)
    prompts = [tiny.random_tokens(length, seed) for seed, length in enumerate([15, 19, 2])]

    def tensor(values):
        return torch.tensor(values, device=lm.device)

    def cache(beyond_the_prompts):
        lengths = [0 if beyond_the_prompts is None else len(each) + beyond_the_prompts for each in prompts]
        return KVCache(pool, Context.of(TABLE, lengths, lm.device), lm.triton)

    lm(tensor([token for each in prompts for token in each]), cache(None).chain(Packing([15, 19, 2], lm.device)))
    paths = [[10], [10, 11], [10, 12], [10, 11, 13], [10, 12, 14]]
    visible = tensor([[[path[: len(other)] == other for other in paths] for path in paths]] * 3)
    tree = lm(tensor([10, 11, 12, 13, 14] * 3), cache(0).tree(visible, visible.sum(dim=2) - 1))
    cache(0).commit(tensor([[0, 2, 4]] * 3))
    pool.commit_states(tensor([0, 1, 2]), tensor([4] * 3))
    after = lm(tensor([15] * 3), cache(3).chain(Packing([1] * 3, lm.device)))

    texts = [*(prompt + path for prompt in prompts for path in paths), *([*each, 10, 12, 14, 15] for each in prompts)]
    expected = [model(torch.tensor([text])).logits[0, -1] for text in texts]
    assert_close(lm.output(torch.cat([tree.hidden, after.hidden])), torch.stack(expected))


@pytest.mark.parametrize("family", ["llama", "mistral", "gemma2", "gpt_oss", "deepseek_v3"])
@torch.no_grad()
def test_no_tensor_of_a_long_pass_grows_with_the_square_of_its_length(family, tmp_path):
    lm = load_target(tiny.build(tmp_path, family, max_position_embeddings=4096, num_hidden_layers=2)).lm

    def largest(length):
        with Operators() as operators:
            lm.forward_full([tiny.random_tokens(length)])
        return operators.largest

    assert largest(4096) < min(6 * largest(1024), 4096**2 / 3)  # a square would grow 16 times
