"""A target whose layers are split over several ranks, by transformers' tensor parallelism.

The world is a mesh [replicas, ranks of a replica], and each replica holds one copy of the target. To decode, a
replica's first rank alone schedules, drafts and samples. The others follow: they run their share of whichever pass it
announces, so no clock, seed or cached prefix can make the ranks disagree.
"""

import copy
import os
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from itertools import count
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from draftsmith.errors import DraftsmithError, UnsupportedModel, first_line
from draftsmith.models.attention.interface import Attention
from draftsmith.models.attention.metadata import AttentionMetadata
from draftsmith.models.attention.pool import CacheShapes, KVPool
from draftsmith.models.loading.quantization import stored_quantization
from draftsmith.models.model import CausalLM, Features
from draftsmith.models.patching import replaced
from draftsmith.models.sizes import splittable_heads
from draftsmith.models.vision import ImageInputs

T = TypeVar("T")
Change = tuple[int, str, tuple[Any, ...]]  # a pool's number, a method of it or "create" or "drop", and the arguments

# The timeout of the groups in which hosts wait for one that is busy. It is not what notices a dead rank.
UNLIMITED = timedelta(days=365)


@contextmanager
def connecting_hosts() -> Iterator[None]:
    """Around the making of a gloo group, which looks for a network interface apart from NCCL."""
    try:
        yield
    except RuntimeError as error:
        if "gloo" not in str(error).lower():
            raise
        raise DraftsmithError(
            f"The ranks could not connect over gloo, which they need beside NCCL ({first_line(error)}). Set "
            "GLOO_SOCKET_IFNAME on every machine to the network interface that reaches the others, such as eth0."
        ) from error


@dataclass(frozen=True)
class _Pass:
    tokens: Tensor
    metadata: AttentionMetadata
    pool: int | None
    triton: bool
    positions: Tensor | None
    images: ImageInputs | None


@dataclass(frozen=True)
class _End:
    result: Any
    mistake: DraftsmithError | None = None


class _MirroredPool(KVPool):
    """Notes what is done to it, for the followers to do to their shares."""

    def __init__(self, shapes: CacheShapes, slots: int, number: int, changes: list[Change]) -> None:
        super().__init__(shapes, slots)
        self.number, self.changes = number, changes
        changes.append((number, "create", (slots,)))
        weakref.finalize(self, changes.append, (number, "drop", ()))

    def grow(self, pages: int) -> None:
        super().grow(pages)
        self.changes.append((self.number, "grow", (pages,)))

    def copy(self, sources: Tensor, destinations: Tensor) -> None:
        super().copy(sources, destinations)
        self.changes.append((self.number, "copy", (sources.cpu(), destinations.cpu())))

    def commit_states(self, slots: Tensor, last: Tensor) -> None:
        super().commit_states(slots, last)
        self.changes.append((self.number, "commit_states", (slots.cpu(), last.cpu())))


class ShardedLM(CausalLM):
    """Outside `lead`, as while it loads, all the ranks of a replica must make the same calls."""

    def __init__(self, model: Any, ranks: int) -> None:
        super().__init__(model)
        self._hosts = _replica_hosts(ranks)
        self._leading, self._numbers = False, count()
        self._changes: list[Change] = []  # to the pools, since the last announcement
        self._shares: dict[int, KVPool] = {}  # a follower's, by number

    def lead(self, work: Callable[[], T]) -> T:
        if self._leading:
            return work()
        end = self._follow() if self._hosts.rank() else self._work(work)
        if end.mistake:
            raise end.mistake
        return end.result

    def new_pool(self, slots: int = 1) -> KVPool:
        if not self._leading:
            return super().new_pool(slots)
        return _MirroredPool(self.cache_shapes, slots, next(self._numbers), self._changes)

    @torch.no_grad()
    def forward(
        self,
        tokens: Tensor,
        attention: Attention,
        taps: Sequence[int] = (),
        positions: Tensor | None = None,
        images: ImageInputs | None = None,
    ) -> Features:
        if self._leading:
            pool = attention.pool.number if isinstance(attention.pool, _MirroredPool) else None
            metadata, own = attention.metadata.to(torch.device("cpu")), None if positions is None else positions.cpu()
            self._announce(_Pass(tokens.cpu(), metadata, pool, attention.triton, own, images and images.to("cpu")))
        return super().forward(tokens, attention, taps, positions, images)

    def features(self, sequences: Sequence[Sequence[int]], taps: Sequence[int]) -> list[Features]:
        """The hosts exchange their tokens, and then the replica runs one pass for each rank that has any.

        Every layer ends in an all-reduce, so each rank sees the whole residual stream and no features need be sent.
        """
        if self._leading:
            return super().features(sequences, taps)
        requests: list[Any] = [None] * self._hosts.size()
        dist.all_gather_object(requests, sequences, group=self._hosts)
        own: list[Features] = []
        for rank, requested in enumerate(requests):
            if rank == self._hosts.rank():
                own = super().features(requested, taps)
            else:
                super().features(requested, taps=())
        return own

    def _work(self, work: Callable[[], Any]) -> _End:
        """Any other error ends the process, and the launcher then ends the others."""
        self._leading = True
        try:
            end = _End(work())
        except DraftsmithError as mistake:
            end = _End(None, mistake)
        finally:
            self._leading = False
        self._announce(end)
        return end

    def _announce(self, message: _Pass | _End) -> None:
        changes = [self._changes.pop(0) for _ in range(len(self._changes))]
        dist.broadcast_object_list([(changes, message)], group=self._hosts, group_src=0)

    @torch.inference_mode()
    def _follow(self) -> _End:
        while True:
            box: list[Any] = [None]
            dist.broadcast_object_list(box, group=self._hosts, group_src=0)
            changes, message = box[0]
            for number, method, arguments in changes:
                if method == "create":
                    self._shares[number] = self.new_pool(*arguments)
                elif method == "drop":
                    del self._shares[number]
                else:
                    getattr(self._shares[number], method)(*arguments)
            if isinstance(message, _End):
                return message
            pool = None if message.pool is None else self._shares[message.pool]
            attention = Attention(message.metadata.to(self.device), pool, message.triton)
            positions = None if message.positions is None else message.positions.to(self.device)
            images = message.images and message.images.to(self.device)
            self(message.tokens.to(self.device), attention, (), positions, images)


