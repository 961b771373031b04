"""Counting what a piece of code asks of the device."""

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from draftsmith.models.fast_paths.capture import waits_for_the_device


class Operators(TorchDispatchMode):
    """The operators called, those of them that wait for a value, and the most elements of any result."""

    supports_higher_order_operators = True  # FlexAttention is one, and counts as one call

    def __init__(self):
        super().__init__()
        self.calls = self.waits = self.largest = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        self.calls += 1
        self.waits += isinstance(operator, torch._ops.OpOverload) and waits_for_the_device(operator, args)
        self.largest = max([self.largest, *(each.numel() for each in tree_leaves(result) if torch.is_tensor(each))])
        return result


class Copies(TorchFunctionMode):
    """Copies to the host, which on a CPU reach no operator."""

    def __init__(self):
        super().__init__()
        self.count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.count += getattr(function, "__name__", "") in ("cpu", "tolist")
        return function(*args, **(kwargs or {}))
