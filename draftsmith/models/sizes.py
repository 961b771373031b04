"""What a head takes over from its target, in the same terms for every family."""

import math
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor
from transformers import LlamaConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from draftsmith.models.model import CausalLM

RECURRENT_TYPES = "linear_attention", "conv", "mamba"  # of layers
_LARGEST_HEAD, _USUAL_HEAD, _USUAL_KV_HEADS = 256, 128, 8
_EXPERTS = "num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"


def layer_configs(config: Any) -> list[Any]:
    """Of each layer, or just the model's if they are all alike."""
    return list(config.per_layer_config) if config.is_heterogeneous else [config]


def splittable_heads(config: Any) -> int:
    """What a tensor-parallel size must divide: the key heads of every layer."""
    layers = layer_configs(config.get_text_config())
    return math.gcd(*(getattr(each, "num_key_value_heads", None) or each.num_attention_heads for each in layers))


@dataclass(frozen=True)
class Sizes:
    """Those of a Llama layer like the target's first. A stored head is rebuilt from them, so they must not change."""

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
            # Before RoPE scaling, which an engine applies to an exported head's as it does to the target's.
            positions=min(lm.context_length, lm.config.max_position_embeddings) if lm.context_length else 2**20,
        )

    @classmethod
    def servable(cls, lm: CausalLM) -> Self:
        """For a new head: the same, except where an engine would refuse them or they would suit no dense layer."""
        sizes, config = cls.of(lm), layer_configs(lm.config)[0]
        kv_heads = math.gcd(sizes.kv_heads, sizes.width)
        if getattr(config, "kv_lora_rank", None):  # latent attention has a key for every head, but caches far less
            kv_heads = math.gcd(kv_heads, _USUAL_KV_HEADS)
        # A Llama config is valid only if its heads divide its width.
        heads = max(each for each in range(kv_heads, sizes.heads + 1, kv_heads) if sizes.width % each == 0)
        # Attention kernels take multiples of 8.
        head_size = _USUAL_HEAD if sizes.head_size > _LARGEST_HEAD else -(-sizes.head_size // 8) * 8
        one_expert = sizes.intermediate < 2 * sizes.width and any(getattr(config, key, None) for key in _EXPERTS)
        intermediate = 3 * sizes.width if one_expert else sizes.intermediate
        return replace(sizes, intermediate=intermediate, heads=heads, kv_heads=kv_heads, head_size=head_size)

    def frequencies(self) -> tuple[Tensor, float]:
        """RoPE's fp32 inverse frequencies [head size / 2], and its scale."""
        config = LlamaConfig(
            hidden_size=self.heads * self.head_size,
            num_attention_heads=self.heads,
            max_position_embeddings=self.positions,
            rope_parameters=dict(self.rope),
        )
        rotary = LlamaRotaryEmbedding(config)
        return rotary.inv_freq, rotary.attention_scaling


def _rope(config: Any) -> dict[str, Any]:
    """The target's base and scaling. A head rotates whole heads, and by the same angles at every length."""
    rope = getattr(config, "rope_parameters", None) or {}
    rope = rope.get("full_attention", rope) or {}
    if rope.get("rope_type") in ("linear", "llama3", "yarn"):
        return {key: value for key, value in rope.items() if key != "partial_rotary_factor" and "mrope" not in key}
    return {"rope_type": "default", "rope_theta": rope.get("rope_theta", 10_000.0)}


@torch.no_grad()
def final_gain(lm: CausalLM) -> Tensor:
    """[width]: what the target's last norm multiplies by, however its family stores that."""
    norms = [part for part in lm.backbone.children() if "Norm" in type(part).__name__]
    norms = [norm for norm in norms if getattr(norm, "weight", None) is None or len(norm.weight) == lm.width]
    signs = (-1.0) ** torch.arange(lm.width)
    if not norms or getattr(norms[-1], "weight", None) is None:
        return signs.abs()
    signs = signs.to(norms[-1].weight)
    return ((norms[-1](signs) - norms[-1](-signs)) / 2 * signs).float()
