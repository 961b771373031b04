"""A target whose layers are split over the ranks of `torchrun`, by transformers' tensor parallelism.

The first rank alone schedules, drafts and samples. The others follow: they run their share of whichever pass it
announces, so no clock, seed or cached prefix can make the ranks disagree.
"""

import copy
import os
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from transformers import AutoModelForCausalLM

from draftsmith.errors import DraftsmithError
from draftsmith.models.attention import Attention
from draftsmith.models.metadata import AttentionMetadata
from draftsmith.models.model import CausalLM, Features
from draftsmith.models.pool import KVPool, KVShapes

T = TypeVar("T")
Change = tuple[int, str, tuple[Any, ...]]  # a pool's number, a method of it or "drop", and the arguments


@dataclass(frozen=True)
class _Pass:
    changes: list[Change]  # to the pools, since the last pass
    tokens: Tensor
    metadata: AttentionMetadata
    pool: int | None
    triton: bool


@dataclass(frozen=True)
class _End:
    result: Any
    mistake: DraftsmithError | None = None


class _MirroredPool(KVPool):
    """Notes what is done to it, for the followers to do to their shares."""

    def __init__(self, shapes: KVShapes, number: int, changes: list[Change]) -> None:
        super().__init__(shapes)
        self.number, self.changes = number, changes
        weakref.finalize(self, changes.append, (number, "drop", ()))

    def grow(self, pages: int) -> None:
        super().grow(pages)
        self.changes.append((self.number, "grow", (pages,)))

    def copy(self, sources: Tensor, destinations: Tensor) -> None:
        super().copy(sources, destinations)
        self.changes.append((self.number, "copy", (sources.cpu(), destinations.cpu())))


class ShardedLM(CausalLM):
    """Outside `lead`, as while it loads, every rank must make the same calls."""

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self._leading, self._numbers = False, count()
        self._changes: list[Change] = []
        self._shares: dict[int, KVPool] = {}  # a follower's, by number

    def lead(self, work: Callable[[], T]) -> T:
        if self._leading:
            return work()
        end = self._follow() if dist.get_rank() else self._work(work)
        if end.mistake:
            raise end.mistake
        return end.result

    def new_pool(self) -> KVPool:
        if not self._leading:
            return super().new_pool()
        return _MirroredPool(self.kv_shapes, next(self._numbers), self._changes)

    def forward(
        self, tokens: Tensor, attention: Attention, taps: Sequence[int] = (), positions: Tensor | None = None
    ) -> Features:
        if self._leading:
            changes = [self._changes.pop(0) for _ in range(len(self._changes))]
            pool = attention.pool.number if isinstance(attention.pool, _MirroredPool) else None
            metadata = attention.metadata.to(torch.device("cpu"))
            dist.broadcast_object_list([_Pass(changes, tokens.cpu(), metadata, pool, attention.triton)], src=0)
        return super().forward(tokens, attention, taps, positions)

    def _work(self, work: Callable[[], Any]) -> _End:
        """Any other error ends the process, and torchrun then ends the others."""
        self._leading = True
        try:
            end = _End(work())
        except DraftsmithError as mistake:
            end = _End(None, mistake)
        finally:
            self._leading = False
        dist.broadcast_object_list([end], src=0)
        return end

    @torch.inference_mode()
    def _follow(self) -> _End:
        while True:
            box: list[Any] = [None]
            dist.broadcast_object_list(box, src=0)
            if isinstance(message := box[0], _End):
                return message
            for number, method, arguments in message.changes:
                if method == "drop":
                    self._shares.pop(number, None)
                else:
                    getattr(self._shares.setdefault(number, self.new_pool()), method)(*arguments)
            pool = None if message.pool is None else self._shares[message.pool]
            self(message.tokens.to(self.device), Attention(message.metadata.to(self.device), pool, message.triton))


def splitting(name: str, config: Any, ranks: int) -> dict[str, Any]:
    """The arguments of `from_pretrained`."""
    from transformers.distributed import DistributedConfig

    if ranks != (launched := int(os.environ.get("WORLD_SIZE", 1))):
        raise DraftsmithError(
            f"A tensor-parallel size of {ranks} needs that many processes, not {launched}. "
            f"Start it with `torchrun --nproc-per-node {ranks} -m draftsmith`."
        )
    config = config.get_text_config()
    if not config.base_model_tp_plan:
        raise DraftsmithError(f"transformers has no tensor-parallel plan for {name}. Use --device-map auto.")
    heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    if heads % ranks:
        raise DraftsmithError(f"The {heads} key heads of {name} cannot be split over {ranks} ranks. Choose a divisor.")
    return {"distributed_config": DistributedConfig(tp_size=ranks)}


def replicate_vocabulary(model: Any) -> None:
    """Give every rank the whole embedding and output layer, so that a head that borrows them waits for no other."""
    with torch.device("meta"):
        blank = AutoModelForCausalLM.from_config(copy.deepcopy(model.config))
    whole: dict[int, nn.Parameter] = {}  # so that tied weights stay tied
    for side in "input", "output":
        split, fresh = (getattr(each, f"get_{side}_embeddings")() for each in (model, blank))
        if not hasattr(split.weight, "full_tensor"):
            continue
        for key, weight in split.named_parameters():
            if id(weight) not in whole:
                whole[id(weight)] = nn.Parameter(weight.full_tensor(), requires_grad=False)
            setattr(fresh, key, whole[id(weight)])
        for key, buffer in split.named_buffers():
            setattr(fresh, key, buffer)
        getattr(model, f"set_{side}_embeddings")(fresh)
