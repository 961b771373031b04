"""Computing a shared start of several prompts once, such as a system prompt or a conversation's earlier turns."""

from collections.abc import Sequence

from draftsmith.data.rows import shared_length
from draftsmith.decode.sequence import Generation
from draftsmith.target.cache import KVCache
from draftsmith.target.model import Features

_WORTH_WAITING = 16  # tokens


class Prefixes:
    """Remembers whose tokens each slot of the cache holds, also after that sequence has ended."""

    def __init__(self, cache: KVCache) -> None:
        self.cache = cache
        # By slot, the sequence's own lists of tokens and features, which grow with it.
        self._held: dict[int, tuple[list[int], list[Features]]] = {}

    def best(self, generation: Generation) -> tuple[int, int]:
        """The length of the longest start of this prompt that is cached, and the slot that holds it."""
        prompt = generation.tokens[:-1]  # the last token is always read, for its logits
        found = (
            (min(shared_length(prompt, tokens), self.cache.committed[slot]), slot)
            for slot, (tokens, features) in self._held.items()
            if features or not generation.keeps_features
        )
        return max(found, default=(0, 0))

    def should_wait(self, generation: Generation, cached: int, admitted: Sequence[Generation]) -> bool:
        """Whether a prompt that is about to be read shares much more with this one than the cache does."""
        return any(shared_length(generation.tokens[:-1], each.tokens) >= cached + _WORTH_WAITING for each in admitted)

    def inherit(self, generation: Generation, length: int, source: int) -> None:
        """Give the sequence's slot the first `length` entries of the slot `source`, with their features."""
        if length and generation.keeps_features:
            generation.features = [Features.join(self._held[source][1])[:length]]
        self.cache.copy_prefix(source, generation.slot, length)
        self._held[generation.slot] = generation.tokens, generation.features
