"""The processes of a run, as `accelerate launch` started them."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from accelerate import Accelerator, DistributedDataParallelKwargs, InitProcessGroupKwargs
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

from draftsmith.train.trainee import Trainee

T = TypeVar("T")

# How long a training step's collective may take. Waits for slow preparation do not count against it.
COLLECTIVE_TIMEOUT = timedelta(minutes=30)


@cache
def _asked_for_fsdp() -> bool:
    """Take FSDP out of accelerate's hands: on a CPU it would silently run DDP, so `Ranks.prepare` shards instead."""
    os.environ.pop("FSDP_CPU_RAM_EFFICIENT_LOADING", None)
    return os.environ.pop("ACCELERATE_USE_FSDP", "false").lower() == "true"


class Ranks:
    def __init__(self, sharding: str = "auto") -> None:
        asked_for_fsdp = _asked_for_fsdp()
        # accelerate sets up a CPU group only when told to, and would otherwise leave every process as rank 0.
        on_cpus = int(os.environ.get("WORLD_SIZE", "1")) > 1 and not torch.accelerator.is_available()
        group = InitProcessGroupKwargs(backend="gloo" if on_cpus else None, timeout=COLLECTIVE_TIMEOUT)
        self.accelerator = Accelerator(cpu=on_cpus, mixed_precision="no", kwargs_handlers=[group])
        self.rank: int = self.accelerator.process_index
        self.size: int = self.accelerator.num_processes
        self.is_main = self.rank == 0
        self.sharded = self.size > 1 and (sharding == "fsdp2" or (sharding == "auto" and asked_for_fsdp))
        self._patient = dist.new_group(backend="gloo", timeout=timedelta(days=30)) if self.size > 1 else None

    @property
    def device(self) -> str:
        """accelerate numbers CPUs too, which safetensors rejects."""
        return "cpu" if self.accelerator.device.type == "cpu" else str(self.accelerator.device)

    def gather(self, value: T) -> list[T]:
        """Every rank's value. It waits for as long as a rank is busy, and fails if one dies."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, group=self._patient)
        return values

    def sum(self, tensor: Tensor) -> Tensor:
        """Over all ranks, in place and on the device. The host does not wait for it."""
        if self.size > 1:
            dist.all_reduce(tensor)
        return tensor

    def from_main(self, value: T) -> T:
        return self.gather(value)[0]

    @contextmanager
    def main_first(self) -> Iterator[None]:
        """The others enter once rank 0 has left, and find its work in the cache."""
        if not self.is_main:
            self.gather(None)
        yield
        if self.is_main:
            self.gather(None)

    def prepare(self, trainee: Trainee) -> nn.Module:
        if self.size == 1:
            return trainee
        if not self.sharded:
            # An adapter on the target gets no gradient while the heads warm up.
            idle_weights = trainee.adapted is not None
            self.accelerator.ddp_handler = DistributedDataParallelKwargs(find_unused_parameters=idle_weights)
            return self.accelerator.prepare_model(trainee)
        mesh = init_device_mesh(self.accelerator.device.type, (self.size,))
        for model in trainee.language_models():
            for layer in model.layers:
                fully_shard(layer, mesh=mesh)
        # The chunked loss reads the output layer directly, so the outermost weights stay whole until backward.
        fully_shard(trainee, mesh=mesh, reshard_after_forward=False)
        return trainee

    def reshard(self, model: nn.Module) -> None:
        """Needed after a forward pass that no backward pass follows."""
        if isinstance(model, FSDPModule):
            model.reshard()

    def accumulating(self, model: nn.Module, more_to_come: bool) -> AbstractContextManager[None]:
        """Under DDP, gradients are exchanged only after a step's last micro-batch."""
        return self.accelerator.no_sync(model) if more_to_come and not self.sharded else nullcontext()


def whole(tensor: Any) -> Tensor:
    """All of a tensor that may be sharded. Every rank must call it."""
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def laid_out_like(tensor: Tensor, weight: Tensor) -> Tensor:
    """A copy of a whole tensor, on the weight's device and sharded as that is."""
    if isinstance(weight, DTensor):
        return distribute_tensor(tensor, weight.device_mesh, weight.placements)
    return tensor.to(weight.device, copy=True)
