"""Where the tokens of one pass sit, and which keys each may see.

A pass packs the new tokens of all its sequences into one row, so no layer ever computes on padding.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from draftsmith.target.cache import KVCache, Where


@dataclass(frozen=True, slots=True)
class Segment:
    """One sequence's new tokens.

    Without `parents` they are a chain, committed at once. With `parents` they join the slot's tentative tree: each is
    an index among the slot's tentative entries, these tokens included, or -1 for the last committed token.
    """

    slot: int
    tokens: Sequence[int]
    parents: Sequence[int] | None = None


@dataclass(frozen=True, slots=True)
class _Placed:
    slot: int
    positions: np.ndarray  # [keys]; the new tokens come last
    shared: int  # this many keys come before the tree
    ancestry: np.ndarray | None  # [new tokens, keys after the shared ones]; None for a chain
    count: int


@dataclass(slots=True)
class Group:
    """Neighbouring slots with equally many new tokens. They attend in one call, over a view of the cache."""

    start: int
    members: list[_Placed]
    _masks: dict[object, Tensor | None] = field(default_factory=dict)

    @property
    def count(self) -> int:
        return self.members[0].count

    @property
    def tokens(self) -> slice:
        return slice(self.start, self.start + self.count * len(self.members))

    @property
    def slots(self) -> slice:
        return slice(self.members[0].slot, self.members[-1].slot + 1)

    @property
    def length(self) -> int:
        return max(len(member.positions) for member in self.members)

    def is_plainly_causal(self, window: int | None) -> bool:
        chains = all(member.ancestry is None and member.shared == 0 for member in self.members)
        return chains and (window is None or self.count <= window)

    def mask(self, window: int | None, repeats: int, like: Tensor) -> Tensor | None:
        """The additive mask [sequences, 1, repeats * new tokens, keys], or None where it would hide nothing."""
        key = window, repeats, like.device, like.dtype
        if key not in self._masks:
            visible = self._visible(window)
            self._masks[key] = None
            if not visible.all():
                mask = torch.from_numpy(np.where(visible, np.float32(0), np.float32("-inf")))
                self._masks[key] = mask.to(like)[:, None].repeat(1, 1, repeats, 1)
        return self._masks[key]

    def _visible(self, window: int | None) -> np.ndarray:
        visible = np.zeros((len(self.members), self.count, self.length), dtype=bool)
        for rows, member in zip(visible, self.members, strict=True):
            keys, queries = member.positions, member.positions[-self.count :, None]
            rows = rows[:, : len(keys)]
            rows[:] = keys <= queries
            if member.ancestry is not None:
                rows[:, member.shared :] = member.ancestry
            if window is not None:
                rows &= keys > queries - window
        return visible


class Layout:
    """The tensors that describe one pass. Making it records the new tokens in the cache's bookkeeping."""

    def __init__(self, segments: Sequence[Segment], cache: KVCache | None, device: torch.device) -> None:
        self.cache = cache
        self.layers_done = 0
        self.groups: list[Group] = []
        columns = []
        start = 0
        for segment in segments:
            placed = _place(segment, cache)
            last = self.groups[-1] if self.groups else None
            if last and last.count == placed.count and last.slots.stop == placed.slot:
                last.members.append(placed)
            else:
                self.groups.append(Group(start, [placed]))
            start += placed.count
            places = np.arange(len(placed.positions) - placed.count, len(placed.positions))
            columns.append(np.stack([segment.tokens, placed.positions[places], [placed.slot] * placed.count, places]))
        self.tokens, self.positions, slots, entries = torch.from_numpy(np.hstack(columns)).long().to(device)
        self.where: Where = (slots, entries) if len(segments) > 1 else (placed.slot, int(places[0]))
        if cache is not None:
            cache.reserve(max(group.length for group in self.groups))


def _place(segment: Segment, cache: KVCache | None) -> _Placed:
    count = len(segment.tokens)
    shared = cache.committed[segment.slot] if cache else 0
    if cache is None or segment.parents is None:
        if cache:
            cache.committed[segment.slot] += count
        return _Placed(segment.slot, np.arange(shared + count), shared, None, count)

    parents = cache.tentative[segment.slot]
    parents.extend(segment.parents)
    ancestry = np.eye(len(parents), dtype=bool)
    for node, parent in enumerate(parents):
        if parent >= 0:
            ancestry[node] |= ancestry[parent]
    positions = np.concatenate([np.arange(shared), shared + ancestry.sum(axis=1) - 1])
    return _Placed(segment.slot, positions, shared, ancestry[-count:], count)
