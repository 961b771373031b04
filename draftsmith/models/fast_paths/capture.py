"""Replaying a function of tensors without its Python code: as a CUDA graph, or on other devices as a recording.

A replay sees only what is written into the tensors that were captured. A length held in Python therefore goes stale,
and code that waits for the device cannot be captured at all. The recording has the same rules, so that tests on a
CPU catch both mistakes.
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

T = TypeVar("T")

_HOST_COPIES = {"tolist", "numpy", "cpu", "tensor", "as_tensor", "new_tensor", "from_numpy"}
_DATA_DEPENDENT = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class Capturer:
    """Captures functions on one device. Their graphs share memory, so a result must be used before the next replay."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        if device.type == "cuda":  # the allocator reuses a pool's blocks only on the stream that first had them
            self._memory, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream(device)
        self._graphs: list[torch.cuda.CUDAGraph] = []  # kept, because a pool is unusable once its last graph is freed

    def __call__(self, work: Callable[[], T]) -> Callable[[], T]:
        """Capturing runs `work` up to twice, with its side effects. A replay refills and returns the same tensors."""
        if self.device.type != "cuda":
            return _Recording(work).replay
        graph, side = torch.cuda.CUDAGraph(), self._stream
        with torch.cuda.device(self.device):
            side.wait_stream(current := torch.cuda.current_stream())
            with torch.cuda.stream(side):
                work()  # compiles kernels
                with _waits_raise():  # A wait that failed inside the capture could leave the stream unusable.
                    work()
            current.wait_stream(side)
            with _own_workspaces(), torch.cuda.graph(graph, self._memory, side, capture_error_mode="thread_local"):
                result = work()
        self._graphs.append(graph)

        def replay(_held: object = work) -> T:  # `_held` keeps alive the tensors whose addresses the graph uses
            graph.replay()
            return result

        return replay


@contextmanager
def _own_workspaces() -> Iterator[None]:
    """Makes cuBLAS allocate from the graph's pool, as torch.compile does.

    The workspace of a stream is freed with any graph that was captured on it (pytorch/pytorch#193402).
    """
    torch._C._cuda_clearCublasWorkspaces()
    try:
        yield
    finally:
        torch._C._cuda_clearCublasWorkspaces()


@contextmanager
def _waits_raise() -> Iterator[None]:
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # torch warns that this mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)


class _NoHostCopies(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "")
        indices = args[1] if name in ("__getitem__", "__setitem__") else ()
        listed = any(isinstance(index, list) for index in (indices if isinstance(indices, tuple) else [indices]))
        if name in _HOST_COPIES or listed:
            raise RuntimeError(f"{name} copies between the host and the device")
        return function(*args, **(kwargs or {}))


def waits_for_the_device(operator: Any, args: Any) -> bool:
    if operator is torch.ops.aten.index.Tensor:
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    return operator is torch.ops.aten.is_nonzero.default or bool(_DATA_DEPENDENT.intersection(operator.tags))


class _Recording(TorchDispatchMode):
    def __init__(self, work: Callable[[], Any]) -> None:
        super().__init__()
        self.calls: list[tuple[Any, Any, Any, list[tuple[int, Tensor]]]] = []
        with _NoHostCopies(), self:
            self.result = work()

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if waits_for_the_device(operator, args):
            raise RuntimeError(f"{operator} waits for the device")
        result = operator(*args, **(kwargs or {}))
        # A view follows its base without being replayed. `reshape` and `to` are views only sometimes.
        given = {_storage(leaf) for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)}
        outputs = enumerate(tree_leaves(result))
        fresh = [(at, leaf) for at, leaf in outputs if isinstance(leaf, Tensor) and _storage(leaf) not in given]
        if fresh or (operator._schema.is_mutable and torch.Tag.inplace_view not in operator.tags):
            self.calls.append((operator, args, kwargs or {}, fresh))
        return result

    def replay(self) -> Any:
        for operator, args, kwargs, fresh in self.calls:
            result = operator(*args, **kwargs)
            for at, recorded in fresh:
                recorded.copy_(result if isinstance(result, Tensor) else result[at])
        return self.result


def _storage(tensor: Tensor) -> int:
    return 0 if tensor.is_mkldnn else tensor.untyped_storage().data_ptr()
