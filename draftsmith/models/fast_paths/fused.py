"""The Llama layer in fewer operations, for frozen targets and frozen heads.

Apart from its matrix products, a decoding step takes time in proportion to its number of operations. Here q, k and v
are one product, gate and up are another, and queries and keys rotate together. With Triton, each run of a backbone's
elementwise operations is one kernel. A model of any other family runs its own forward pass.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import rms_norm, silu

from draftsmith.models.attention.interface import Attention, configured_window
from draftsmith.models.attention.metadata import AttentionOptions
from draftsmith.models.fast_paths.linears import Kernel, Precision, joined_kernel

# The backbones whose layers are exactly the ones below.
_FITTING = {
    f"transformers.models.{family.lower()}.modeling_{family.lower()}.{family}Model"
    for family in ("Llama", "Mistral", "Qwen2", "Qwen3")
}

# Takes the residual stream and a sublayer's output, and returns their sum and its norm. All are [tokens, width].
AddNorm = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


def fits_fused(backbone: Any) -> bool:
    """Quantized and adapted layers, which are no longer plain linear ones, do not fit."""
    if f"{type(backbone).__module__}.{type(backbone).__name__}" not in _FITTING:
        return False
    projections = [part for name, part in backbone.named_modules() if name.endswith("_proj")]
    return backbone.config.hidden_act == "silu" and all(type(part) is nn.Linear for part in projections)


def _norm_kernel(gain: Tensor, epsilon: float) -> Kernel:
    """RMSNorm with frozen weights."""
    width = len(gain)
    if gain.device.type != "cpu" or gain.dtype != torch.float32:
        return lambda stream: rms_norm(stream, (width,), gain, epsilon)
    # On a CPU, torch's rms_norm takes eight operations. x / √(mean x² + ε) = √n·x / hypot(‖x‖, √(nε)) takes four.
    scaled, floor = gain * width**0.5, gain.new_tensor((width * epsilon) ** 0.5)
    return lambda stream: (stream * scaled).div_(torch.linalg.vector_norm(stream, dim=-1, keepdim=True).hypot_(floor))


def _rotate(heads: Tensor, cos: Tensor, sin: Tensor, gains: Tensor | None, epsilon: float) -> Tensor:
    if gains is not None:
        heads = rms_norm(heads, heads.shape[-1:], None, epsilon) * gains
    return (heads * cos).addcmul_(heads.roll(heads.shape[-1] // 2, -1), sin)


def _swiglu(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, -1)
    return silu(gate).mul_(up)


class _Elementwise:
    """The parts between the matrix products, as torch's operations or as Triton kernels."""

    def __init__(self, triton: bool) -> None:
        self.kernels: Any = None
        if triton:
            from draftsmith.kernels import elementwise  # Triton is installed only beside CUDA

            self.kernels = elementwise
        self.rotate = self.kernels.rotate if triton else _rotate
        self.swiglu = self.kernels.swiglu if triton else _swiglu

    def add_norm(self, stock: Any) -> AddNorm:
        gain, epsilon = stock.weight.detach(), stock.variance_epsilon
        if self.kernels:
            return lambda stream, update: self.kernels.add_rms_norm(stream, update, gain, epsilon)
        norm = _norm_kernel(gain, epsilon)
        return lambda stream, update: (total := update.add_(stream), norm(total))


class FusedNorm(nn.Module):
    """A frozen `nn.RMSNorm`."""

    def __init__(self, stock: nn.RMSNorm) -> None:
        super().__init__()
        assert stock.eps is not None
        self.weight, self.kernel = stock.weight, _norm_kernel(stock.weight.detach(), stock.eps)

    def forward(self, states: Tensor) -> Tensor:
        return self.kernel(states)


class FusedAttention(nn.Module):
    """Frozen self-attention with one product for queries, keys and values, and one rotation for the first two."""

    def __init__(self, stock: Any, head_size: int, precision: Precision) -> None:
        super().__init__()
        self.qkv = joined_kernel([stock.q_proj, stock.k_proj, stock.v_proj], precision)
        self.out = joined_kernel([stock.o_proj], precision)
        self.head_size = head_size
        self.heads, self.kv_heads = stock.q_proj.out_features // head_size, stock.k_proj.out_features // head_size

    def forward(
        self,
        states: Tensor,  # [tokens, width]
        rotate: Kernel,  # applies RoPE to [tokens, heads + kv heads, head size]
        attend: Callable[[Tensor, Tensor, Tensor], Tensor],  # takes queries, keys and values [tokens, heads, head size]
    ) -> Tensor:
        tokens = states.shape[0]
        projected = self.qkv.run(states).view(tokens, -1, self.head_size)
        pairs, values = projected.split_with_sizes((self.heads + self.kv_heads, self.kv_heads), 1)
        queries, keys = rotate(pairs).split_with_sizes((self.heads, self.kv_heads), 1)
        return self.out.run(attend(queries, keys, values).reshape(tokens, -1))


