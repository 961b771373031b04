"""Where the tokens of one pass sit, and which keys each may see.

A pass packs the new tokens of all its sequences into one row, so no layer ever computes on padding.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from draftsmith.target.cache import KVCache, Where, as_where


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
    """Sequences in neighbouring lanes with equally many new tokens. They attend in one call."""

    start: int
    members: list[_Placed]
    where: Where = 0  # the first member's keys
    _masks: dict[object, Tensor | None] = field(default_factory=dict)

    @property
    def count(self) -> int:
        return self.members[0].count

    @property
    def tokens(self) -> slice:
        return slice(self.start, self.start + self.count * len(self.members))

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
                mask = torch.from_numpy(np.where(visible, np.float32(0), np.float32("-inf"))).to(like)
                self._masks[key] = torch.cat([mask[:, None]] * repeats, dim=2)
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
        placed = [_place(segment, cache) for segment in segments]
        if cache is not None:
            cache.reserve({each.slot: len(each.positions) for each in placed})
            spans = [cache.entries(each.slot, len(each.positions) - each.count, len(each.positions)) for each in placed]
            self.where = as_where(np.concatenate(spans), device)
        self.groups = _grouped(placed, cache)
        rows = [np.stack([new.tokens, at.positions[-at.count :]]) for new, at in zip(segments, placed, strict=True)]
        self.tokens, self.positions = torch.from_numpy(np.hstack(rows)).long().to(device)


def _grouped(placed: Sequence[_Placed], cache: KVCache | None) -> list[Group]:
    groups: list[Group] = []
    start, neighbour = 0, None  # the slot and count that could join the last group
    for each in placed:
        at_home = cache is None or cache.pages.at_home(each.slot)
        if at_home and neighbour == (each.slot, each.count):
            groups[-1].members.append(each)
        else:
            groups.append(Group(start, [each], cache.locate(each.slot, len(each.positions)) if cache else 0))
        start, neighbour = start + each.count, (each.slot + 1, each.count) if at_home else None
    return groups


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
