"""What attention must know about one pass, prepared apart from any kernel."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from draftsmith.models.attention.packing import Packing
from draftsmith.models.attention.pool import NULL_PAGE, PAGE


@dataclass(frozen=True, slots=True)
class AttentionOptions:
    """What differs between layers and between families."""

    window: int | None = None
    scale: float | None = None
    softcap: float | None = None
    sinks: Tensor | None = None  # [heads]
    chunk: int | None = None  # a token sees only its own block of this many positions

    @property
    def reach(self) -> int | None:
        """The most positions that a token sees."""
        return self.window or self.chunk


@dataclass(frozen=True)
class Context:
    """The committed keys of a batch of sequences: how many there are, and in which pages."""

    table: Tensor  # [batch, pages], the block table
    lengths: Tensor  # [batch]
    # The same two on the host. A captured pass has neither, since they would go stale.
    host_table: Sequence[Sequence[int]] | None = None
    host_lengths: Sequence[int] | None = None
    slots: Tensor | None = None  # [batch]: which of the recurrent layers' states are each sequence's

    @classmethod
    def of(
        cls, table: Sequence[Sequence[int]], lengths: Sequence[int], device: torch.device, slots: Tensor | None = None
    ) -> Self:
        width = max(map(len, table))
        padded = [[*pages, *[NULL_PAGE] * (width - len(pages))] for pages in table]
        slots = torch.arange(len(table), device=device) if slots is None else slots
        return cls(torch.tensor(padded, device=device), torch.tensor(lengths, device=device), table, lengths, slots)

    def entries(self, offsets: Tensor) -> Tensor:
        """[batch, n]: where in the pool the keys lie that come `offsets` after the committed ones."""
        keys = self.lengths[:, None] + offsets
        return torch.add(keys % PAGE, self.table.gather(1, keys // PAGE), alpha=PAGE)

    def to(self, device: torch.device) -> Self:
        slots = None if self.slots is None else self.slots.to(device)
        return replace(self, table=self.table.to(device), lengths=self.lengths.to(device), slots=slots)


@dataclass(frozen=True)
class AttentionMetadata:
    """A sequence's new tokens see its committed keys, and follow them in its pages as tentative entries.

    Without `visible` they are a chain, each seeing those before it. With it they are the last `nodes` of a tree's
    tentative entries, of which earlier passes wrote the others. Without a `context` there is no cache, and each
    sequence is whole.
    """

    packing: Packing
    context: Context | None = None
    visible: Tensor | None = None  # [batch, nodes, tentative entries]
    depths: Tensor | None = None  # [batch, tentative entries]: their positions, counted from the committed length
    last: Tensor | None = None  # [batch]: the place of each chain's last real token, where only the device knows it
    ahead: Tensor | None = None  # [tokens]: how many later tokens of its chain each sees too, as within some images

    @property
    def earlier(self) -> int:
        """How many tentative entries come before the new tokens."""
        return 0 if self.visible is None else self.visible.shape[2] - self.visible.shape[1]

    @cached_property
    def positions(self) -> Tensor:  # [tokens]
        if self.context is None:
            return self.packing.places[1]
        offsets = self._offsets if self.depths is None else self.depths[:, self.earlier :]
        return self.packing.pack(self.context.lengths[:, None] + offsets)

    @cached_property
    def entries(self) -> Tensor:
        """[tokens]: where in the pool the new keys go."""
        assert self.context is not None
        return self.packing.pack(self.context.entries(self._offsets))

    @cached_property
    def _offsets(self) -> Tensor:
        packing = self.packing
        if packing.is_ragged:  # padding must not reach beyond a sequence's block table
            return self.earlier + packing.tokens - packing.starts[:-1, None]
        return torch.arange(self.earlier, self.earlier + packing.width, device=packing.device)

    def earliest(self, options: AttentionOptions) -> Tensor | None:
        """[tokens]: the first position that each may see, in a layer that does not see them all."""
        if options.chunk:
            return self.positions - self.positions % options.chunk
        return None if options.window is None else self.positions - (options.window - 1)

    def to(self, device: torch.device) -> "AttentionMetadata":
        tensors = self.visible, self.depths, self.last, self.ahead
        parts = (None if tensor is None else tensor.to(device) for tensor in tensors)
        return AttentionMetadata(Packing(self.packing.counts, device), self.context and self.context.to(device), *parts)
