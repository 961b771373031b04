"""Which sequences run: giving out slots, and keeping their pages within the budget."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from draftsmith.decode.prefixes import Prefixes
from draftsmith.decode.sequence import Generation
from draftsmith.models.cache import KVCache
from draftsmith.models.pages import pages_for

_ENDED_WITHIN_A_BUDGET = 256  # each is compared with every new prompt


@dataclass(frozen=True)
class Budget:
    """Without one, the caches grow on demand and a prompt is read in one step."""

    pages: int  # of each cache
    prefill_tokens: int  # read between two rounds


@dataclass
class Tally:
    looked_up: int = 0  # tokens of prompts
    found: int = 0
    preemptions: int = 0


class Scheduler:
    """First come, first served. When pages run out, ended sequences lose theirs first, and then the newest running one,
    which waits and later reads its tokens again."""

    def __init__(self, caches: Sequence[KVCache], slots: int, draft_room: int, budget: Budget | None) -> None:
        self.caches, self.slots, self.budget = caches, slots, budget
        self.draft_room = draft_room  # entries that a round may add to a sequence
        self.prefixes = Prefixes(caches, slots, _ENDED_WITHIN_A_BUDGET if budget else slots)
        self.running: list[Generation] = []  # the oldest first
        self.reading: list[Generation] = []  # those of them that have tokens left to read
        self.waiting: deque[Generation] = deque()
        self.tally = Tally()
        if budget:
            for cache in caches:
                cache.bound(budget.pages)

    @property
    def fragmentation(self) -> float:
        """The share of the running sequences' pages that do not follow the one before them."""
        tables = [self.caches[0].pages.places(each.slot) for each in self.running]
        gaps = [table[index] != table[index - 1] + 1 for table in tables for index in range(1, len(table))]
        return sum(gaps) / max(1, len(gaps))

    def schedule(self) -> None:
        """Make room for one more step of everything that runs, and then start what else fits."""
        while not self._make_room() and self.budget:
            self.waiting.appendleft(newest := self.running[-1])
            self.remove(newest)
            self.tally.preemptions += 1
        while self.waiting and len(self.running) < self.slots and self._start(self.waiting[0]):
            self.waiting.popleft()

    def remove(self, generation: Generation) -> None:
        if generation in self.running:
            self.prefixes.keep(generation.slot)
            self.running.remove(generation)
        elif generation in self.waiting:
            self.waiting.remove(generation)
        if generation in self.reading:
            self.reading.remove(generation)

    def _start(self, generation: Generation) -> bool:
        generation.slot = min(set(range(self.slots)) - {each.slot for each in self.running})
        if self.prefixes.should_wait(generation, self.prefixes.best(generation), self.reading):
            return False
        # The last page of a prefix is copied. Making room for that may evict the prefix itself.
        if self.budget and not self._make_room(extra=1):
            return False
        self.prefixes.inherit(generation, prefix := self.prefixes.best(generation))
        self.running.append(generation)
        if not self._make_room() and self.budget:
            self.prefixes.forget(self.running.pop().slot)
            return False
        self._stop_borrowing(generation.slot)
        self.reading.append(generation)
        if not generation.sources:
            generation.cached = prefix.length
            self.tally.looked_up += len(generation.tokens)
            self.tally.found += prefix.length
        return True

    def _stop_borrowing(self, slot: int) -> None:
        """Pages shared with a running sequence are gathered in every pass, so they are copied if memory is ample."""
        borrowed = [cache.pages.borrowed(slot) for cache in self.caches]
        extra = max(map(len, borrowed))
        used = len(self.prefixes.running_pages(self.caches[0])) + extra
        if not self.budget or (used <= self.budget.pages // 2 and self._make_room(extra)):
            for cache, pages in zip(self.caches, borrowed, strict=True):
                cache.separate(slot, pages)

    def _make_room(self, extra: int = 0) -> bool:
        for cache in self.caches:
            needed = extra + sum(
                max(0, pages_for(len(each.tokens) + self.draft_room) - len(cache.pages.tables[each.slot]))
                for each in self.running
            )
            if self.budget and needed > len(cache.pages.free) and not self._could_free(cache, needed):
                return False
            while len(cache.pages.free) < needed:
                if not self.prefixes.evict():
                    return False
        return True

    def _could_free(self, cache: KVCache, pages: int) -> bool:
        """So that no prefix is evicted in vain."""
        return pages <= len(cache.pages) - len(self.prefixes.running_pages(cache))