def check_split(name: str, config: Any, ranks: int, replicas: int) -> None:
    if ranks * replicas != (launched := int(os.environ.get("WORLD_SIZE", 1))):
        raise DraftsmithError(
            f"A tensor-parallel size of {ranks} needs that many processes, not {launched}. "
            f"Start it with `torchrun --nproc-per-node {ranks} -m draftsmith`."
        )
    if stored_quantization(config):
        raise UnsupportedModel(f"{name} is quantized, and a tensor-parallel target cannot be. Run it in one process.")
    config = config.get_text_config()
    if not config.base_model_tp_plan:
        raise DraftsmithError(f"transformers has no tensor-parallel plan for {name}. Use a device map in one process.")
    if (heads := splittable_heads(config)) % ranks:
        raise DraftsmithError(f"The {heads} key heads of {name} cannot be split over {ranks} ranks. Choose a divisor.")


def load_split(load: Callable[..., Any], device_type: str, ranks: int, replicas: int) -> tuple[Any, dict[str, Any]]:
    """Call `load`, a `from_pretrained` that returns its report too, so that it reads only this rank's shards."""
    from transformers.distributed import DistributedConfig, mixin

    mesh = _mesh(device_type, ranks, replicas)
    # transformers accepts a second axis only as FSDP's, and later releases then shard the weights along it too. That
    # would put the replicas in lockstep, and they must decode at their own pace.
    with replaced(mixin, "apply_fully_sharded_data_parallelism", lambda model, *_, **__: model):
        model, report = load(distributed_config=DistributedConfig(tp_size=ranks, fsdp_size=replicas), device_mesh=mesh)
    del model.config.distributed_config  # or a student that copies the config would inherit it
    dist.barrier(_replica_hosts(ranks))  # a slow disk must not count against the timeout of the first all-reduce
    _replicate_vocabulary(model)
    return model, report


@cache
def _mesh(device_type: str, ranks: int, replicas: int) -> DeviceMesh:
    """Neighbouring ranks form a replica, since the links within a machine are the fast ones."""
    if device_type != "cpu":
        torch.accelerator.set_device_index(int(os.environ["LOCAL_RANK"]))
    return init_device_mesh(device_type, (replicas, ranks), mesh_dim_names=("dp", "tp"))


@cache
def _replica_hosts(ranks: int) -> dist.ProcessGroup:
    """This rank's replica, over gloo: a message neither waits for a device nor keeps one spinning."""
    with connecting_hosts():
        return dist.new_subgroups(ranks, timeout=UNLIMITED, backend="gloo")[0]


def _replicate_vocabulary(model: Any) -> None:
    """Give every rank the whole embedding and output layer, so that a head that borrows them waits for no other."""
    with torch.device("meta"):
        blank = type(model)(copy.deepcopy(model.config))
    whole: dict[int, nn.Parameter] = {}  # so that tied weights stay tied
    for side in "input", "output":
        split, fresh = (getattr(whole, f"get_{side}_embeddings")() for whole in (model, blank))
        if not hasattr(split.weight, "full_tensor"):
            continue
        for key, weight in split.named_parameters():
            if id(weight) not in whole:
                whole[id(weight)] = nn.Parameter(weight.full_tensor(), requires_grad=False)
            setattr(fresh, key, whole[id(weight)])
        for key, buffer in split.named_buffers():
            setattr(fresh, key, buffer)
        getattr(model, f"set_{side}_embeddings")(fresh)
