import pytest
import torch

from draftsmith.models.loading.target import load_target
from draftsmith.options.loading import Loading
from tests import tiny


@pytest.mark.parametrize(
    ("family", "settings", "fused"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True}, True),
        ("mistral", {}, True),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1}, True),
        ("qwen3", {}, True),
        ("llama", {"hidden_act": "gelu"}, False),
        ("gemma", {}, False),
    ],
)
@torch.no_grad()
def test_a_model_gives_its_own_streams_whether_or_not_the_fused_layers_fit(family, settings, fused, tmp_path):
    name, tokens = tiny.build(tmp_path, family, noise=0.1, **settings), tiny.random_tokens(20)
    lm = load_target(name).lm
    features = lm.forward_full([tokens], taps=[0, 2])
    streams = tiny.stock(name)(torch.tensor([tokens]), output_hidden_states=True).hidden_states

    assert (lm.fused is not None) == fused
    torch.testing.assert_close(features.hidden, streams[-1][0], atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(features.tapped, torch.cat([streams[0], streams[2]], -1)[0], atol=1e-4, rtol=1e-4)


def test_without_packed_kernels_joined_weights_are_held_once(llama):
    attention = load_target(llama, Loading(dtype="float16")).lm.layers[0].self_attn
    places = {each.weight.untyped_storage().data_ptr() for each in (attention.q_proj, attention.v_proj)}
    assert len(places) == 1
