"""A shorter way through the commonest kind of layer, for frozen models.

On a small model most of a step is the overhead of each operation. Here q, k and v are one product, gate and up
another, and queries and keys rotate together. Any other kind of model runs its own forward pass.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import rms_norm, silu

from draftsmith.models.attention import attend_through, configured_window
from draftsmith.models.layout import Layout
from draftsmith.models.linears import Kernel, Precision, joined_kernel

# The backbones whose layers are exactly the ones below.
_FITTING = {
    f"transformers.models.{family.lower()}.modeling_{family.lower()}.{family}Model"
    for family in ("Llama", "Mistral", "Qwen2", "Qwen3")
}


def fits_fused(backbone: Any) -> bool:
    """Quantized and adapted layers, which are no longer plain linear ones, do not fit."""
    if f"{type(backbone).__module__}.{type(backbone).__name__}" not in _FITTING:
        return False
    projections = [part for name, part in backbone.named_modules() if name.endswith("_proj")]
    return backbone.config.hidden_act == "silu" and all(type(part) is nn.Linear for part in projections)


def _norm(stock: Any) -> Kernel:
    gain, epsilon, width = stock.weight.detach(), stock.variance_epsilon, len(stock.weight)
    if gain.device.type != "cpu" or gain.dtype != torch.float32:
        return lambda stream: rms_norm(stream, (width,), gain, epsilon)
    # On a CPU torch's own is eight operations. x / √(mean x² + ε) = √n·x / hypot(‖x‖, √(nε)) is four.
    scaled, floor = gain * width**0.5, gain.new_tensor((width * epsilon) ** 0.5)
    return lambda stream: stream * scaled / torch.linalg.vector_norm(stream, dim=1, keepdim=True).hypot(floor)


class _Layer:
    def __init__(self, stock: Any, precision: Precision) -> None:
        attention, mlp = stock.self_attn, stock.mlp
        self.qkv = joined_kernel([attention.q_proj, attention.k_proj, attention.v_proj], precision)
        self.out = joined_kernel([attention.o_proj], precision)
        self.gate_up = joined_kernel([mlp.gate_proj, mlp.up_proj], precision)
        self.down = joined_kernel([mlp.down_proj], precision)
        self.norms = _norm(stock.input_layernorm), _norm(stock.post_attention_layernorm)
        self.epsilon = stock.input_layernorm.variance_epsilon
        self.window, self.size = configured_window(attention), attention.head_dim
        self.heads, self.kv_heads = (each.out_features // self.size for each in (attention.q_proj, attention.k_proj))
        self.head_gains = None  # [heads + kv heads, head size]
        if hasattr(attention, "q_norm"):
            gains = attention.q_norm.weight.expand(self.heads, -1), attention.k_norm.weight.expand(self.kv_heads, -1)
            self.head_gains = torch.cat(gains)

    def before_attention(self, stream: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        """Rotated queries and keys side by side, and values: each [1, their heads, tokens, head size]."""
        projected = self.qkv.run(self.norms[0](stream))
        rotating = self.heads + self.kv_heads
        pairs, values = projected.view(1, len(stream), -1, self.size).split_with_sizes((rotating, self.kv_heads), 2)
        if self.head_gains is not None:
            pairs = rms_norm(pairs, (self.size,), None, self.epsilon) * self.head_gains
        pairs = torch.addcmul(pairs * cos, pairs.roll(self.size // 2, -1), sin)
        return pairs.transpose(1, 2), values.transpose(1, 2)

    def after_attention(self, stream: Tensor, attended: Tensor) -> Tensor:
        stream = self.out.run(attended.view(len(stream), -1)).add_(stream)
        gate, up = self.gate_up.run(self.norms[1](stream)).chunk(2, 1)
        return self.down.run(silu(gate).mul_(up)).add_(stream)

    def __call__(self, stream: Tensor, cos: Tensor, sin: Tensor, layout: Layout) -> Tensor:
        pairs, values = self.before_attention(stream, cos, sin)
        queries, keys = pairs.split_with_sizes((self.heads, self.kv_heads), 1)
        return self.after_attention(stream, attend_through(layout, queries, keys, values, self.window).contiguous())


class FusedBackbone:
    def __init__(self, stock: Any, precision: Precision) -> None:
        self.stock = stock
        self.layers = [_Layer(layer, precision) for layer in stock.layers]
        self.kinds = {each.kind for layer in self.layers for each in (layer.qkv, layer.out, layer.gate_up, layer.down)}

    def __call__(self, layout: Layout, taps: Sequence[int]) -> tuple[Tensor, list[Tensor]]:
        """The last hidden state and the tapped streams, each [tokens, width]."""
        stream = self.stock.embed_tokens(layout.tokens)
        cos, sin = (each[:, :, None] for each in self.stock.rotary_emb(stream, layout.positions[None]))
        sin[..., : sin.shape[-1] // 2] *= -1  # so that rotating by half a head needs no negation
        tapped = {0: stream}
        for index, layer in enumerate(self.layers, start=1):
            stream = layer(stream, cos, sin, layout)
            if index in taps:
                tapped[index] = stream
        return self.stock.norm(stream), [tapped[tap] for tap in taps]
