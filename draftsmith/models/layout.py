"""Where the tokens of one pass sit, and which keys each may see.

A pass packs the new tokens of all its sequences into one row. Only attention pads them, where that saves calls.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from draftsmith.models.cache import KVCache, Where, as_where

# What one more call of attention costs, in the unit of `_work`. The second is an estimate.
_CPU_CALL, _DEVICE_CALL = 8_000, 1_000_000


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
    """Sequences in neighbouring lanes that attend in one call, padded to the most new tokens and the most keys."""

    start: int
    members: list[_Placed]
    count: int
    length: int
    where: Where  # the first member's keys
    _masks: dict[object, Tensor | None] = field(default_factory=dict)
    _indices: dict[torch.device, tuple[Tensor, Tensor] | None] = field(default_factory=dict)

    def admit(self, new: _Placed, allowance: int) -> bool:
        """Take it in, unless that adds more than `allowance` to the work."""
        size, count, length = len(self.members), max(self.count, new.count), max(self.length, len(new.positions))
        apart = size * _work(self.count, self.length) + _work(new.count, len(new.positions))
        if (size + 1) * _work(count, length) > apart + allowance:
            return False
        self.members.append(new)
        self.count, self.length = count, length
        return True

    def unpack(self, packed: Tensor) -> Tensor:
        """[1, heads, all tokens, head size] -> [sequences, heads, count, head size]."""
        size = len(self.members)
        if size == 1:
            return packed if self.count == packed.shape[2] else packed.narrow(2, self.start, self.count)
        rows, padding = packed[0].transpose(0, 1), self._padding(packed.device)
        rows = rows.index_select(0, padding[0]) if padding else rows.narrow(0, self.start, size * self.count)
        return rows.unflatten(0, (size, -1)).transpose(1, 2)

    def pack(self, padded: Tensor) -> Tensor:
        """[sequences, heads, count, head size] -> [1, their tokens, heads, head size]."""
        rows = padded.transpose(1, 2)
        if len(self.members) == 1:
            return rows
        rows, padding = rows.flatten(0, 1)[None], self._padding(padded.device)
        return rows.index_select(1, padding[1]) if padding else rows

    def _padding(self, device: torch.device) -> tuple[Tensor, Tensor] | None:
        """The packed token of each padded place, and the places that are real. None if all are."""
        if device not in self._indices:
            real = np.arange(self.count) < np.array([[member.count] for member in self.members])
            tokens, places = self.start + real.cumsum() - 1, np.flatnonzero(real)
            self._indices[device] = (
                None if real.all() else (torch.as_tensor(tokens, device=device), torch.as_tensor(places, device=device))
            )
        return self._indices[device]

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
            keys, queries = member.positions, member.positions[-member.count :, None]
            rows[member.count :, 0] = True  # padding must see something, or it would be NaN
            rows = rows[: member.count, : len(keys)]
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
        self.groups = _grouped(placed, cache, device)
        rows = [np.stack([new.tokens, at.positions[-at.count :]]) for new, at in zip(segments, placed, strict=True)]
        self.tokens, self.positions = torch.from_numpy(np.hstack(rows)).long().to(device)


def _work(count: int, length: int) -> int:
    """Of attention, in pairs of a query and a key. Reading a key takes about as long as eight queries' use of it."""
    return (count + 8) * length


def _grouped(placed: Sequence[_Placed], cache: KVCache | None, device: torch.device) -> list[Group]:
    call = _CPU_CALL if device.type == "cpu" else _DEVICE_CALL
    allowance = 0 if cache is None else call  # whole sequences, as in training, are never padded
    groups: list[Group] = []
    start, neighbour = 0, None  # the slot that could join the last group
    for each in placed:
        at_home, length = cache is None or cache.pages.at_home(each.slot), len(each.positions)
        if not (at_home and neighbour == each.slot and groups[-1].admit(each, allowance)):
            groups.append(Group(start, [each], each.count, length, cache.locate(each.slot, length) if cache else 0))
        start, neighbour = start + each.count, each.slot + 1 if at_home else None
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
