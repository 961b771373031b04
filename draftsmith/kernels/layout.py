"""How tensors are laid out for a kernel, and cut into blocks."""

import triton
from torch import Tensor


def dense_rows(tensor: Tensor) -> Tensor:
    """Gives the last dimension a stride of 1, which vector loads need. Kernels take the other strides as arguments."""
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


def heads_per_program(heads: int, size: int) -> int:
    """A power of two of whole heads, about 1,024 numbers: one 16-byte load of halves for each thread of four warps."""
    return min(triton.next_power_of_2(heads), max(1, 1024 // triton.next_power_of_2(size)))
