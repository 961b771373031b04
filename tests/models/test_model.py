import pytest
import torch

from draftsmith.models import layout
from draftsmith.models import model as model_module
from draftsmith.models.cache import KVCache
from draftsmith.models.layout import Layout, Segment
from draftsmith.models.loading import load_target
from tests import tiny


@pytest.mark.parametrize("family", ["llama", "gemma2", "granite", "gpt2", "gpt_oss"])
def test_packed_sequences_get_the_models_own_logits_and_hidden_states(family, tmp_path):
    name = tiny.build(tmp_path, family)
    lm, model = load_target(name).lm, tiny.stock(name)
    sequences = [tiny.random_tokens(length, seed) for seed, length in enumerate([9, 9, 2, 14])]

    features = lm.forward_full(sequences, taps=[0, 2])

    for tokens, ours in zip(sequences, features.split([9, 9, 2, 14]), strict=True):
        theirs = model(torch.tensor([tokens]), output_hidden_states=True)
        torch.testing.assert_close(lm.output(ours.hidden), theirs.logits[0], atol=1e-4, rtol=1e-4)
        taps = torch.cat([theirs.hidden_states[0][0], theirs.hidden_states[2][0]], dim=-1)
        torch.testing.assert_close(ours.tapped, taps, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_a_tree_node_sees_its_own_path_and_the_kept_path_survives_beyond_the_window(family, tmp_path):
    name = tiny.build(tmp_path, family)
    lm, model, cache = load_target(name).lm, tiny.stock(name), KVCache(1)
    prompt = tiny.random_tokens(2 * tiny.WINDOW)

    def expected(tokens):
        return model(torch.tensor([prompt + tokens])).logits[0, -1]

    lm([Segment(0, prompt)], cache)
    tree = lm([Segment(0, [10, 11, 12, 13, 14], parents=[-1, 0, 0, 1, 2])], cache)
    cache.commit(0, [0, 2, 4])
    after = lm([Segment(0, [15])], cache)

    paths = [[10], [10, 11], [10, 12], [10, 11, 13], [10, 12, 14], [10, 12, 14, 15]]
    ours = lm.output(torch.cat([tree.hidden, after.hidden]))
    torch.testing.assert_close(ours, torch.stack([expected(path) for path in paths]), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("family", ["llama", "mistral", "gpt_oss"])
@pytest.mark.parametrize(("allowance", "calls"), [(0, 3), (10**6, 1)])
def test_unequal_sequences_get_the_same_logits_in_one_padded_call_or_apart(
    family, allowance, calls, tmp_path, monkeypatch
):
    monkeypatch.setattr(layout, "_CPU_CALL", allowance)
    name = tiny.build(tmp_path, family)
    lm, model, cache = load_target(name).lm, tiny.stock(name), KVCache(3)
    prompts = [tiny.random_tokens(length, seed) for seed, length in enumerate([3, 2 * tiny.WINDOW, 7])]
    trees = [Segment(0, [10, 11, 12], [-1, 0, 0]), Segment(1, [13], [-1]), Segment(2, [14, 15], [-1, 0])]

    read = lm.prefill([Segment(*each) for each in enumerate(prompts)], cache)
    hidden = torch.cat([*(part.hidden[-1:] for part in read), lm(trees, cache).hidden])

    paths = [(0, []), (1, []), (2, []), (0, [10]), (0, [10, 11]), (0, [10, 12]), (1, [13]), (2, [14]), (2, [14, 15])]
    expected = [model(torch.tensor([prompts[slot] + path])).logits[0, -1] for slot, path in paths]
    torch.testing.assert_close(lm.output(hidden), torch.stack(expected), atol=1e-4, rtol=1e-4)
    for slot in range(3):
        cache.commit(slot, [])
    assert len(Layout(trees, cache, lm.device).groups) == calls


def test_a_prompt_read_in_pieces_has_the_features_of_one_pass(target, monkeypatch):
    monkeypatch.setattr(model_module, "PREFILL_TOKENS", 7)
    sequences = [tiny.random_tokens(17), tiny.random_tokens(4, seed=1)]

    pieces = target.lm.prefill([Segment(slot, tokens) for slot, tokens in enumerate(sequences)], KVCache(2))

    for tokens, features in zip(sequences, pieces, strict=True):
        torch.testing.assert_close(features.hidden, target.lm.forward_full([tokens]).hidden, atol=1e-4, rtol=1e-4)
