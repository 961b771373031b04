"""Feeding the corpus to one rank as batches. A thread reads examples and cached features ahead of the device."""

from collections import deque
from collections.abc import Generator, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice

import torch

from draftsmith.data.rows import Example
from draftsmith.distill.store import Store
from draftsmith.heads.base import Drafter
from draftsmith.heads.batch import Batch
from draftsmith.models.model import Features
from draftsmith.train.batches.corpus import Examples
from draftsmith.train.batches.packing import Packer
from draftsmith.train.distributed.ranks import Ranks

# A rank with no example of its own still runs a pass on this one, or the others would wait forever for its gradients.
NOTHING = Example((0, 0), (False, False))
_STEPS_AHEAD = 2


@dataclass(frozen=True)
class PackedRow:
    examples: list[Example]
    cached: Sequence[Features | None] | None = None  # These are the examples' features, if all of them were cached.


@dataclass(frozen=True)
class Step:
    rows: list[PackedRow]  # These are this rank's rows only.
    tokens: int  # This count and the next cover all ranks.
    supervised: int


class Feed:
    def __init__(
        self, examples: Examples, store: Store, drafter: Drafter, ranks: Ranks, row_tokens: int, padded: bool
    ) -> None:
        self.examples, self.store, self.ranks, self.padded = examples, store, ranks, padded
        self.taps, self.anchor_share = drafter.taps, drafter.anchor_share
        self.packer = Packer.of(examples.lengths, examples.supervised, row_tokens, self.anchor_share, padded)

    def rows(self, indices: Sequence[int]) -> list[PackedRow]:
        """Pack the examples into rows, and return this rank's rows."""
        own = self.packer.rows(indices, self.ranks.size)[self.ranks.rank :: self.ranks.size]
        return [PackedRow([self.examples[index] for index in row] or [NOTHING]) for row in own]

    def steps(self, batches: Iterable[Sequence[int]]) -> Generator[Step, None, None]:
        """Yield the steps, prefetching them in a thread. `batches` must be endless. Close the result to stop it."""
        with ThreadPoolExecutor(1, "prefetch") as reader:
            submitted = (reader.submit(self._step, indices) for indices in batches)
            ahead = deque(islice(submitted, _STEPS_AHEAD - 1))
            for latest in submitted:
                ahead.append(latest)
                yield ahead.popleft().result()

    def batch(self, row: PackedRow, seed: int = 0) -> Batch:
        """Pack a row into a batch. Missing features are computed, so ranks that share a target call this together."""
        features = self.store.features(row.examples, self.taps, row.cached)
        return Batch.pack(row.examples, features, self.anchor_share, seed, self.packer.shape if self.padded else None)

    def _step(self, indices: Sequence[int]) -> Step:
        rows = [PackedRow(row.examples, self._cached(row.examples)) for row in self.rows(indices)]
        tokens, supervised = (
            sum(int(counts[at]) for at in indices) for counts in (self.packer.lengths, self.examples.supervised)
        )
        return Step(rows, tokens, supervised)

    def _cached(self, examples: Sequence[Example]) -> list[Features] | None:
        found = [features for features in self.store.cached_features(examples, self.taps) if features is not None]
        if len(found) < len(examples):
            return None  # An earlier step may still cache the others.
        if (device := self.store.target.lm.device).type != "cuda":
            return found
        with torch.cuda.device(device):  # A copy can overlap with kernels only if it reads from pinned memory.
            return [Features(features.hidden.pin_memory(), features.tapped.pin_memory()) for features in found]
