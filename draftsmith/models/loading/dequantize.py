"""Turning one quantized matrix of a checkpoint back into numbers. The names of its tensors tell the format."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

_FP4 = 0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0  # These are the magnitudes of E2M1. The fourth bit is the sign.
_AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]  # AWQ stores column i of each eight in this place of the word.
_USUAL_BLOCK = 128, 128


class UnknownFormat(ValueError):
    """The tensors are in none of the formats that this module reads."""


def dequantized(tensors: Mapping[str, Tensor], width: int, settings: Mapping[str, Any]) -> Tensor:
    """Return the matrix [rows, width]. `settings` is the checkpoint's quantization config."""
    if "qweight" in tensors:
        return _gptq_or_awq(tensors, width, settings)
    stored = tensors.get("weight_packed", tensors.get("weight"))
    scale = tensors.get("weight_scale", tensors.get("weight_scale_inv"))
    if stored is None or (scale is None and not (stored.is_floating_point() and stored.itemsize > 1)):
        raise UnknownFormat
    if scale is None:
        return stored

    zero = tensors.get("weight_zero_point")
    if stored.dtype == torch.int32:  # compressed-tensors adds half the range, and packs zero points along the rows.
        bits = 32 // -(-width // stored.shape[1])
        values = _unpacked(stored, bits)[:, :width].float() - 2 ** (bits - 1)
        if zero is not None and zero.dtype == torch.int32:
            zero = _unpacked(zero.T, bits).T[: len(values)].float() - 2 ** (bits - 1)
    elif stored.dtype == torch.uint8:
        values = torch.tensor([*_FP4, *(-magnitude for magnitude in _FP4)])[_unpacked(stored, 4).int()]
    else:
        values = stored.float()
    # MXFP4 stores a scale as its biased exponent. NVFP4 has a second scale, which its two writers store inversely.
    scale = torch.exp2(scale.float() - 127) if scale.dtype == torch.uint8 else scale.float()
    scale = scale * tensors.get("weight_scale_2", 1.0) / tensors.get("weight_global_scale", 1.0)
    groups, block = tensors.get("weight_g_idx"), _block(settings)
    if zero is not None:
        values -= _spread(zero.float(), values.shape, block, groups)
    return values.mul_(_spread(scale, values.shape, block, groups))


def _gptq_or_awq(tensors: Mapping[str, Tensor], width: int, settings: Mapping[str, Any]) -> Tensor:
    """Both store the matrix transposed. GPTQ packs along the inputs, and AWQ along the outputs."""
    if not {"scales", "qzeros"} <= tensors.keys():
        raise UnknownFormat
    packed, scales = tensors["qweight"], tensors["scales"].float()
    rows = scales.shape[1]
    if len(packed) == width:
        values, zeros = (
            _unpacked(words, 4).unflatten(1, (-1, 8))[:, :, _AWQ_ORDER].flatten(1)
            for words in (packed, tensors["qzeros"])
        )
    elif (bits := 32 * len(packed) // width) in (2, 4, 8):
        values, zeros = _unpacked(packed.T, bits).T, _unpacked(tensors["qzeros"], bits)
        if settings.get("checkpoint_format") != "gptq_v2":  # The first version stores each zero point less one.
            zeros = (zeros + 1) % 2**bits
    else:
        raise UnknownFormat
    groups = tensors.get("g_idx", torch.arange(width) // (width // len(scales))).long()
    return ((values[:, :rows] - zeros[groups, :rows]) * scales[groups]).T


def _unpacked(words: Tensor, bits: int) -> Tensor:
    """Split each word of [rows, words] into unsigned fields, the lowest bits first."""
    shifts = torch.arange(0, 8 * words.itemsize, bits, dtype=words.dtype)
    return ((words[:, :, None] >> shifts) & (2**bits - 1)).flatten(1).short()


def _block(settings: Mapping[str, Any]) -> tuple[int, ...]:
    groups = (settings.get("config_groups") or {}).values()
    stated = [
        settings.get("weight_block_size"),
        *((group.get("weights") or {}).get("block_structure") for group in groups),
    ]
    return tuple(next(filter(None, stated), _USUAL_BLOCK))


def _spread(scale: Tensor, shape: torch.Size, block: tuple[int, ...], groups: Tensor | None) -> Tensor:
    """Give each weight the scale of its tensor, row, group or block. Only a last block can be smaller than the rest."""
    scale = scale if scale.ndim == 2 else scale.reshape(-1, 1)
    if groups is not None:
        return scale[:, groups.long()]
    in_blocks = len(scale) not in (1, shape[0])
    for axis, (size, count) in enumerate(zip(shape, scale.shape, strict=True)):
        if count not in (1, size):
            scale = scale.repeat_interleave(block[axis] if in_blocks else size // count, axis).narrow(axis, 0, size)
    return scale
