"""The processes of a run, as `accelerate launch` or `torchrun` started them.

Every rank trains the drafter on its own rows. Each group of `tensor_parallel_size` neighbouring ranks also forms a
replica, which holds one copy of the target.
"""

import copy
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import timedelta
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from accelerate import PartialState
from accelerate.utils import parse_flag_from_env
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

from draftsmith.errors import DraftsmithError
from draftsmith.models.parallel import UNLIMITED, connecting_hosts
from draftsmith.train.distributed.watchdog import Watchdog
from draftsmith.train.trainee import Trainee

T = TypeVar("T")

# This timeout for collectives on the devices is a last resort. The watchdog acts sooner, and ranks wait for slow work
# in collectives between the hosts.
_COLLECTIVE_TIMEOUT = timedelta(hours=1)
_COMPILING_STEPS = 3


_FSDP_VARIABLES = "ACCELERATE_USE_FSDP", "FSDP_CPU_RAM_EFFICIENT_LOADING"


@contextmanager
def own_sharding(sharding: str) -> Iterator[str]:
    """Yield `train.sharding`, with `auto` resolved from the launcher's settings.

    Inside the block, the FSDP variables are hidden from accelerate and transformers. Otherwise they would silently run
    DDP on a CPU, and would load the target only on rank 0.
    """
    hidden = {name: os.environ.pop(name) for name in _FSDP_VARIABLES if name in os.environ}
    try:
        yield "fsdp2" if sharding == "auto" and hidden.get(_FSDP_VARIABLES[0], "").lower() == "true" else sharding
    finally:
        os.environ.update(hidden)


