"""Feeding the corpus to one rank as batches. Threads get examples and features ready ahead of the device."""

import time
from collections import deque
from collections.abc import Generator, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from itertools import islice

import torch

from draftsmith.data.rows import Example
from draftsmith.distill.store import Store
from draftsmith.errors import TeacherLost
from draftsmith.heads.base import Drafter
from draftsmith.heads.batch import Batch
from draftsmith.models.model import Features
from draftsmith.train.batches.corpus import Examples
from draftsmith.train.batches.packing import Packer
from draftsmith.train.batches.reach import within_reach
from draftsmith.train.distributed.ranks import Ranks

# A rank with no example of its own still runs a pass on this one, or the others would wait forever for its gradients.
NOTHING = Example((0, 0), (False, False))
# This many steps are prepared at once, which bounds the memory and the shared folder's files. Servers need more than
# one, or they would stand idle while a step's files are read.
_STEPS_AHEAD, REMOTE_STEPS_AHEAD = 1, 3
_NOTICEABLE_WAIT = 0.1  # This is a share of the training time.


@dataclass(frozen=True)
class PackedRow:
    examples: list[Example]
    cached: Sequence[Features | None] | None = None  # These are the examples' features, if all of them are ready.


@dataclass(frozen=True)
class Step:
    rows: list[PackedRow]  # These are this rank's rows only.
    tokens: int  # This count and the next cover all ranks.
    supervised: int
    is_fetched: bool = False  # Some of its features came from a remote teacher.


class Feed:
    def __init__(
        self, examples: Examples, store: Store, drafter: Drafter, ranks: Ranks, row_tokens: int, padded: bool
    ) -> None:
        self.examples, self.store, self.ranks, self.padded = examples, store, ranks, padded
        self.taps, self.anchor_share = drafter.taps, drafter.anchor_share
        self.reach = drafter.reach
        self.packer = Packer.of(examples.lengths, examples.supervised, row_tokens, self.anchor_share, padded)
        self._waited = self._worked = 0.0  # These are the seconds spent waiting for a remote teacher, and on steps.

    def rows(self, indices: Sequence[int]) -> list[PackedRow]:
        """Pack the examples into rows, and return this rank's rows."""
        own = self.packer.rows(indices, self.ranks.size)[self.ranks.rank :: self.ranks.size]
        return [PackedRow([self.examples[index] for index in row] or [NOTHING]) for row in own]

    def steps(self, batches: Iterable[Sequence[int]]) -> Generator[Step, None, None]:
        """Yield the steps, prefetching them in threads. `batches` must be endless. Close the result to stop it."""
        is_remote = self.store.teacher.is_remote
        readers = ThreadPoolExecutor(depth := REMOTE_STEPS_AHEAD if is_remote else _STEPS_AHEAD, "prefetch")
        try:
            submitted = (readers.submit(self._step, indices) for indices in batches)
            ahead = deque(islice(submitted, depth))
            for latest in submitted:
                ahead.append(latest)
                asked = time.monotonic()
                with self._waiting():
                    step = ahead.popleft().result()
                self._waited += ((ready := time.monotonic()) - asked) * step.is_fetched
                yield step
                self._worked += time.monotonic() - ready
        finally:
            # A thread that waits for a server ends when the teacher is closed.
            readers.shutdown(wait=not is_remote, cancel_futures=True)

    def batch(self, row: PackedRow, seed: int = 0) -> Batch:
        """Pack a row into a batch. Missing features are computed, so all ranks call this together."""

        def get() -> Features:
            return self.store.features(row.examples, self.taps, row.cached)

        # If one rank has lost its teacher, all must stop here, before the others wait for its gradients.
        with self._waiting():
            features = self.ranks.together(get) if self.store.teacher.is_remote else get()
        examples = [self.store.supervised(example) for example in row.examples]
        if self.reach and not self.padded:  # A padded row takes the same time however little it holds.
            examples, features = within_reach(examples, features, self.reach)
        return Batch.pack(examples, features, self.anchor_share, seed, self.packer.shape if self.padded else None)

    def bottleneck(self) -> str | None:
        """Say which side has limited the steps so far, if the teacher runs beside the trainer."""
        if not (self.store.teacher.is_remote and self._worked):
            return None
        share = self._waited / (self._waited + self._worked)
        waited = f"training has waited for hidden states for {share:.0%} of its time"
        if share < _NOTICEABLE_WAIT:
            return f"The trainer is the bottleneck: {waited}."
        return f"The teacher is the bottleneck: {waited}. More servers, or room to cache the features, would help."

    def _waiting(self) -> AbstractContextManager[None]:
        return self.ranks.watchdog.excused() if self.store.teacher.is_remote else nullcontext()

    def _step(self, indices: Sequence[int]) -> Step:
        rows = self.rows(indices)
        examples = [example for row in rows for example in row.examples]
        found: Sequence[Features | None] = self.store.cached_features(examples, self.taps)
        if is_fetched := self.store.teacher.is_remote and any(features is None for features in found):
            with suppress(TeacherLost):  # `batch` asks again, at a point where all ranks can stop together.
                found = self.store.completed(examples, self.taps, found)
        in_order = iter(found)
        rows = [PackedRow(row.examples, self._ready(list(islice(in_order, len(row.examples))))) for row in rows]
        tokens, supervised = (
            sum(int(counts[at]) for at in indices) for counts in (self.packer.lengths, self.examples.supervised)
        )
        return Step(rows, tokens, supervised, is_fetched)

    def _ready(self, of_row: Sequence[Features | None]) -> list[Features] | None:
        found = [features for features in of_row if features is not None]
        if len(found) < len(of_row):
            return None  # An earlier step may still cache the others.
        if (device := self.store.target.lm.device).type != "cuda":
            return found
        with torch.cuda.device(device):  # A copy can overlap with kernels only if it reads from pinned memory.
            return [Features(features.hidden.pin_memory(), features.tapped.pin_memory()) for features in found]