class FusedMLP(nn.Module):
    """A frozen SwiGLU block with one product for the gate and the up projection."""

    def __init__(self, stock: Any, precision: Precision, swiglu: Kernel = _swiglu) -> None:
        super().__init__()
        self.gate_up = joined_kernel([stock.gate_proj, stock.up_proj], precision)
        self.down, self.swiglu = joined_kernel([stock.down_proj], precision), swiglu

    def forward(self, states: Tensor) -> Tensor:
        return self.down.run(self.swiglu(self.gate_up.run(states)))


class _Layer:
    """A backbone's layer. It also applies the next layer's first norm, in one kernel with the residual addition."""

    def __init__(self, stock: Any, next_norm: Any, precision: Precision, parts: _Elementwise) -> None:
        attention = stock.self_attn
        self.name = attention, 1  # the name under which the stock layer's first call keeps its keys in the pool
        self.attention = fused = FusedAttention(attention, attention.head_dim, precision)
        self.mlp = FusedMLP(stock.mlp, precision, parts.swiglu)
        self.kinds = {product.kind for product in (fused.qkv, fused.out, self.mlp.gate_up, self.mlp.down)}
        self.norms = parts.add_norm(stock.post_attention_layernorm), parts.add_norm(next_norm)
        self.rotate, self.epsilon = parts.rotate, stock.input_layernorm.variance_epsilon
        self.options = AttentionOptions(configured_window(attention))
        self.head_gains = None  # [heads + kv heads, head size]
        if hasattr(attention, "q_norm"):
            gains = attention.q_norm.weight.expand(fused.heads, -1), attention.k_norm.weight.expand(fused.kv_heads, -1)
            self.head_gains = torch.cat(gains)

    def __call__(
        self,
        stream: Tensor,  # [tokens, width]
        normed: Tensor,  # [tokens, width]
        cos: Tensor,  # [tokens, 1, head size]
        sin: Tensor,  # [tokens, 1, head size], negated in its first half
        attention: Attention,
    ) -> tuple[Tensor, Tensor]:
        def rotate(pairs: Tensor) -> Tensor:
            return self.rotate(pairs, cos, sin, self.head_gains, self.epsilon)

        def attend(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
            return attention(self.name, _heads_first(queries), _heads_first(keys), _heads_first(values), self.options)

        # Calling `forward` skips torch's check for hooks, which takes a noticeable share of a small model's step.
        stream, normed = self.norms[0](stream, self.attention.forward(normed, rotate, attend))
        return self.norms[1](stream, self.mlp.forward(normed))


def _heads_first(states: Tensor) -> Tensor:
    """[tokens, heads, head size] -> [1, heads, tokens, head size], in one operation."""
    (tokens, heads, size), (token_stride, head_stride, _) = states.shape, states.stride()
    return states.as_strided((1, heads, tokens, size), (tokens * token_stride, head_stride, token_stride, 1))


class FusedBackbone:
    def __init__(self, stock: Any, precision: Precision, triton: bool) -> None:
        self.stock, parts = stock, _Elementwise(triton)
        first, *norms = *(layer.input_layernorm for layer in stock.layers), stock.norm
        self.norm = _norm_kernel(first.weight.detach(), first.variance_epsilon)
        self.layers = [_Layer(*pair, precision, parts) for pair in zip(stock.layers, norms, strict=True)]
        self.kinds = {kind for layer in self.layers for kind in layer.kinds}

    def __call__(
        self,
        stream: Tensor,  # [tokens, width]: the embeddings
        positions: Tensor,  # [tokens]
        attention: Attention,
        taps: Sequence[int],
    ) -> tuple[Tensor, list[Tensor]]:
        """The last hidden state and the tapped streams, each [tokens, width]."""
        cos, sin = (part[0, :, None] for part in self.stock.rotary_emb(stream, positions[None]))
        sin[..., : sin.shape[-1] // 2].neg_()  # so that rotating by half a head needs no negation
        tapped, normed = {0: stream}, self.norm(stream)
        for index, layer in enumerate(self.layers, start=1):
            stream, normed = layer(stream, normed, cos, sin, attention)
            if index in taps:
                tapped[index] = stream
        return normed, [tapped[tap] for tap in taps]
