"""Prepacked linear layers for CPUs.

The stock kernel repacks its weight on every call with more than one row, which makes verifying a draft cost several
plain steps. The kernels used here are private to torch, so each is probed first, with the stock one as the fallback.
"""

import copy
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from draftsmith.models.fast_paths.arithmetic import cpu_has_bfloat16

Kernel = Callable[[Tensor], Tensor]
Packer = Callable[[Tensor, Tensor | None], Kernel]

# A target's weights are kept exact. A drafter's may be rounded, since they never decide the output.
Precision = Literal["exact", "fp16", "int8"]


@dataclass(frozen=True, slots=True)
class Product:
    run: Kernel
    kind: str


def _direct(operator: Any) -> Any:
    """Skip torch's Python wrapper, which searches the arguments of every call for tracing objects."""
    return getattr(operator, "_op", operator)


def _fbgemm_fp16(weight: Tensor, bias: Tensor | None) -> Kernel:
    """fp16 weights with fp32 arithmetic: half the memory traffic."""
    packed = torch.ops.quantized.linear_prepack_fp16(weight, bias)
    multiply = _direct(torch.ops.quantized.linear_dynamic_fp16.default)
    return lambda inputs: multiply(inputs, packed)


def _onednn(weight: Tensor, bias: Tensor | None) -> Kernel:
    """Computes in the weight's own dtype."""
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, None)
    multiply = torch.ops.mkldnn._linear_pointwise.default
    return lambda inputs: multiply(inputs, packed, bias, "none", [], "")


def _int8(weight: Tensor, bias: Tensor | None) -> Kernel:
    scales = weight.abs().amax(dim=1).clamp_min(1e-8).double() / 127
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # torch deprecates quantized tensors
        quantized = torch.quantize_per_channel(weight, scales, torch.zeros_like(scales).long(), 0, torch.qint8)
    packed = torch.ops.quantized.linear_prepack(quantized, bias)
    multiply = _direct(torch.ops.quantized.linear_dynamic.default)
    return lambda inputs: multiply(inputs, packed, True)


@cache
def _works(packer: Packer, dtype: torch.dtype = torch.float32) -> bool:
    weight, inputs = torch.eye(32, dtype=dtype), torch.linspace(0, 1, 64, dtype=dtype).view(2, 32)
    try:
        return torch.allclose(packer(weight, None)(inputs), inputs, atol=0.02)
    except (AttributeError, RuntimeError):
        return False


def fits_fp16(weight: Tensor) -> bool:
    """True for 16-bit checkpoints: only values below fp16's normal range move, by less than fp32's own rounding."""
    return bool((weight.half().float() - weight).abs().max() <= 2**-21 * weight.abs().max())


class PackedLinear(nn.Module):
    """A frozen linear layer that runs a prepacked kernel, or the stock one when a gradient must pass through."""

    def __init__(self, stock: Any, kernel: Kernel, kind: str) -> None:
        super().__init__()
        self.stock, self.kernel, self.kind = stock, kernel, kind

    @property
    def weight(self) -> Tensor:
        return self.stock.weight

    @property
    def bias(self) -> Tensor | None:
        return self.stock.bias

    def forward(self, inputs: Tensor) -> Tensor:
        if inputs.requires_grad or inputs.dtype != self.stock.weight.dtype:
            return self.stock(inputs)
        return self.kernel(inputs)

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Module:
        """A copy may be trained, which would leave a packed weight stale, so it is the stock layer again."""
        return copy.deepcopy(self.stock, memo)


def pack_linears(model: nn.Module, precision: Precision = "exact", skipped: nn.Module | None = None) -> None:
    """Replace the linear layers of `model` that are on the CPU by the fastest kernel that `precision` allows."""
    for name, layer in model.named_children():
        if type(layer) in (nn.Linear, Conv1D):
            weight = layer.weight.T if isinstance(layer, Conv1D) else layer.weight
            if packed := _pack(weight, layer.bias, precision):
                setattr(model, name, PackedLinear(layer, packed.run, packed.kind))
        elif layer is not skipped and not isinstance(layer, PackedLinear):
            pack_linears(layer, precision, skipped)


def mark_shared(weight: nn.Parameter) -> nn.Parameter:
    """Mark a weight whose memory the caller's model also uses, so that `joined_kernel` makes no second copy."""
    vars(weight)["is_borrowed"] = True
    return weight


def joined_kernel(layers: Sequence[nn.Linear], precision: Precision) -> Product:
    """Frozen layers that read the same input, as one product whose outputs lie side by side."""
    if hasattr(layers[0].weight, "is_borrowed") and not _is_packable(layers[0].weight):
        apart = layers[0] if len(layers) == 1 else lambda inputs: torch.cat([layer(inputs) for layer in layers], dim=-1)
        return Product(apart, "stock")
    weight = torch.cat([layer.weight.detach() for layer in layers])
    bias = None if layers[0].bias is None else torch.cat([layer.bias.detach() for layer in layers])
    if packed := _pack(weight, bias, precision):
        return packed
    for layer, rows in zip(layers, weight.split([layer.out_features for layer in layers]), strict=True):
        layer.weight.data = rows  # so that the weights are held once
    return Product(lambda inputs: nn.functional.linear(inputs, weight, bias), "stock")


def _is_packable(weight: Tensor) -> bool:
    return weight.is_cpu and (weight.dtype == torch.float32 or (weight.dtype == torch.bfloat16 and cpu_has_bfloat16()))


def _pack(weight: Any, bias: Any, precision: Precision) -> Product | None:
    if not _is_packable(weight):
        return None
    weight, bias = weight.detach().contiguous(), None if bias is None else bias.detach()
    if weight.dtype == torch.bfloat16:
        return Product(_onednn(weight, bias), "onednn-bf16") if _works(_onednn, weight.dtype) else None
    choices: list[tuple[str, Packer, bool]] = [
        ("int8", _int8, precision == "int8"),
        ("fbgemm-fp16", _fbgemm_fp16, precision != "exact" or fits_fp16(weight)),
        ("onednn-fp32", _onednn, True),
    ]
    for kind, packer, allowed in choices:
        if allowed and _works(packer):
            return Product(packer(weight, bias), kind)
    return None


def kernels_in_use(model: nn.Module) -> list[str]:
    return sorted({layer.kind for layer in model.modules() if isinstance(layer, PackedLinear)}) or ["stock"]
