"""The parts of a Llama or Qwen3 layer between its matrix products, each fused into one launch.

They compute in float32, and return contiguous tensors of their first argument's dtype.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from draftsmith.kernels.layout import dense_rows, heads_per_program

SWIGLU_BLOCK = 1024


@triton.jit
def _add_rms_norm(
    stream: tl.tensor,  # [tokens, width]
    update: tl.tensor,  # [tokens, width]
    gain: tl.tensor,  # [width]
    summed: tl.tensor,  # [tokens, width]
    normed: tl.tensor,  # [tokens, width]
    epsilon: tl.tensor,
    stream_stride: tl.tensor,
    update_stride: tl.tensor,
    WIDTH: tl.constexpr,
    PADDED_WIDTH: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    dims = tl.arange(0, PADDED_WIDTH)
    inside = dims < WIDTH
    row = tl.load(stream + token * stream_stride + dims, inside, 0.0).to(tl.float32)
    row += tl.load(update + token * update_stride + dims, inside, 0.0).to(tl.float32)
    gains = tl.load(gain + dims, inside, 0.0).to(tl.float32)
    # The stock layer normalises the sum as it was stored, after rounding.
    rounded = row.to(summed.dtype.element_ty)
    tl.store(summed + token * WIDTH + dims, rounded, inside)
    row = rounded.to(tl.float32)
    tl.store(normed + token * WIDTH + dims, row * tl.rsqrt(tl.sum(row * row, 0) / WIDTH + epsilon) * gains, inside)


@torch.library.custom_op("draftsmith::add_rms_norm", mutates_args=())
def add_rms_norm(
    stream: Tensor,  # [tokens, width]
    update: Tensor,  # [tokens, width]
    gain: Tensor,  # [width]
    epsilon: float,
) -> tuple[Tensor, Tensor]:  # [tokens, width] each
    """Returns the new residual stream `stream + update`, and its RMS norm times `gain`."""
    stream, update = dense_rows(stream), dense_rows(update)
    tokens, width = stream.shape
    summed, normed = stream.new_empty(tokens, width), stream.new_empty(tokens, width)
    padded_width = triton.next_power_of_2(width)
    with torch.cuda.device_of(stream):
        _add_rms_norm[(tokens,)](
            stream,
            update,
            dense_rows(gain),
            summed,
            normed,
            epsilon,
            stream.stride(0),
            update.stride(0),
            WIDTH=width,
            PADDED_WIDTH=padded_width,
            num_warps=max(1, min(16, padded_width // 512)),
        )
    return summed, normed


@add_rms_norm.register_fake
def _add_rms_norm_shape(stream: Tensor, update: Tensor, gain: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    return stream.new_empty(stream.shape), stream.new_empty(stream.shape)


@triton.jit
def _rotate(
    heads: tl.tensor,  # [tokens, n, size]
    cos: tl.tensor,  # [tokens, 1, size]
    sin: tl.tensor,  # [tokens, 1, size]
    gains: tl.tensor,  # [n, size] or None
    output: tl.tensor,  # [tokens, n, size]
    epsilon: tl.tensor,
    token_stride: tl.tensor,
    head_stride: tl.tensor,
    cos_stride: tl.tensor,
    sin_stride: tl.tensor,
    gains_stride: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    PADDED_SIZE: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1).to(tl.int64) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    dims = tl.arange(0, PADDED_SIZE)[None, :]
    inside = (head < HEADS) & (dims < SIZE)
    # A block cannot be indexed, so the rolled head is loaded a second time, from the cache line of the first.
    rolled_dims = (dims + (SIZE - SIZE // 2)) % SIZE
    source = heads + token * token_stride + head * head_stride
    straight = tl.load(source + dims, inside, 0.0).to(tl.float32)
    rolled = tl.load(source + rolled_dims, inside, 0.0).to(tl.float32)
    if gains is not None:
        inverse_rms = tl.rsqrt(tl.sum(straight * straight, 1) / SIZE + epsilon)[:, None]
        straight *= inverse_rms * tl.load(gains + head * gains_stride + dims, inside, 0.0).to(tl.float32)
        rolled *= inverse_rms * tl.load(gains + head * gains_stride + rolled_dims, inside, 0.0).to(tl.float32)
    cosines = tl.load(cos + token * cos_stride + dims, dims < SIZE, 0.0).to(tl.float32)
    sines = tl.load(sin + token * sin_stride + dims, dims < SIZE, 0.0).to(tl.float32)
    tl.store(output + (token * HEADS + head) * SIZE + dims, straight * cosines + rolled * sines, inside)


@torch.library.custom_op("draftsmith::rotate", mutates_args=())
def rotate(
    heads: Tensor,  # [tokens, n, size]
    cos: Tensor,  # [tokens, 1, size]
    sin: Tensor,  # [tokens, 1, size], with its first half negated
    gains: Tensor | None,  # [n, size]
    epsilon: float,
) -> Tensor:  # [tokens, n, size]
    """Rotary embedding, `x * cos + roll(x, size // 2) * sin`. With gains, x is each head's RMS norm times its gain."""
    heads, cos, sin = dense_rows(heads), dense_rows(cos), dense_rows(sin)
    if gains is not None:
        gains = dense_rows(gains)
    tokens, count, size = heads.shape
    output = heads.new_empty(tokens, count, size)
    block_heads = heads_per_program(count, size)
    with torch.cuda.device_of(heads):
        _rotate[tokens, triton.cdiv(count, block_heads)](
            heads,
            cos,
            sin,
            gains,
            output,
            epsilon,
            *heads.stride()[:2],
            cos.stride(0),
            sin.stride(0),
            0 if gains is None else gains.stride(0),
            HEADS=count,
            SIZE=size,
            BLOCK_HEADS=block_heads,
            PADDED_SIZE=triton.next_power_of_2(size),
        )
    return output


@rotate.register_fake
def _rotate_shape(heads: Tensor, cos: Tensor, sin: Tensor, gains: Tensor | None, epsilon: float) -> Tensor:
    return heads.new_empty(heads.shape)


@triton.jit
def _swiglu(
    gate_up: tl.tensor,  # [tokens, 2 * inner]
    output: tl.tensor,  # [tokens, inner]
    token_stride: tl.tensor,
    INNER: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    dims = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = dims < INNER
    gate = tl.load(gate_up + token * token_stride + dims, inside, 0.0).to(tl.float32)
    up = tl.load(gate_up + token * token_stride + INNER + dims, inside, 0.0).to(tl.float32)
    tl.store(output + token * INNER + dims, gate / (1 + tl.exp(-gate)) * up, inside)


@torch.library.custom_op("draftsmith::swiglu", mutates_args=())
def swiglu(
    gate_up: Tensor,  # [tokens, 2 * inner], gate first
) -> Tensor:  # [tokens, inner]
    """Returns `silu(gate) * up`."""
    gate_up = dense_rows(gate_up)
    tokens, inner = gate_up.shape[0], gate_up.shape[1] // 2
    output = gate_up.new_empty(tokens, inner)
    with torch.cuda.device_of(gate_up):
        _swiglu[tokens, triton.cdiv(inner, SWIGLU_BLOCK)](
            gate_up, output, gate_up.stride(0), INNER=inner, BLOCK=SWIGLU_BLOCK
        )
    return output


@swiglu.register_fake
def _swiglu_shape(gate_up: Tensor) -> Tensor:
    return gate_up.new_empty(gate_up.shape[0], gate_up.shape[1] // 2)
