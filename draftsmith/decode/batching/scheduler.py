"""Which sequences run: giving out slots and pages, and sizing the pool."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain, islice

import numpy as np

from draftsmith.decode.batching.blocks import BlockManager, extend_hashes
from draftsmith.decode.batching.compaction import AMPLE, Moves, compact
from draftsmith.decode.batching.window import WindowPages
from draftsmith.decode.sequence import Generation
from draftsmith.models.attention.pool import PAGE, pages_for
from draftsmith.models.model import Features

_HEADROOM = 0.4  # A growing pool adds this fraction of the live tokens as spare capacity.
_SMALL_POOL = 128  # Up to this many pages, the pool is sized at once for the longest possible answers.


@dataclass
class SchedulerCounts:
    looked_up: int = 0  # the prompt tokens that were looked up in the prefix cache
    found: int = 0
    preemptions: int = 0


class Scheduler:
    """First come, first served. When pages run out, cached prefixes lose theirs first, and then the newest running
    sequence, which waits and is later prefilled again.

    `capacity` is either a fixed number of pages, or a function that returns how many a new pool could have. With a
    function, the pool grows with the live tokens.
    """

    def __init__(
        self,
        slots: int,
        lookahead: int,
        capacity: int | Callable[[], int],
        contiguous: bool,
        reuses_prefixes: bool = True,
        window: WindowPages | None = None,
    ) -> None:
        self.window = window
        self.slots, self.capacity, self.contiguous, self.reuses_prefixes = slots, capacity, contiguous, reuses_prefixes
        self.lookahead = lookahead  # the cache entries that a round may write after a sequence's tokens
        self.counts = SchedulerCounts()
        self.reset(1 + capacity if isinstance(capacity, int) else 1)

    def reset(self, pages: int) -> None:
        self.blocks = BlockManager(max(1, pages))
        if self.window:
            self.window.blocks = BlockManager(self.window.blocks.pages)
        self.running: list[Generation] = []  # the oldest first
        self.prefilling: dict[Generation, None] = {}  # those of them that have tokens left to prefill
        self.waiting: deque[Generation] = deque()
        self._changed: dict[Generation, None] = {}  # the sequences whose block table on the device is out of date

    @property
    def fragmentation(self) -> float:
        """The share of the running sequences' pages that do not follow the one before them."""
        gaps = [np.diff(generation.pages) != 1 for generation in self.running]
        return float(sum(map(np.sum, gaps)) / max(1, sum(map(len, gaps))))

    def schedule(self) -> list[Generation]:
        """Make room for one more step of everything that runs, and then start what else fits.

        Returns a sequence that has failed because it does not fit even alone, if there is one.
        """
        while not self._reserve():
            self.requeue(self.running[-1])
            self.counts.preemptions += 1
        while self.waiting and len(self.running) < self.slots and self._start(self.waiting[0]):
            self.waiting.popleft()
        if self.running or not self.waiting:
            return []
        (alone := self.waiting.popleft()).fail(
            f"The KV cache of {len(alone.tokens):,} tokens does not fit in the free memory. Shorten the prompt or the "
            "answer, or free some memory."
        )
        return [alone]

    def take_changes(self) -> tuple[Moves, list[Generation]]:
        """Returns the pages to move, and the sequences whose block table on the device must be rewritten."""
        changed, self._changed = list(self._changed), {}
        for generation in changed:
            if self.window:
                self.window.follow(generation, self._hashes(generation), self.blocks.pages)
        moves, moved = compact(self.blocks, changed, self.running) if changed and self.contiguous else ({}, changed)
        return moves, list(moved)

    def end_prefill(self, generation: Generation) -> None:
        del self.prefilling[generation]
        self._publish(generation)

    def requeue(self, generation: Generation) -> None:
        """Take a running sequence's slot and pages. It is the next to start, with a prefill of what is not cached."""
        self.remove(generation)
        self.waiting.appendleft(generation)

    def remove(self, generation: Generation) -> None:
        if generation in self.running:
            if generation.error:  # Its keys may not be finite, so no other prompt may reuse them.
                self.blocks.forget(generation.pages)
            elif generation not in self.prefilling:
                self._publish(generation)
            self.blocks.release(generation.pages)
            if self.window:
                self.window.release(generation, len(generation.draft_pages))
            self.running.remove(generation)
            generation.pages, generation.draft_pages = [], []
        elif generation in self.waiting:
            self.waiting.remove(generation)
        self.prefilling.pop(generation, None)
        self._changed.pop(generation, None)

    def _hashes(self, generation: Generation) -> list[bytes]:
        return extend_hashes(generation.hashes, generation.tokens) if self.reuses_prefixes else []

    def _publish(self, generation: Generation) -> None:
        hashes = self._hashes(generation)[: generation.draft_cache_length // PAGE]
        self.blocks.publish(generation.pages, hashes, generation.features or None)
        if self.window:
            self.window.publish(generation, hashes)

    def _start(self, generation: Generation) -> bool:
        # A preempted sequence's newest token is not prefilled, because its next round computes it.
        generation.to_prefill = len(generation.tokens) - bool(generation.sources)
        hashes = self._hashes(generation)[: (generation.to_prefill - 1) // PAGE]
        pages, features = self.blocks.find(hashes, generation.request.keep_features)
        # If another prompt is now prefilling the first uncached page, waiting for it is cheaper than computing it too.
        missing = hashes[len(pages) : len(pages) + 1]
        if missing and any(other.hashes[len(pages) : len(pages) + 1] == missing for other in self.prefilling):
            return False
        if self.window:
            pages = pages[: self.window.reusable(generation, hashes[: len(pages)])]
        generation.slot = min(set(range(len(self.running) + 1)) - {other.slot for other in self.running})
        generation.pages = pages
        self.blocks.hold(pages)
        self.running.append(generation)
        cached = len(pages) * PAGE
        if not self._reserve():
            self.blocks.release(self.running.pop().pages)
            generation.pages = []
            return False
        if self.window:
            self.window.start(generation, hashes[: cached // PAGE])
        generation.prefilled = generation.draft_cache_length = cached
        generation.features = [Features.join(features)[:cached]] if features else []
        self.prefilling[generation] = self._changed[generation] = None
        if not generation.sources:
            generation.cached = cached
            self.counts.looked_up += len(generation.tokens)
            self.counts.found += cached
        return True

    def _reserve(self) -> bool:
        """Give every running sequence the pages for one more round. If there are too few, allocate none at all."""
        lacking = {
            generation: count
            for generation in self.running
            if (count := pages_for(len(generation.tokens) + self.lookahead) - len(generation.pages)) > 0
        }
        if not lacking:
            return True
        count = sum(lacking.values())
        if not isinstance(self.capacity, int):
            self._size_pool(count, self.capacity)
        if self.blocks.held + count > self.blocks.pages:
            return False
        pages = iter(self.blocks.allocate(count))
        for generation, count in lacking.items():
            generation.pages += islice(pages, count)
            self._changed[generation] = None
        return True

    def _size_pool(self, lacking: int, affordable: Callable[[], int]) -> None:
        # Contiguous sequences have their own copies of shared pages, and need gaps to grow into.
        held = 1 + sum(len(generation.pages) for generation in self.running) if self.contiguous else self.blocks.held
        if (needed := held + lacking) <= self.blocks.pages * (AMPLE if self.contiguous else 1):
            return
        next_up = islice(dict.fromkeys(chain(self.running, islice(self.waiting, self.slots))), self.slots)
        most, limit = 1 + sum(pages_for(generation.end + self.lookahead) for generation in next_up), affordable()
        live = min(needed, sum(pages_for(len(generation.tokens)) for generation in self.running))
        # Growing invalidates the captured graphs, so it leaves room for many rounds.
        headroom = max(int(_HEADROOM * live), len(self.running))
        wanted = min(max(int(needed / AMPLE) + headroom, _SMALL_POOL), int(max(needed, most) / AMPLE) + 1)
        # Growing needs the old and the new pool at once, so a pool that may need most of the memory takes it now.
        if most > limit // 2:
            wanted = max(wanted, most)
        if min(wanted, limit) > self.blocks.pages:
            self.blocks.grow(min(wanted, limit))
