"""The KV cache: one preallocated slot per sequence, holding committed tokens and then a tree of tentative ones."""

from collections.abc import Sequence

import torch
from torch import Tensor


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
        if any(entry != place for place, entry in enumerate(path)):
            sources = torch.tensor(path, device=self._tensors[0].device) + base
            for tensor in self._tensors:
                tensor[slot, :, base : base + len(path)] = tensor[slot].index_select(1, sources.to(tensor.device))
        self.committed[slot] += len(path)
        self.tentative[slot] = []

    def write(
        self,
        layer: int,
        slots: Tensor,  # [tokens]
        places: Tensor,  # [tokens]
        key: Tensor,  # [kv heads, tokens, head size]
        value: Tensor,  # [kv heads, tokens, head size]
    ) -> None:
        if 2 * layer == len(self._tensors):
            for new in key, value:
                self._tensors.append(new.new_zeros(len(self.committed), new.shape[0], self._capacity, new.shape[2]))
        slots, places = slots.to(key.device), places.to(key.device)
        self._tensors[2 * layer][slots, :, places] = key.transpose(0, 1)
        self._tensors[2 * layer + 1][slots, :, places] = value.transpose(0, 1)

    def read(self, layer: int, slots: slice, length: int) -> tuple[Tensor, Tensor]:
        """Views of the keys and the values, each [slots, kv heads, length, head size]."""
        return self._tensors[2 * layer][slots, :, :length], self._tensors[2 * layer + 1][slots, :, :length]