class Ranks:
    def __init__(self, sharding: str = "ddp", tensor_parallel_size: int = 1, alone: bool = False) -> None:
        """With `alone`, this process works by itself even if a launcher started it."""
        self.rank, self.size, self.device = 0, 1, "auto"
        # A single process does not touch accelerate's global state, which belongs to the caller.
        if int(os.environ.get("WORLD_SIZE", "1")) > 1 and not alone:
            # accelerate sets up a CPU group only when told to, and would otherwise leave every process as rank 0.
            on_cpus = parse_flag_from_env("ACCELERATE_USE_CPU") or not torch.accelerator.is_available()
            with connecting_hosts():
                state = PartialState(cpu=on_cpus, backend="gloo" if on_cpus else None, timeout=_COLLECTIVE_TIMEOUT)
            self.rank, self.size = state.process_index, state.num_processes
            # safetensors rejects the device name "cpu:0".
            self.device = "cpu" if state.device.type == "cpu" else str(state.device)
        if self.size % tensor_parallel_size:
            raise DraftsmithError(
                f"loading.tensor_parallel_size is {tensor_parallel_size}, which does not divide the number of "
                f"processes, {self.size}. Start a multiple of it with `accelerate launch --num_processes`."
            )
        self.replica, self.replicas = self.rank // tensor_parallel_size, self.size // tensor_parallel_size
        self.is_main = self.rank == 0
        self.sharded = self.size > 1 and sharding == "fsdp2"
        self.watchdog = Watchdog(self.rank, self.size)
        with connecting_hosts():
            self._hosts, self._writers = (
                dist.new_group(backend="gloo", timeout=UNLIMITED) if self.size > 1 else None for _ in range(2)
            )
        self._steps = 0

    def for_a_thread(self) -> "Ranks":
        """Return the same ranks with another host group, so a thread's messages cannot mix with the main thread's."""
        other = copy.copy(self)
        other._hosts = self._writers
        return other

    def highest(self, numbers: Sequence[int]) -> list[int]:
        """Return the maximum of each number over all ranks.

        This takes one small exchange between the hosts, whereas `gather` pickles its values and takes two.
        """
        if self.size == 1:
            return list(numbers)
        dist.all_reduce(found := torch.tensor(numbers, device="cpu"), dist.ReduceOp.MAX, self._hosts)
        return found.tolist()

    def gather(self, value: T) -> list[T]:
        """Return every rank's value, exchanged between the hosts. This waits for as long as any rank is busy."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, group=self._hosts)
        return values

    def from_main(self, value: T) -> T:
        return self.gather(value)[0]

    def on_each(self, work: Callable[[], T]) -> list[T]:
        """Run `work` on every rank and return all results. A `DraftsmithError` on any rank is raised on all."""
        outcome: T | DraftsmithError
        try:
            outcome = work()
        except DraftsmithError as mistake:
            outcome = mistake
        outcomes = self.gather(outcome)
        for result in outcome, *outcomes:
            if isinstance(result, DraftsmithError):
                raise result
        return cast(list[T], outcomes)

    def together(self, work: Callable[[], T]) -> T:
        """Run `work` on every rank, and return this rank's result. A `DraftsmithError` on any is raised on all."""
        own: list[T] = []
        self.on_each(lambda: own.append(work()))
        return own[0]

    def on_main(self, work: Callable[[], T]) -> T:
        """Run `work` only on rank 0. All ranks get its result or its `DraftsmithError`."""
        return cast(T, self.on_each(lambda: work() if self.is_main else None)[0])

    def sum(self, tensor: Tensor) -> Tensor:
        """Sum the tensor over all ranks, in place and on the device. The host does not wait for the result."""
        if self.size > 1:
            dist.all_reduce(tensor)
        return tensor

    def owners(self, costs: Sequence[int]) -> list[int]:
        """Assign each piece of work to a rank, costliest first, choosing the rank with the least work so far.

        Every rank computes the same assignment.
        """
        loads, owners = [0] * self.size, [0] * len(costs)
        for piece in sorted(range(len(costs)), key=lambda piece: -costs[piece]):
            owners[piece] = loads.index(min(loads))
            loads[owners[piece]] += costs[piece]
        return owners

    def spread(self, tensor: Tensor | None, owner: int, into: Tensor) -> None:
        """Copy a whole tensor, which only `owner` has, into every rank's copy or shard."""
        if isinstance(into, DTensor):
            source = torch.empty(into.shape, dtype=into.dtype, device=into.device) if tensor is None else tensor
            into.copy_(distribute_tensor(source, into.device_mesh, into.placements, src_data_rank=owner))
            return
        if tensor is not None:
            into.copy_(tensor)
        if self.size > 1:
            dist.broadcast(into, owner)

    def prepare(self, trainee: Trainee) -> nn.Module:
        if self.size == 1:
            return trainee
        if not self.sharded:
            # An adapter on the target gets no gradient while the heads warm up.
            return DistributedDataParallel(
                trainee, find_unused_parameters=trainee.adapted is not None, gradient_as_bucket_view=True
            )
        mesh = init_device_mesh(torch.device(self.device).type, (self.size,))
        for model in trainee.language_models():
            for layer in model.layers:
                fully_shard(layer, mesh=mesh)
        # The chunked loss reads the output layer directly, so the outermost weights stay whole until backward.
        fully_shard(trainee, mesh=mesh, reshard_after_forward=False)
        return trainee

    def reshard(self, model: nn.Module) -> None:
        """Shard the weights again, which FSDP needs after a forward pass that has no backward pass."""
        if isinstance(model, FSDPModule):
            model.reshard()

    def accumulating(self, model: nn.Module, more_to_come: bool) -> AbstractContextManager[None]:
        """Return the context for one pass of a step. Under DDP, gradients are exchanged only after the last pass."""
        self.watchdog.progress(slow=self._steps < _COMPILING_STEPS)
        self._steps += not more_to_come
        return model.no_sync() if more_to_come and isinstance(model, DistributedDataParallel) else nullcontext()


def gather_full(tensor: Tensor) -> Tensor:
    """Return the whole of a tensor that may be sharded. Every rank must call this."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def laid_out_like(tensor: Tensor, weight: Tensor) -> Tensor:
    """Copy a whole tensor, which every rank has, to the weight's device, and shard it as the weight is sharded."""
    if isinstance(weight, DTensor):
        tensor = distribute_tensor(tensor, weight.device_mesh, weight.placements, src_data_rank=None)
    return torch.empty_like(weight).copy_(tensor)
