"""What a head takes over from its target, in the same terms for every family."""

from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor
from transformers import LlamaConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from draftsmith.models.model import CausalLM


@dataclass(frozen=True)
class Sizes:
    """Those of a Llama layer like the target's own."""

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
        config, heads = lm.config, lm.config.num_attention_heads
        own = getattr(config, "intermediate_size", None)
        return cls(
            width=lm.width,
            intermediate=own if isinstance(own, int) else 3 * lm.width,
            heads=heads,
            kv_heads=getattr(config, "num_key_value_heads", None) or heads,
            head_size=getattr(config, "head_dim", None) or lm.width // heads,
            epsilon=getattr(config, "rms_norm_eps", 1e-6),
            rope=_rope(config),
            positions=lm.context_length or 2**20,
        )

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
    rope = rope.get("full_attention", rope)
    if rope.get("rope_type") in ("linear", "llama3", "yarn"):
        return {key: value for key, value in rope.items() if key != "partial_rotary_factor"}
    return {"rope_type": "default", "rope_theta": rope.get("rope_theta", 10_000.0)}


@torch.no_grad()
def final_gain(lm: CausalLM) -> Tensor:
    """[width]: what the target's last norm multiplies by, however its family stores that."""
    norms = [part for part in lm.model.get_decoder().children() if "Norm" in type(part).__name__]
    signs = (-1.0) ** torch.arange(lm.width)
    if not norms or getattr(norms[-1], "weight", None) is None:
        return signs.abs()
    signs = signs.to(norms[-1].weight)
    return ((norms[-1](signs) - norms[-1](-signs)) / 2 * signs).float()
