"""A shorter way through the commonest kind of layer, for frozen models.

Between its matrix products a step is bound by the number of operations. Here q, k and v are one product, gate and up
another, and queries and keys rotate together. With Triton, each stretch of elementwise operations is one kernel.
Any other kind of model runs its own forward pass.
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

# From the residual stream and a sublayer's output to their sum and its norm, each [tokens, width].
AddNorm = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


def fits_fused(backbone: Any) -> bool:
    """Quantized and adapted layers, which are no longer plain linear ones, do not fit."""
    if f"{type(backbone).__module__}.{type(backbone).__name__}" not in _FITTING:
        return False
    projections = [part for name, part in backbone.named_modules() if name.endswith("_proj")]
    return backbone.config.hidden_act == "silu" and all(type(part) is nn.Linear for part in projections)


def norm_kernel(gain: Tensor, epsilon: float) -> Kernel:
    """RMSNorm with frozen weights."""
    width = len(gain)
    if gain.device.type != "cpu" or gain.dtype != torch.float32:
        return lambda stream: rms_norm(stream, (width,), gain, epsilon)
    # On a CPU torch's own is eight operations. x / √(mean x² + ε) = √n·x / hypot(‖x‖, √(nε)) is four.
    scaled, floor = gain * width**0.5, gain.new_tensor((width * epsilon) ** 0.5)
    return lambda stream: (stream * scaled).div_(torch.linalg.vector_norm(stream, dim=-1, keepdim=True).hypot_(floor))


def _rotate(heads: Tensor, cos: Tensor, sin: Tensor, gains: Tensor | None, epsilon: float) -> Tensor:
    if gains is not None:
        heads = rms_norm(heads, heads.shape[-1:], None, epsilon) * gains
    return (heads * cos).addcmul_(heads.roll(heads.shape[-1] // 2, -1), sin)


def _swiglu(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, 1)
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
        norm = norm_kernel(gain, epsilon)
        return lambda stream, update: (total := update.add_(stream), norm(total))


class _Layer:
    """It ends with the next layer's first norm, which joins the residual's addition."""

    def __init__(self, stock: Any, next_norm: Any, precision: Precision, parts: _Elementwise) -> None:
        attention, mlp = stock.self_attn, stock.mlp
        self.name, self.parts = (attention, 1), parts  # the name in the pool of the stock layer's first call
        self.qkv = joined_kernel([attention.q_proj, attention.k_proj, attention.v_proj], precision)
        self.out = joined_kernel([attention.o_proj], precision)
        self.gate_up = joined_kernel([mlp.gate_proj, mlp.up_proj], precision)
        self.down = joined_kernel([mlp.down_proj], precision)
        self.norms = parts.add_norm(stock.post_attention_layernorm), parts.add_norm(next_norm)
        self.epsilon = stock.input_layernorm.variance_epsilon
        self.options, self.size = AttentionOptions(configured_window(attention)), attention.head_dim
        self.heads, self.kv_heads = (each.out_features // self.size for each in (attention.q_proj, attention.k_proj))
        self.head_gains = None  # [heads + kv heads, head size]
        if hasattr(attention, "q_norm"):
            gains = attention.q_norm.weight.expand(self.heads, -1), attention.k_norm.weight.expand(self.kv_heads, -1)
            self.head_gains = torch.cat(gains)

    def __call__(
        self, stream: Tensor, normed: Tensor, cos: Tensor, sin: Tensor, attention: Attention
    ) -> tuple[Tensor, Tensor]:
        tokens = stream.shape[0]
        projected = self.qkv.run(normed).view(tokens, -1, self.size)
        pairs, values = projected.split_with_sizes((self.heads + self.kv_heads, self.kv_heads), 1)
        pairs = self.parts.rotate(pairs, cos, sin, self.head_gains, self.epsilon)
        queries, keys = _heads_first(pairs).split_with_sizes((self.heads, self.kv_heads), 1)
        attended = attention(self.name, queries, keys, _heads_first(values), self.options).reshape(tokens, -1)
        stream, normed = self.norms[0](stream, self.out.run(attended))
        return self.norms[1](stream, self.down.run(self.parts.swiglu(self.gate_up.run(normed))))


def _heads_first(states: Tensor) -> Tensor:
    """[tokens, heads, head size] -> [1, heads, tokens, head size], in one operation."""
    (tokens, heads, size), (token_stride, head_stride, _) = states.shape, states.stride()
    return states.as_strided((1, heads, tokens, size), (tokens * token_stride, head_stride, token_stride, 1))


class FusedBackbone:
    def __init__(self, stock: Any, precision: Precision, triton: bool) -> None:
        self.stock, parts = stock, _Elementwise(triton)
        first, *norms = *(layer.input_layernorm for layer in stock.layers), stock.norm
        self.norm = norm_kernel(first.weight.detach(), first.variance_epsilon)
        self.layers = [_Layer(*pair, precision, parts) for pair in zip(stock.layers, norms, strict=True)]
        self.kinds = {each.kind for layer in self.layers for each in (layer.qkv, layer.out, layer.gate_up, layer.down)}

    def __call__(
        self, tokens: Tensor, positions: Tensor, attention: Attention, taps: Sequence[int]
    ) -> tuple[Tensor, list[Tensor]]:
        """The last hidden state and the tapped streams, each [tokens, width]."""
        stream = self.stock.embed_tokens(tokens)
        cos, sin = (each[0, :, None] for each in self.stock.rotary_emb(stream, positions[None]))
        sin[..., : sin.shape[-1] // 2].neg_()  # so that rotating by half a head needs no negation
        tapped, normed = {0: stream}, self.norm(stream)
        for index, layer in enumerate(self.layers, start=1):
            stream, normed = layer(stream, normed, cos, sin, attention)
            if index in taps:
                tapped[index] = stream
        return normed, [tapped[tap] for tap in taps]
