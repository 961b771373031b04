"""The KV cache: pages of keys and values. A slot holds committed tokens and then a tree of tentative ones."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from draftsmith.models.pages import PAGE, Pages, pages_for

# Entries of the pool: the first of them if they are contiguous, or else each one.
Where = int | Tensor


class KVCache:
    """Keys and values of up to `slots` running sequences, and of finished ones whose owners are numbered after them.

    Tensors take their shape, dtype and device from what each layer first writes, so nothing here depends on the
    model's family or on where its layers live.
    """

    def __init__(self, slots: int) -> None:
        self.pages = Pages(slots)
        self.committed: defaultdict[int, int] = defaultdict(int)  # by owner
        # The parent of each tentative entry among the slot's tentative entries; -1 is the last committed token.
        self.tentative: defaultdict[int, list[int]] = defaultdict(list)
        self._tensors: list[Tensor] = []  # keys, values, keys, ...; each [kv heads, entries, head size]

    @property
    def bytes_per_entry(self) -> int:
        """Known after the first pass."""
        return sum(tensor[:, :1].nbytes for tensor in self._tensors)

    def bound(self, pages: int) -> None:
        """Before its first use: hold this many pages, and never grow."""
        self.pages = Pages(self.pages.slots, pages)

    def reserve(self, lengths: Mapping[int, int]) -> None:
        """Make room for this many entries in each of these slots, and compact them."""
        for slot, length in lengths.items():
            self.pages.grow(slot, pages_for(length))
        self.pages.compact(list(lengths))
        self._move_pages()

    def truncate(self, owner: int, length: int) -> None:
        """Keep the first `length` committed entries, and free the pages after them."""
        self.committed[owner], self.tentative[owner] = length, []
        self.pages.shrink(owner, pages_for(length))
        if length % PAGE:  # the page that is written next must be its own
            self.separate(owner, [length // PAGE])

    def release(self, owner: int) -> None:
        self.pages.shrink(owner, 0)
        self.committed.pop(owner, None)
        self.tentative.pop(owner, None)

    def commit(self, slot: int, path: Sequence[int]) -> None:
        """Keep the tentative entries on `path` and drop the others. An empty path is a rollback."""
        base = self.committed[slot]
        if any(entry != place for place, entry in enumerate(path)):
            entries = self.entries(slot, base, base + max(path) + 1)
            self._copy(entries[list(path)], entries[: len(path)])
        self.truncate(slot, base + len(path))

    def share(self, source: int, owner: int, length: int) -> None:
        """Make `owner` hold the first `length` entries of `source`, and nothing else. Whole pages are not copied."""
        self.pages.share(source, owner, pages_for(length))
        self.truncate(owner, length)

    def hand_over(self, slot: int, owner: int) -> None:
        """Empty the slot, and let `owner` keep its committed entries."""
        self.committed[owner] = self.committed[slot]
        self.pages.share(slot, owner, pages_for(self.committed[slot]))
        self.release(slot)

    def separate(self, owner: int, pages: Sequence[int]) -> None:
        self.pages.separate(owner, pages)
        self._move_pages()

    def entries(self, slot: int, start: int, stop: int) -> np.ndarray:
        """Where in the pool these entries of the slot lie."""
        indices = np.arange(start, stop)
        if self.pages.at_home(slot):
            return indices + slot * self.pages.lane * PAGE
        return np.array(self.pages.places(slot))[indices // PAGE] * PAGE + indices % PAGE

    def locate(self, slot: int, length: int) -> Where:
        """The slot's first `length` entries."""
        return slot * self.pages.lane * PAGE if self.pages.at_home(slot) else as_where(self.entries(slot, 0, length))

    def write(self, layer: int, where: Where, key: Tensor, value: Tensor) -> None:
        """Keys and values are [1, kv heads, tokens, head size]."""
        if 2 * layer == len(self._tensors):
            self._tensors += [new.new_zeros(new.shape[1], len(self.pages) * PAGE, new.shape[3]) for new in (key, value)]
        for index, new in enumerate((key, value), start=2 * layer):
            if isinstance(where, int):
                self._view(index, where, 1, new.shape[2]).copy_(new)
            else:
                self._tensors[index][:, where.to(new.device)] = new[0]

    def read(self, layer: int, where: Where, length: int, lanes: int = 1) -> tuple[Tensor, Tensor]:
        """The keys and the values, each [lanes, kv heads, length, head size]. Contiguous ones are not copied."""
        if isinstance(where, int):
            return self._view(2 * layer, where, lanes, length), self._view(2 * layer + 1, where, lanes, length)
        keys, values = self._tensors[2 * layer : 2 * layer + 2]
        where = where.to(keys.device)
        return keys.index_select(1, where)[None], values.index_select(1, where)[None]

    def _view(self, index: int, start: int, lanes: int, length: int) -> Tensor:
        """The same entries of neighbouring lanes, in one operation, since every layer needs four."""
        tensor = self._tensors[index]
        heads, entries, size = tensor.shape
        strides = self.pages.lane * PAGE * size, entries * size, size, 1
        return tensor.as_strided((lanes, heads, length, size), strides, start * size)

    def _move_pages(self) -> None:
        if self._tensors and (extra := len(self.pages) * PAGE - self._tensors[0].shape[1]):
            for index, tensor in enumerate(self._tensors):
                self._tensors[index] = torch.nn.functional.pad(tensor, (0, 0, 0, extra))
        if moves := self.pages.take_moves():
            self._copy(*(np.array(moves).T[:, :, None] * PAGE + np.arange(PAGE)).reshape(2, -1))

    def _copy(self, sources: np.ndarray, destinations: np.ndarray) -> None:
        source, destination = torch.from_numpy(sources), torch.from_numpy(destinations)
        for tensor in self._tensors:
            source, destination = source.to(tensor.device), destination.to(tensor.device)
            tensor.index_copy_(1, destination, tensor.index_select(1, source))


def as_where(entries: np.ndarray, device: torch.device | None = None) -> Where:
    return int(entries[0]) if (np.diff(entries) == 1).all() else torch.as_tensor(entries, device=device)
