"""Between a batch `[sequences, width, ...]` and the packed row `[tokens, ...]` that a model's layers see."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor


def upload(values: Any, device: torch.device) -> Tensor:
    """Integers from the host. Unlike `torch.tensor(..., device=)`, it does not wait for the device's queue to empty."""
    return torch.as_tensor(values, dtype=torch.long, device="cpu").to(device, non_blocking=device.type == "cuda")


@dataclass(frozen=True)
class Packing:
    """The first `counts[i]` places of sequence i are real. Packing drops the others, so no layer computes on padding.

    If all counts are equal, nothing here is copied from the host, and so a pass can be captured.
    """

    counts: Sequence[int]
    device: torch.device

    @cached_property
    def width(self) -> int:
        return max(self.counts)

    @cached_property
    def is_ragged(self) -> bool:
        return min(self.counts) < self.width

    @cached_property
    def starts(self) -> Tensor:
        """[sequences + 1]: where each sequence begins in the packed row, and where the last one ends."""
        if self.is_ragged:
            return upload(np.cumsum([0, *self.counts]), self.device)
        return torch.arange(0, (len(self.counts) + 1) * self.width, self.width, device=self.device)

    @cached_property
    def places(self) -> tuple[Tensor, Tensor]:
        """Each [tokens]: a token's sequence, and its place among that sequence's new tokens."""
        if self.is_ragged:
            real = np.arange(self.width) < np.array(self.counts)[:, None]
            sequences, places = upload(np.stack(real.nonzero()), self.device)
            return sequences, places
        tokens = torch.arange(len(self.counts) * self.width, device=self.device)
        return tokens // self.width, tokens % self.width

    @cached_property
    def tokens(self) -> Tensor:
        """[sequences, width]: the packed token at each place. Padding repeats its sequence's last one."""
        return (self.starts[:-1, None] + torch.arange(self.width, device=self.device)).minimum(
            self.starts[1:, None] - 1
        )

    def pack(self, batch: Tensor) -> Tensor:
        return batch[self.places] if self.is_ragged else batch.flatten(0, 1)

    def unpack(self, packed: Tensor) -> Tensor:
        return packed[self.tokens] if self.is_ragged else packed.unflatten(0, (len(self.counts), self.width))
