"""The pages of a windowed drafter's KV cache, which holds only the end of each sequence.

Any other drafter shares the target's block table. This one has a table of its own, in which the pages that have left
its window are null. They stay cached like the target's, so the next turn of a conversation still reuses its prefix.
"""

from collections.abc import Sequence

from draftsmith.decode.batching.blocks import BlockManager
from draftsmith.decode.sequence import Generation
from draftsmith.models.attention.pool import NULL_PAGE, PAGE, pages_for

_ROOM = 2  # The pool has this many times the pages that the running sequences can need. The rest caches prefixes.


class WindowPages:
    """`slack` is the most positions that a sequence can have beyond those that the drafter has read."""

    def __init__(self, window: int, reach: int, slots: int, slack: int) -> None:
        self.window, self.reach, self.blocks = window, reach, BlockManager()
        self.most_pages = 1 + _ROOM * slots * (pages_for(reach + slack) + 2)

    def reusable(self, generation: Generation, hashes: Sequence[bytes]) -> int:
        """Of the pages that the target has cached under `hashes`, return how many can be skipped in the prefill."""
        first = self._first_reused(generation, hashes)
        is_whole = len(self.blocks.find(hashes[first:], False)[0]) == len(hashes[first:])
        return len(hashes) if is_whole else self._first_read(generation)

    def start(self, generation: Generation, hashes: Sequence[bytes]) -> None:
        """Begin a sequence that reuses the pages with these hashes."""
        first = self._first_reused(generation, hashes)
        self.blocks.hold(found := self.blocks.find(hashes[first:], False)[0])
        generation.draft_pages, generation.draft_start = [NULL_PAGE] * first + found, first * PAGE

    def follow(self, generation: Generation, hashes: Sequence[bytes], target_pages: int) -> None:
        """Let go of the pages that have left the window, and take one for each that the target has gained."""
        if (left := (generation.draft_cache_length - self.window) // PAGE) > 0:
            self.publish(generation, hashes[:left])
            self.release(generation, left)
        if (count := len(generation.pages) - len(generation.draft_pages)) > 0:
            self.blocks.grow(max(self.blocks.pages, self.blocks.held + count, min(target_pages, self.most_pages)))
            generation.draft_pages += self.blocks.allocate(count)

    def publish(self, generation: Generation, hashes: Sequence[bytes]) -> None:
        """Cache the pages with these hashes. Near the place where the drafter began, deeper layers' keys are wrong."""
        exact = generation.draft_start and pages_for(generation.draft_start + self.reach - self.window)
        if places := [at for at in range(exact, len(hashes)) if generation.draft_pages[at] != NULL_PAGE]:
            self.blocks.publish([generation.draft_pages[at] for at in places], [hashes[at] for at in places], None)

    def release(self, generation: Generation, count: int) -> None:
        """Let go of a sequence's first `count` pages."""
        pages = generation.draft_pages[:count]
        if held := [page for page in pages if page != NULL_PAGE]:
            if generation.error:  # Its keys may not be finite.
                self.blocks.forget(held)
            self.blocks.release(held)
        generation.draft_pages[:count] = [NULL_PAGE] * len(pages)

    def _first_read(self, generation: Generation) -> int:
        """Return the first page on which the sequence's first draft depends."""
        return max(0, generation.to_prefill - self.reach) // PAGE

    def _first_reused(self, generation: Generation, hashes: Sequence[bytes]) -> int:
        return max(self._first_read(generation), (len(hashes) * PAGE - self.window) // PAGE)
