"""How the tokens of one pass follow one another, in the two forms that recurrent layers compute in."""

from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from draftsmith.models.attention.metadata import AttentionMetadata
from draftsmith.models.attention.packing import upload

SHORT_CHAIN = 32  # tokens. Up to here a chain is computed as a tree is, and beyond by the family's own kernel
_SHORTEST_GROUP = 64  # those kernels pad to whole chunks in any case


@dataclass(frozen=True)
class Ancestry:
    """A batch of trees or short chains. The new nodes are the last of the tentative ones."""

    visible: Tensor  # [batch, new nodes, tentative nodes]: each node's path, itself included
    depths: Tensor  # [batch, tentative nodes]
    _recent: dict[int, Tensor] = field(default_factory=dict)

    @cached_property
    def weights(self) -> Tensor:
        """[batch, 1, new nodes, tentative nodes]: a product with it sums along each path."""
        return self.visible[:, None].float()

    @cached_property
    def barred(self) -> Tensor:
        """The same shape: 0 on a node's path, and −∞ off it."""
        return self.weights.log()

    def recent(self, committed: int) -> Tensor:
        """[batch, new nodes, committed + 1]: the tokens that end at each node, the oldest first.

        They index a row of the last `committed` tokens and then the tentative nodes.
        """
        if committed not in self._recent:
            steps = torch.arange(-committed, 1, device=self.depths.device)
            wanted = self.depths[:, -self.visible.shape[1] :, None] + steps
            found = self.visible[:, :, None] & (self.depths[:, None, None] == wanted[..., None])
            self._recent[committed] = committed + wanted.where(wanted < 0, found.byte().argmax(dim=3))
        return self._recent[committed]


@dataclass(frozen=True, slots=True)
class Group:
    """Long chains of similar lengths, which share one call of a kernel."""

    rows: Tensor  # [sequences], of the batch
    counts: Tensor  # [sequences]
    tokens: Tensor  # [sequences, width]: where each lies in the packed row
    padding: Tensor | None  # [sequences, width]

    def unpack(self, packed: Tensor) -> Tensor:
        """[sequences, width, ...], padded with zeros."""
        batch = packed[self.tokens]
        if self.padding is None:
            return batch
        return batch.masked_fill(self.padding.view(*self.padding.shape, *[1] * (packed.ndim - 1)), 0)


class Layout:
    """Shared by all the recurrent layers of a pass that lie on one device."""

    def __init__(self, metadata: AttentionMetadata) -> None:
        self.metadata, self.packing, self.context = metadata, metadata.packing, metadata.context
        self.is_tree = metadata.visible is not None
        captured = self.context is not None and self.context.host_lengths is None
        self.is_short = self.is_tree or captured or (self.context is not None and self.packing.width <= SHORT_CHAIN)

    @cached_property
    def ancestry(self) -> Ancestry:
        if self.metadata.visible is not None and self.metadata.depths is not None:
            return Ancestry(self.metadata.visible, self.metadata.depths)
        places, batch = torch.arange(self.packing.width, device=self.packing.device), len(self.packing.counts)
        return Ancestry((places[:, None] >= places).expand(batch, -1, -1), places.expand(batch, -1))

    @cached_property
    def last(self) -> Tensor:
        """[batch]: the place of each chain's last real token."""
        return self.packing.starts.diff() - 1 if self.metadata.last is None else self.metadata.last

    @cached_property
    def slots(self) -> Tensor:
        assert self.context is not None and self.context.slots is not None
        return self.context.slots

    def begin(self, states: Tensor) -> None:
        """Clear the slots of the sequences that start here, of whatever their last holders left."""
        if self._starting is not None:
            states.index_fill_(0, self._starting, 0)

    @cached_property
    def groups(self) -> list[Group]:
        """Lengths within a factor of two go together, so there are few calls and little padding."""
        groups = []
        for rows, places in self._grouped:
            counts, device = self._counts[rows], self.packing.device
            tokens = self._starts[rows, None] + np.minimum(places, counts[:, None] - 1)
            padding = upload(places >= counts[:, None], device).bool() if counts.min() < len(places) else None
            groups.append(Group(upload(rows, device), upload(counts, device), upload(tokens, device), padding))
        return groups

    def pack(self, results: list[Tensor]) -> Tensor:
        """From each group's [sequences, width, ...] to the packed row."""
        if not self.packing.is_ragged:
            return results[0].flatten(0, 1)
        return torch.cat([tensor.flatten(0, 1) for tensor in results])[self._sources]

    @cached_property
    def _starting(self) -> Tensor | None:
        lengths = (self.context and self.context.host_lengths) or ()
        rows = [row for row, length in enumerate(lengths) if not length]
        return self.slots[upload(rows, self.packing.device)] if rows else None

    @cached_property
    def _counts(self) -> np.ndarray:
        return np.array(self.packing.counts)

    @cached_property
    def _starts(self) -> np.ndarray:
        return self._counts.cumsum() - self._counts

    @cached_property
    def _grouped(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """Each group's rows, and the places of its width."""
        members = defaultdict(list)
        for row, count in enumerate(self.packing.counts):
            members[(max(count, _SHORTEST_GROUP) - 1).bit_length()].append(row)
        return [(np.array(rows), np.arange(self._counts[rows].max())) for rows in members.values()]

    @cached_property
    def _sources(self) -> Tensor:
        """[tokens]: where each lies among the groups' padded results."""
        origins, offset = np.zeros_like(self._counts), 0
        for rows, places in self._grouped:
            origins[rows] = offset + len(places) * np.arange(len(rows))
            offset += len(places) * len(rows)
        return upload(
            np.arange(self._counts.sum()) + (origins - self._starts).repeat(self._counts), self.packing.device
        )
