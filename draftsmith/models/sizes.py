"""The sizes that a head inherits from its target, in the same terms for every family."""

import math
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor
from transformers import LlamaConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from draftsmith.models.model import CausalLM

RECURRENT_TYPES = "linear_attention", "conv", "mamba"  # These are values of a config's `layer_types`.
_LARGEST_HEAD, _USUAL_HEAD, _USUAL_KV_HEADS = 256, 128, 8
_EXPERTS = "num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"


def layer_configs(config: Any) -> list[Any]:
    """Return each layer's config, or only the model's config if all layers are alike."""
    return list(config.per_layer_config) if config.is_heterogeneous else [config]


def splittable_heads(config: Any) -> int:
    """Return the number that a tensor-parallel size must divide: the GCD of all layers' KV head counts."""
    layers = layer_configs(config.get_text_config())
    return math.gcd(*(getattr(layer, "num_key_value_heads", None) or layer.num_attention_heads for layer in layers))


@dataclass(frozen=True)
class Sizes:
    """The sizes of a Llama layer that resembles the target's first layer.

    A stored head is rebuilt from these sizes, so the way in which they are derived must not change.
    """

    width: int
    intermediate: int
    heads: int
    kv_heads: int
    head_size: int
    epsilon: float
    rope: dict[str, Any]
    positions: int

    @classmethod
    def of(cls, lm: CausalLM) -> Self:
        config = layer_configs(lm.config)[0]
        heads, own = config.num_attention_heads, getattr(config, "intermediate_size", None)
        return cls(
            width=lm.width,
            intermediate=own if isinstance(own, int) and own > 0 else 3 * lm.width,
            heads=heads,
            kv_heads=getattr(config, "num_key_value_heads", None) or heads,
            head_size=getattr(config, "head_dim", None) or lm.width // heads,
            epsilon=getattr(config, "rms_norm_eps", None) or 1e-6,
            rope=_rope(config),
            # This is the length before RoPE scaling, because an engine scales an exported head as it does the target.
            positions=min(lm.context_length, lm.config.max_position_embeddings) if lm.context_length else 2**20,
        )

    @classmethod
    def servable(cls, lm: CausalLM) -> Self:
        """Return the sizes for a new head.

        They are the target's, except where an engine would refuse them or they would not suit a dense layer.
        """
        sizes, config = cls.of(lm), layer_configs(lm.config)[0]
        kv_heads = math.gcd(sizes.kv_heads, sizes.width)
        # Latent attention has a key for every head, but caches far less than that.
        if getattr(config, "kv_lora_rank", None):
            kv_heads = math.gcd(kv_heads, _USUAL_KV_HEADS)
        # A Llama config is valid only if its heads divide its width.
        heads = max(count for count in range(kv_heads, sizes.heads + 1, kv_heads) if sizes.width % count == 0)
        # Attention kernels need a head size that is a multiple of 8.
        head_size = _USUAL_HEAD if sizes.head_size > _LARGEST_HEAD else -(-sizes.head_size // 8) * 8
        one_expert = sizes.intermediate < 2 * sizes.width and any(getattr(config, key, None) for key in _EXPERTS)
        intermediate = 3 * sizes.width if one_expert else sizes.intermediate
        return replace(sizes, intermediate=intermediate, heads=heads, kv_heads=kv_heads, head_size=head_size)

    def frequencies(self) -> tuple[Tensor, float]:
        """Return RoPE's fp32 inverse frequencies [head size / 2] and its scale."""
        config = LlamaConfig(
            hidden_size=self.heads * self.head_size,
            num_attention_heads=self.heads,
            max_position_embeddings=self.positions,
            rope_parameters=dict(self.rope),
        )
        rotary = LlamaRotaryEmbedding(config)
        return rotary.inv_freq, rotary.attention_scaling


def _rope(config: Any) -> dict[str, Any]:
    """Return the target's RoPE base and scaling, as a draft head uses them.

    A draft head rotates the whole of each attention head, and by the same angles at every sequence length.
    """
    rope = getattr(config, "rope_parameters", None) or {}
    rope = rope.get("full_attention", rope) or {}
    if rope.get("rope_type") in ("linear", "llama3", "yarn"):
        return {key: value for key, value in rope.items() if key != "partial_rotary_factor" and "mrope" not in key}
    return {"rope_type": "default", "rope_theta": rope.get("rope_theta", 10_000.0)}


@torch.no_grad()
def final_gain(lm: CausalLM) -> Tensor:
    """Return the gain [width] of the target's final norm, however its family stores that gain."""
    norm = lm.final_norm
    signs = (-1.0) ** torch.arange(lm.width)
    if getattr(norm, "weight", None) is None:
        return signs.abs()
    signs = signs.to(norm.weight)
    return ((norm(signs) - norm(-signs)) / 2 * signs).float()
