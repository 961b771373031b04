"""The KV pool: every layer's keys and values, for all sequences, in pages that a block table hands out."""

from collections import Counter
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Self

import torch
from torch import Tensor

from draftsmith.models.recurrent.states import StatePool, StateShape

PAGE = 16  # entries
NULL_PAGE = 0  # belongs to no sequence, and takes what the unused rows of a batch write


def pages_for(entries: int) -> int:
    return -(-entries // PAGE)


@dataclass(frozen=True, slots=True)
class Plane:
    """The shape of one layer's keys, or of its values."""

    heads: int
    size: int
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, states: Tensor) -> Self:  # [1, kv heads, tokens, head size]
        return cls(states.shape[1], states.shape[3], states.dtype, states.device)

    @property
    def page_bytes(self) -> int:
        return PAGE * self.heads * self.size * self.dtype.itemsize


KVShapes = Mapping[Hashable, tuple[Plane, Plane]]  # by layer: its keys and its values


@dataclass(frozen=True)
class CacheShapes:
    """All that a model keeps between passes, by layer."""

    kv: KVShapes
    shared: Mapping[Hashable, Hashable] = field(default_factory=dict)  # whose keys and values a layer reads instead
    states: Mapping[Hashable, StateShape] = field(default_factory=dict)


class KVPool:
    """Planes of one shape share a tensor [planes, kv heads, entries, head size], so most models have just one.

    Entries are not initialised. Attention never reads beyond a sequence's own keys. A hybrid model's recurrent
    layers keep their states beside the pages, for `slots` sequences.
    """

    def __init__(self, shapes: CacheShapes, slots: int = 1) -> None:
        self.shapes, self.shared, self.pages = shapes.kv, shapes.shared, 0
        self.states = StatePool(shapes.states, slots)
        self.planes = Counter(plane for pair in self.shapes.values() for plane in pair)
        self.tensors: dict[Plane, Tensor] = {}
        self.layers: dict[Hashable, tuple[Tensor, Tensor]] = {}  # views, each [1, kv heads, entries, head size]

    def grow(self, pages: int) -> None:
        """Reallocate, keeping the contents. Whatever was captured on the old tensors is void afterwards."""
        grown = {}
        for plane, count in self.planes.items():
            shape = count, plane.heads, pages * PAGE, plane.size
            grown[plane] = torch.empty(shape, dtype=plane.dtype, device=plane.device)
            grown[plane][:, :, : max(1, self.pages) * PAGE] = self.tensors.get(plane, 0)
        views = {plane: iter(tensor.split(1)) for plane, tensor in grown.items()}
        self.layers = {layer: (next(views[keys]), next(views[values])) for layer, (keys, values) in self.shapes.items()}
        self.tensors, self.pages = grown, pages

    def copy(self, sources: Tensor, destinations: Tensor) -> None:
        """Move entries in all layers at once. Every source is read before any destination is written."""
        for plane, tensor in self.tensors.items():
            tensor.index_copy_(2, destinations.to(plane.device), tensor.index_select(2, sources.to(plane.device)))

    def commit_states(self, slots: Tensor, last: Tensor) -> None:
        """Take the latest tree's path to node `last` [batch] into the recurrent states."""
        self.states.commit(slots, last)
