"""The KV cache: one preallocated slot per sequence, holding committed tokens and then a tree of tentative ones."""

from collections.abc import Sequence

import torch
from torch import Tensor

# Each new token's slot and place; or, if they are all one sequence's, its slot and their first place.
Where = tuple[Tensor, Tensor] | tuple[int, int]


class KVCache:
    """Keys and values of up to `slots` sequences.

    Tensors take their shape, dtype and device from what each layer first writes, so nothing here depends on the
    model's family or on where its layers live.
    """

    def __init__(self, slots: int) -> None:
        self.committed = [0] * slots
        # The parent of each tentative entry among the slot's tentative entries; -1 is the last committed token.
        self.tentative: list[list[int]] = [[] for _ in range(slots)]
        self._capacity = 0
        self._tensors: list[Tensor] = []  # keys, values, keys, ...; each [slots, kv heads, capacity, head size]

    def reserve(self, length: int) -> None:
        """Make room for `length` entries in every slot."""
        if length > self._capacity:
            extra = max(length, self._capacity * 3 // 2) - self._capacity
            self._capacity += extra
            for index, tensor in enumerate(self._tensors):
                self._tensors[index] = torch.nn.functional.pad(tensor, (0, 0, 0, extra))

    def truncate(self, slot: int, length: int) -> None:
        """Keep the first `length` committed entries, and nothing else."""
        self.committed[slot] = length
        self.tentative[slot] = []

    def commit(self, slot: int, path: Sequence[int]) -> None:
        """Keep the tentative entries on `path` and drop the others. An empty path is a rollback."""
        base = self.committed[slot]
        if self._tensors and any(entry != place for place, entry in enumerate(path)):
            sources = torch.tensor(path, device=self._tensors[0].device) + base
            for tensor in self._tensors:
                tensor[slot, :, base : base + len(path)] = tensor[slot].index_select(1, sources.to(tensor.device))
        self.committed[slot] += len(path)
        self.tentative[slot] = []

    def copy_prefix(self, source: int, slot: int, length: int) -> None:
        """Make `slot` hold the first `length` entries of `source`, and nothing else."""
        if length and source != slot:
            for tensor in self._tensors:
                tensor[slot, :, :length] = tensor[source, :, :length]
        self.truncate(slot, length)

    def write(self, layer: int, where: Where, key: Tensor, value: Tensor) -> None:
        """Keys and values are [1, kv heads, tokens, head size]."""
        if 2 * layer == len(self._tensors):
            for new in key, value:
                self._tensors.append(new.new_zeros(len(self.committed), new.shape[1], self._capacity, new.shape[3]))
        slots, places = where
        for index, new in enumerate((key, value), start=2 * layer):
            if isinstance(slots, Tensor) and isinstance(places, Tensor):
                self._tensors[index][slots.to(new.device), :, places.to(new.device)] = new[0].transpose(0, 1)
            else:
                self._view(index, int(slots), 1, int(places), new.shape[2]).copy_(new)

    def read(self, layer: int, slots: slice, length: int) -> tuple[Tensor, Tensor]:
        """Views of the keys and the values, each [slots, kv heads, length, head size]."""
        first, count = slots.start, slots.stop - slots.start
        return self._view(2 * layer, first, count, 0, length), self._view(2 * layer + 1, first, count, 0, length)

    def _view(self, index: int, slot: int, slots: int, start: int, length: int) -> Tensor:
        """tensor[slot : slot + slots, :, start : start + length] in one operation, since every layer needs four."""
        tensor = self._tensors[index]
        (_, heads, _, size), strides = tensor.shape, tensor.stride()
        return tensor.as_strided((slots, heads, length, size), strides, slot * strides[0] + start * strides[2])
