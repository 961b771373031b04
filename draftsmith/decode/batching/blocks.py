"""The block manager: who holds which page, and which pages hold a prefix that a later prompt may reuse.

A full page is identified by a hash of its tokens and all earlier ones. It stays cached after its last holder has
released it, until the page is needed for something else. The least recently used page is evicted first.
"""

import hashlib
from array import array
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from draftsmith.models.attention.pool import NULL_PAGE, PAGE
from draftsmith.models.model import Features


def extend_hashes(hashes: list[bytes], tokens: Sequence[int]) -> list[bytes]:
    """Append the hashes of the pages that have become full.

    A hash also covers the token after its page, since a head's last entry depends on that. As a result, a prompt's last
    token is never cached, and the prefill always computes its logits.
    """
    for start in range(len(hashes) * PAGE, len(tokens) - PAGE, PAGE):
        content = (hashes[-1] if hashes else b"") + array("q", tokens[start : start + PAGE + 1]).tobytes()
        hashes.append(hashlib.blake2b(content, digest_size=16).digest())
    return hashes


@dataclass(frozen=True, slots=True)
class _Cached:
    hash: bytes
    features: list[Features] | None  # those of the page's whole sequence, if its request kept them


class BlockManager:
    """Bookkeeping only: the engine moves the contents. `pages` counts the null page, which is never handed out."""

    def __init__(self, pages: int = 1) -> None:
        self.holders = np.zeros(pages, np.int64)
        self.holders[NULL_PAGE] = 1
        self.last_used = np.zeros(pages, np.int64)  # 0 for a page that caches nothing
        self.cached: dict[int, _Cached] = {}
        self.by_hash: dict[bytes, int] = {}
        self._clock = 0

    @property
    def pages(self) -> int:
        return len(self.holders)

    @property
    def held(self) -> int:
        return int(np.count_nonzero(self.holders))

    def grow(self, pages: int) -> None:
        self.holders, self.last_used = (
            np.pad(values, (0, pages - self.pages)) for values in (self.holders, self.last_used)
        )

    def allocate(self, count: int) -> list[int]:
        """Take empty pages in ascending order, and then evict the least recently used cached ones."""
        (free,) = (self.holders == 0).nonzero()
        order = self.last_used[free] * self.pages + free
        pages = (np.sort(np.partition(order, count - 1)[:count]) % self.pages).tolist()
        self.forget(pages)
        self.hold(pages)
        return pages

    def hold(self, pages: Sequence[int]) -> None:
        self.holders[list(pages)] += 1

    def release(self, pages: Sequence[int]) -> None:
        """Later pages are marked for eviction first, because they cannot be found without the earlier ones."""
        self.holders[list(pages)] -= 1
        for page in reversed(pages):
            if page in self.cached:
                self.last_used[page] = self._clock = self._clock + 1

    def find(self, hashes: Sequence[bytes], with_features: bool) -> tuple[list[int], list[Features]]:
        """The pages of the longest cached prefix, and its features if they are wanted."""
        pages = []
        for page_hash in hashes:
            if (page := self.by_hash.get(page_hash)) is None:
                break
            pages.append(page)
        while with_features and pages:
            if features := self.cached[pages[-1]].features:
                return pages, features
            pages.pop()
        return pages, []

    def publish(self, pages: Sequence[int], hashes: Sequence[bytes], features: list[Features] | None) -> None:
        """Cache the first of `pages` under `hashes`. If a hash is already cached, its existing page is kept."""
        for page, page_hash in zip(pages, hashes, strict=False):
            page = self.by_hash.setdefault(page_hash, page)
            if features or page not in self.cached:
                self.cached[page] = _Cached(page_hash, features)
            self.last_used[page] = self._clock = self._clock + 1

    def forget(self, pages: Sequence[int]) -> None:
        self.last_used[list(pages)] = 0
        for page in pages:
            if cached := self.cached.pop(page, None):
                del self.by_hash[cached.hash]

    def rename(self, origins: Sequence[int], places: Sequence[int]) -> None:
        """Record that the contents of the pages `origins` have moved to `places`, replacing what was cached there."""
        moving = [(self.cached.get(page), self.last_used[page]) for page in origins]
        self.forget([*origins, *places])
        for page, (cached, last_used) in zip(places, moving, strict=True):
            if cached:
                self.cached[page], self.by_hash[cached.hash], self.last_used[page] = cached, page, last_used
