"""Which arithmetic is fast on a device, for work that need not be exact: writing data, priming and training."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

# A narrower model spends its time between the matrix products, so no kernel makes it faster.
_NARROWEST = 256
_SMALLEST_PRODUCT = 2**22  # multiplications, below which oneDNN's set-up costs more than it saves
_CLEARLY_FASTER = 1.3


def cpu_has_bfloat16() -> bool:
    """Without these instructions, which CPUs with AMX have too, bfloat16 is emulated and slower than float32."""
    return torch.backends.mkldnn.is_available() and torch.cpu._is_avx512_bf16_supported()


def prefers_bfloat16(device: torch.device, width: int) -> bool:
    """Whether a model of this width runs faster in bfloat16 than in float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and width >= _NARROWEST and cpu_has_bfloat16()


def fast_float32(device: torch.device, width: int) -> AbstractContextManager[Any]:
    """A context in which large float32 products go to oneDNN, if that is the faster library on this CPU.

    By default torch gives them to MKL, which on AMD's CPUs leaves the widest instructions unused.
    """
    return _OneDnnProducts() if device.type == "cpu" and width >= _NARROWEST and _onednn_is_faster() else nullcontext()


def onednn_product(left: Tensor, right: Tensor) -> Tensor:
    if not right.T.is_contiguous():  # on a matrix with gaps, oneDNN takes a reference kernel that is far slower
        right = right.contiguous()
    return torch.ops.mkldnn._linear_pointwise(left.contiguous(), right.T, None, "none", [], "")


@cache
def _onednn_is_faster() -> bool:
    matrix = torch.ones(512, 512, device="cpu")

    def seconds(multiply: Callable[[Tensor, Tensor], Tensor]) -> float:
        started = time.process_time()
        multiply(matrix, matrix)
        return time.process_time() - started

    if not torch.backends.mkldnn.is_available():
        return False
    with torch.autocast("cpu", enabled=False):
        stock, onednn = (min(seconds(multiply) for _ in range(4)) for multiply in (torch.mm, onednn_product))
    return _CLEARLY_FASTER * onednn < stock


class _OneDnnProducts(TorchDispatchMode):
    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        aten, kwargs = torch.ops.aten, kwargs or {}
        if operator not in (aten.mm.default, aten.addmm.default, aten.addmm_.default) or not _is_large(*args[-2:]):
            return operator(*args, **kwargs)
        product = onednn_product(*args[-2:])
        if operator is aten.mm.default:
            return product
        beta, alpha = kwargs.get("beta", 1), kwargs.get("alpha", 1)
        if operator is aten.addmm.default:
            return product.mul_(alpha).add_(args[0], alpha=beta)
        return (args[0] if beta == 1 else args[0].mul_(beta)).add_(product, alpha=alpha)


def _is_large(left: Tensor, right: Tensor) -> bool:
    is_plain = all(type(matrix) in (Tensor, torch.nn.Parameter) and matrix.is_cpu for matrix in (left, right))
    return is_plain and left.dtype == torch.float32 and left.numel() * right.shape[1] >= _SMALLEST_PRODUCT
