"""What a token of a model takes, from its shapes alone."""

import math
from itertools import cycle

import torch

from draftsmith.models.model import CausalLM
from draftsmith.models.sizes import RECURRENT_TYPES, Sizes, layer_configs

# The attributes of a mixer that give the shape of its state: Gated DeltaNet's, Mamba-2's and KDA's.
_STATE_SIZES = (
    ("num_v_heads", "head_k_dim", "head_v_dim"),
    ("num_heads", "ssm_state_size", "head_dim"),
    ("num_heads", "head_dim", "head_dim"),
)


def active_weights(lm: CausalLM) -> float:
    """A mixture's experts are stacked in three dimensions, and a token visits only some."""
    visited = getattr(lm.config, "num_experts_per_tok", None)
    return sum(
        each.numel() * (visited / len(each) if visited and each.ndim == 3 else 1) for each in lm.layers.parameters()
    )


def kv_bytes(lm: CausalLM) -> int:
    """Of one token, in all layers. Latent attention has keys and values of sizes of their own."""
    config, first, numbers = lm.config, Sizes.of(lm), 0
    own = config.num_hidden_layers - (getattr(config, "num_kv_shared_layers", None) or 0)
    kinds = getattr(config, "layer_types", None) or ["full_attention"] * own
    for kind, layer in zip(kinds[:own], cycle(layer_configs(config))):
        if kind not in (*RECURRENT_TYPES, "mlp", "moe"):
            size = getattr(layer, "head_dim", None) or first.head_size
            key, value = (getattr(layer, name, None) or size for name in ("qk_head_dim", "v_head_dim"))
            numbers += (getattr(layer, "num_key_value_heads", None) or first.heads) * (key + value)
    return max(1, numbers) * lm.dtype.itemsize


def state_bytes(lm: CausalLM) -> int:
    """Of one sequence, in all recurrent layers: each convolution's window, and each scan's fp32 state."""
    total = 0
    for part in lm.layers.modules():
        if isinstance(part, torch.nn.Conv1d):
            total += part.in_channels * (part.kernel_size[0] - 1) * part.dilation[0] * lm.dtype.itemsize
        elif hasattr(part, "conv1d"):
            sizes = ([getattr(part, name, 0) for name in names] for names in _STATE_SIZES)
            total += 4 * next(filter(None, map(math.prod, sizes)), 0)
    return total
