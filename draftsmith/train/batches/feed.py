"""From the corpus to one rank's batches. A thread reads examples and cached features ahead of the device."""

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

# A rank with no example of its own still runs a pass, or the others would wait for its gradients for ever.
NOTHING = Example((0, 0), (False, False))
_STEPS_AHEAD = 2


@dataclass(frozen=True)
class PackedRow:
    examples: list[Example]
    cached: Sequence[Features | None] | None = None  # their features, if the cache had them all


@dataclass(frozen=True)
class Step:
    rows: list[PackedRow]  # this rank's
    tokens: int  # of all ranks
    supervised: int


class Feed:
    def __init__(
        self, examples: Examples, store: Store, drafter: Drafter, ranks: Ranks, row_tokens: int, padded: bool
    ) -> None:
        self.examples, self.store, self.ranks, self.padded = examples, store, ranks, padded
        self.taps, self.anchor_share = drafter.taps, drafter.anchor_share
        self.packer = Packer.of(examples.lengths, examples.supervised, row_tokens, self.anchor_share, padded)

    def rows(self, indices: Sequence[int]) -> list[PackedRow]:
        """This rank's share of these examples."""
        own = self.packer.rows(indices, self.ranks.size)[self.ranks.rank :: self.ranks.size]
        return [PackedRow([self.examples[index] for index in row] or [NOTHING]) for row in own]

    def steps(self, batches: Iterable[Sequence[int]]) -> Generator[Step, None, None]:
        """`batches` must not end. Close the result, to end the thread."""
        with ThreadPoolExecutor(1, "prefetch") as reader:
            submitted = (reader.submit(self._step, indices) for indices in batches)
            ahead = deque(islice(submitted, _STEPS_AHEAD - 1))
            for latest in submitted:
                ahead.append(latest)
                yield ahead.popleft().result()

    def batch(self, row: PackedRow, seed: int = 0) -> Batch:
        """It computes what features are missing, which the ranks that share a target do together."""
        features = self.store.features(row.examples, self.taps, row.cached)
        return Batch.pack(row.examples, features, self.anchor_share, seed, self.packer.shape if self.padded else None)

    def _step(self, indices: Sequence[int]) -> Step:
        rows = [PackedRow(row.examples, self._cached(row.examples)) for row in self.rows(indices)]
        tokens, supervised = (
            sum(int(each[at]) for at in indices) for each in (self.packer.lengths, self.examples.supervised)
        )
        return Step(rows, tokens, supervised)

    def _cached(self, examples: Sequence[Example]) -> list[Features] | None:
        found = [each for each in self.store.cached_features(examples, self.taps) if each is not None]
        if len(found) < len(examples):
            return None  # an earlier step may yet store the others
        if (device := self.store.target.lm.device).type != "cuda":
            return found
        with torch.cuda.device(device):  # only from pinned memory can a copy run beside the kernels
            return [Features(each.hidden.pin_memory(), each.tapped.pin_memory()) for each in found]
