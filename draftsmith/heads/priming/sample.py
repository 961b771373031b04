"""The examples that a head is primed on, as one rank sees them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Self, TypeVar

from torch import Tensor

from draftsmith.heads.batch import Batch

T = TypeVar("T")

ROWS_AT_ONCE = 2048  # a micro-batch may be one long conversation, too large to hold in fp32


@dataclass(frozen=True)
class Transitions:
    """In a row t, a head reads the token x[t+1] and the target's features at t, and guesses the state f[t+1]."""

    indices: Tensor  # [rows]: t, in the batch
    token: Tensor  # [rows]: x[t]
    next_token: Tensor  # [rows]: x[t+1]
    tapped: Tensor  # [rows, taps * width]
    hidden: Tensor  # fp32 [rows, width]: f[t]
    next_hidden: Tensor  # fp32 [rows, width]: f[t+1]

    @classmethod
    def of(cls, batch: Batch) -> Iterator[Self]:
        """Those with a successor, but for each sequence's first: an attention sink, whose features are outliers.

        An image's positions are left out too, since no token says what follows there.
        """
        is_text = ~(batch.in_image | batch.in_image.roll(1))
        usable = ((batch.positions > 0) & (batch.positions.roll(-1) > 0) & is_text).nonzero()[:, 0]
        labels, hidden, tapped = batch.labels, batch.features.hidden, batch.features.tapped
        for at in usable.split(ROWS_AT_ONCE) if len(usable) else ():
            yield cls(at, labels[at - 1], labels[at], tapped[at], hidden[at].float(), hidden[at + 1].float())


@dataclass(frozen=True)
class Sample:
    """Each pass over it may run the target, so passes are few, and every rank must make the same ones."""

    batches: Callable[[], Iterator[Batch]]  # this rank's share
    token_counts: Tensor  # [vocabulary]: how often each is the `token` of a row, on all ranks
    sum: Callable[[Tensor], Tensor]  # over the ranks, in place

    def parts(self, split: Callable[[Batch], Iterator[T]]) -> Iterator[T]:
        """One pass. A batch is freed before the next one is made."""
        return chain.from_iterable(map(split, self.batches()))
