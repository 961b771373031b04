"""The blocks that heads are built from, with the tensor names that serving engines expect."""

from itertools import count

import torch
from torch import Tensor, nn

from draftsmith.models.attention.interface import Attention
from draftsmith.models.attention.metadata import AttentionOptions
from draftsmith.models.sizes import Sizes
from draftsmith.models.stock_layer import Attend


def attend_in(attention: Attention, layer: int, window: int | None, *tensors: Tensor) -> Tensor:
    queries, keys, values = (tensor.transpose(0, 1)[None] for tensor in tensors)
    return attention(layer, queries, keys, values, AttentionOptions(window))[0]


def attending(attention: Attention, window: int | None) -> Attend:
    """Return the attention function for one step. Each call of it is for the next layer."""
    layers = count()
    return lambda *tensors: attend_in(attention, next(layers), window, *tensors)


class ResidualBlock(nn.Module):
    """z + silu(Wz + b), which starts as the identity."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.linear = nn.Linear(width, width)
        nn.init.zeros_(self.linear.weight)
        nn.init.zeros_(self.linear.bias)

    def forward(self, state: Tensor) -> Tensor:
        return state + nn.functional.silu(self.linear(state))


def rms_norm(sizes: Sizes, gain: Tensor | None = None) -> nn.RMSNorm:
    norm = nn.RMSNorm(sizes.width, sizes.epsilon)
    if gain is not None:
        norm.weight = nn.Parameter(gain.clone())
    return norm


class Rotation:
    """Not a dataclass: up to version 2.11, torch.compile loses the fields of a slotted one that it sees being made."""

    def __init__(self, cos: Tensor, sin: Tensor) -> None:
        self.cos = cos  # [tokens, 1, head size]
        self.sin = sin  # negated in its first half, so that rotating by half a head needs no negation

    def __call__(self, heads: Tensor) -> Tensor:
        return torch.addcmul(heads * self.cos, heads.roll(heads.shape[-1] // 2, -1), self.sin).to(heads.dtype)


class Rope:
    """Not a module, so that casting a head to half precision leaves the frequencies exact."""

    def __init__(self, sizes: Sizes, device: torch.device) -> None:
        frequencies, self.scale = sizes.frequencies()
        self.frequencies = torch.cat([-frequencies, frequencies]).to(device)

    def at(self, positions: Tensor) -> Rotation:
        angles = positions[:, None, None] * self.frequencies
        cos, sin = angles.cos(), angles.sin()
        return Rotation(cos, sin) if self.scale == 1 else Rotation(cos * self.scale, sin * self.scale)


class SelfAttention(nn.Module):
    def __init__(self, sizes: Sizes, inputs: int, qk_norm: bool) -> None:
        super().__init__()
        self.head_size = size = sizes.head_size
        self.q_proj = nn.Linear(inputs, sizes.heads * size, bias=False)
        self.k_proj = nn.Linear(inputs, sizes.kv_heads * size, bias=False)
        self.v_proj = nn.Linear(inputs, sizes.kv_heads * size, bias=False)
        self.o_proj = nn.Linear(sizes.heads * size, sizes.width, bias=False)
        self.q_norm, self.k_norm = (nn.RMSNorm(size, sizes.epsilon) if qk_norm else nn.Identity() for _ in "qk")

    def keys_and_values(self, states: Tensor, rotation: Rotation) -> tuple[Tensor, Tensor]:
        keys, values = (project(states).unflatten(-1, (-1, self.head_size)) for project in (self.k_proj, self.v_proj))
        return rotation(self.k_norm(keys.to(states.dtype))).to(values.dtype), values

    def forward(self, states: Tensor, rotation: Rotation, attend: Attend) -> Tensor:
        keys, values = self.keys_and_values(states, rotation)
        queries = self.q_norm(self.q_proj(states).to(states.dtype).unflatten(-1, (-1, self.head_size)))
        return self.o_proj(attend(rotation(queries).to(values.dtype), keys, values).flatten(1))


class MLP(nn.Module):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(sizes.width, sizes.intermediate, bias=False)
        self.up_proj = nn.Linear(sizes.width, sizes.intermediate, bias=False)
        self.down_proj = nn.Linear(sizes.intermediate, sizes.width, bias=False)

    def forward(self, states: Tensor) -> Tensor:
        return self.down_proj(nn.functional.silu(self.gate_proj(states)) * self.up_proj(states))


class Layer(nn.Module):
    """A Llama layer, or with `qk_norm` a Qwen3 one."""

    def __init__(self, sizes: Sizes, *, inputs: int = 0, input_norm: bool = True, qk_norm: bool = False) -> None:
        super().__init__()
        self.input_layernorm = rms_norm(sizes) if input_norm else nn.Identity()
        self.self_attn = SelfAttention(sizes, inputs or sizes.width, qk_norm)
        self.post_attention_layernorm = rms_norm(sizes)
        self.mlp = MLP(sizes)

    def forward(
        self, stream: Tensor, rotation: Rotation, attend: Attend, attention_input: Tensor | None = None
    ) -> Tensor:
        """Attention reads `attention_input`, if it is given, in place of the normalised stream."""
        stream = stream.to(self.post_attention_layernorm.weight.dtype)
        normed = self.input_layernorm(stream) if attention_input is None else attention_input
        stream = stream + self.self_attn(normed, rotation, attend)
        return stream + self.mlp(self.post_attention_layernorm(stream))
