"""Computing a shared start of several prompts once, such as a system prompt or a conversation's earlier turns."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count

from draftsmith.data.rows import shared_length
from draftsmith.decode.sequence import Generation
from draftsmith.models.cache import KVCache
from draftsmith.models.model import Features

_WORTH_WAITING = 16  # tokens


@dataclass(frozen=True, slots=True)
class Prefix:
    length: int
    owner: int


class Prefixes:
    """Whose tokens the caches hold: the running sequences', and those of up to `most` that have ended.

    The target's cache and the drafter's go together, so a prefix is read by neither again.
    """

    def __init__(self, caches: Sequence[KVCache], slots: int, most: int) -> None:
        self.caches, self.most = caches, most
        # By owner, the sequence's own lists of tokens and features, which grow with it.
        self._running: dict[int, tuple[list[int], list[Features]]] = {}
        self._ended: dict[int, tuple[list[int], list[Features]]] = {}  # the least recently used first
        self._owners = count(slots)

    def best(self, generation: Generation) -> Prefix:
        """The longest cached start of the sequence's tokens, which now counts as recently used."""
        best, wanted = Prefix(0, generation.slot), generation.tokens[: generation.to_read]
        for owner, (tokens, features) in (*self._ended.items(), *self._running.items()):
            # One token fewer: the last is read for its logits, and a head's entry depends on the token after it.
            length = min(shared_length(wanted, tokens) - 1, *(each.committed[owner] for each in self.caches))
            if length > best.length and (features or not generation.request.keep_features):
                best = Prefix(length, owner)
        if best.owner in self._ended:
            self._ended[best.owner] = self._ended.pop(best.owner)
        return best

    def running_pages(self, cache: KVCache) -> set[int]:
        return set().union(*(cache.pages.tables[slot] for slot in self._running))

    def ended_pages(self, cache: KVCache) -> set[int]:
        return set().union(*(cache.pages.tables[owner] for owner in self._ended))

    def should_wait(self, generation: Generation, cached: Prefix, reading: Sequence[Generation]) -> bool:
        """Whether a prompt that is being read shares much more with this one than the caches do."""
        return any(shared_length(generation.tokens, each.tokens) > cached.length + _WORTH_WAITING for each in reading)

    def inherit(self, generation: Generation, prefix: Prefix) -> None:
        """Start the sequence's slot with the prefix's pages and features."""
        generation.features = []
        if prefix.length:
            if generation.request.keep_features:
                generation.features = [Features.join((self._ended | self._running)[prefix.owner][1])[: prefix.length]]
            for cache in self.caches:
                cache.share(prefix.owner, generation.slot, prefix.length)
        self._running[generation.slot] = generation.tokens, generation.features

    def keep(self, slot: int) -> None:
        """Empty the slot, and keep its pages until they are needed."""
        owner = next(self._owners)
        self._ended[owner] = self._running.pop(slot)
        for cache in self.caches:
            cache.hand_over(slot, owner)
        if len(self._ended) > self.most:
            self.evict()

    def forget(self, slot: int) -> None:
        del self._running[slot]
        for cache in self.caches:
            cache.release(slot)

    def evict(self) -> bool:
        """Forget the least recently used of the ended sequences, if there is one."""
        if not self._ended:
            return False
        del self._ended[owner := next(iter(self._ended))]
        for cache in self.caches:
            cache.release(owner)
        return True
