"""The KV pool: every layer's keys and values, for all sequences, in pages that a block table hands out."""

from collections import Counter
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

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


class KVPool:
    """Planes of one shape share a tensor [planes, kv heads, entries, head size], so most models have just one.

    Entries are not initialised. Attention never reads beyond a sequence's own keys.
    """

    def __init__(self, shapes: KVShapes) -> None:
        self.shapes, self.pages = shapes, 0
        self.planes = Counter(plane for pair in shapes.values() for plane in pair)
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
