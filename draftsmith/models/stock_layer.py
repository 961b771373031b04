"""One more decoder layer of a model's own family, run outside the model. A target's MTP module is built around one."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from draftsmith.models.attention.metadata import AttentionOptions
from draftsmith.models.model import CausalLM

# From queries [tokens, heads, head size], keys and values [tokens, kv heads, head size] to [tokens, heads, head size].
Attend = Callable[[Tensor, Tensor, Tensor], Tensor]


def new_layer(lm: CausalLM) -> nn.Module:
    """Return a layer that is built like the model's last attention layer."""
    index = max(index for index, layer in enumerate(lm.layers) if hasattr(layer, "self_attn"))
    return type(lm.layers[index])(lm.config, index).eval()


def new_norm(lm: CausalLM) -> nn.Module:
    """Return a norm of the same class as the model's final one."""
    return type(lm.backbone.norm)(lm.width, eps=lm.config.rms_norm_eps)


def rotary_of(lm: CausalLM) -> Callable[[Tensor], tuple[Tensor, Tensor]]:
    """Return the model's RoPE, as a function from positions [tokens] to the cosines and sines that its layers take."""
    rotary = lm.backbone.rotary_emb
    axes = (3, 1) if hasattr(rotary, "mrope_section") else (1,)  # Text has the same position on all three axes.
    return lambda positions: rotary(positions.float(), positions.expand(*axes, -1))


def routed_experts(layer: Any) -> nn.Module | None:
    return getattr(layer.mlp, "experts", None)


def keep_experts_dtype(experts: nn.Module) -> None:
    """Cast the experts' input to their dtype, so that they can stay in it while the rest of the layer changes."""
    experts.register_forward_pre_hook(_cast_input)


def _cast_input(experts: Any, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    return inputs[0].to(experts.down_proj.dtype), *inputs[1:]


def kv_sizes(layer: Any) -> list[tuple[int, int]]:
    """Return the heads and the head size of the keys, and of the values. Latent attention has a key for every head."""
    attention, config = layer.self_attn, layer.self_attn.config
    if hasattr(attention, "kv_b_proj"):
        return [(config.num_attention_heads, size) for size in (attention.qk_head_dim, attention.v_head_dim)]
    return [(config.num_key_value_heads, attention.head_dim)] * 2


def run_layer(
    layer: nn.Module,
    stream: Tensor,  # [tokens, width]
    cos: Tensor,
    sin: Tensor,
    attend: Attend,
) -> Tensor:
    rotation = cos.to(stream.dtype), sin.to(stream.dtype)
    return layer(stream[None], position_embeddings=rotation, attention=_StockAttention(attend))[0]


class _StockAttention:
    """Stands in for the `Attention` that a stock layer hands its queries, keys and values to."""

    def __init__(self, attend: Attend) -> None:
        self.attend = attend

    def name(self, module: nn.Module) -> None:
        return None

    def __call__(self, _: None, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        if options.scale:  # `attend` divides by the root of the head size, which this undoes.
            query = query * (options.scale * query.shape[-1] ** 0.5)
        return self.attend(*(part[0].transpose(0, 1).to(value.dtype) for part in (query, key, value)))[None]
