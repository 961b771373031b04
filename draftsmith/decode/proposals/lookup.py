"""Prompt lookup: what followed an earlier occurrence of the last few tokens may well follow again.

Matches are found on the host, and enter the round as a few scored chains from the root.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from draftsmith.decode.proposals.calibration import FIRST_LOOKUP_KIND
from draftsmith.decode.tree import SUREST

CONTINUATIONS = 3
_OCCURRENCES = 8  # the most recent ones are compared
_LONGEST_EVIDENCE = 24

# By the tokens that a copy has matched: the chance that it goes on for one more (0.17, 0.41, 0.55, 0.63, ...), and the
# kind of that claim.
_MATCHED = np.arange(_LONGEST_EVIDENCE + 1)
_CLAIMS = np.maximum(0, (_MATCHED - 0.6) / (_MATCHED + 1.4))
_KINDS = np.array([length and FIRST_LOOKUP_KIND + length.bit_length() - 1 for length in _MATCHED.tolist()])


class Match(NamedTuple):
    length: int
    start: int  # of its continuation

    def chance(self, ratios: np.ndarray) -> float:
        """That its first token is right."""
        return min(float(_CLAIMS[self.length] * ratios[_KINDS[self.length]]), SUREST)


class PromptLookup:
    """An index of the n-grams of a list of tokens, which may grow."""

    def __init__(self, tokens: Sequence[int], shortest: int, longest: int) -> None:
        self.tokens, self.sizes = tokens, range(longest, shortest - 1, -1)
        self.followers: defaultdict[tuple[int, ...], list[int]] = defaultdict(list)
        self.indexed = self._searched = 0
        self._matches: list[Match] = []

    def index(self) -> None:
        """Take in the tokens that are new."""
        tokens = self.tokens
        for end in range(self.indexed, len(tokens)):
            for size in self.sizes:
                if size <= end:
                    self.followers[tuple(tokens[end - size : end])].append(end)
        self.indexed = len(tokens)

    def matches(self) -> list[Match]:
        """The best few that continue differently: the longest, and of equal ones the latest, first."""
        tokens = self.tokens
        if self._searched < len(tokens):
            self.index()
            earlier = (self.followers.get(tuple(tokens[-size:]), [])[-_OCCURRENCES:] for size in self.sizes)
            found = sorted(Match(self._matched(start), start) for start in set().union(*earlier))
            best = {tokens[match.start]: match for match in found}
            self._searched, self._matches = len(tokens), sorted(best.values(), reverse=True)[:CONTINUATIONS]
        return self._matches

    def latest_match(self) -> int:
        """The length of one good match, or 0 if there is none. This is several times as quick as `matches`."""
        self.index()
        for size in self.sizes:
            if starts := self.followers.get(tuple(self.tokens[-size:])):
                return self._matched(starts[-1])
        return 0

    def _matched(self, start: int) -> int:
        tokens, limit = self.tokens, min(start, _LONGEST_EVIDENCE)
        return next((back for back in range(limit) if tokens[start - 1 - back] != tokens[-1 - back]), limit)


def chances_of_copy(matched: int, depth: int) -> np.ndarray:
    """[depth]: the uncalibrated chance that a copy is right as far as each further token."""
    return _CLAIMS[np.minimum(matched + np.arange(depth), _LONGEST_EVIDENCE)].cumprod()


def lookup_chains(
    lookups: Sequence[PromptLookup], rooms: Sequence[int], ratios: np.ndarray | None, depth: int, chains: int
) -> np.ndarray:
    """[4, batch, depth, chains]: the tokens, their chances given their parents, their claims, and those claims' kinds.

    A sequence's chains are at most its `rooms` deep. An absent token is −1, and has no chance.
    """
    tokens, matched = np.full((len(lookups), depth, chains), -1), np.zeros((len(lookups), depth, chains), int)
    for row, (lookup, room) in enumerate(zip(lookups, rooms, strict=True)):
        for chain, match in enumerate(lookup.matches()[:chains] if (size := min(room, depth)) else ()):
            copy = list(lookup.tokens[match.start : match.start + size])
            # A copy that reaches the end of the text goes on by copying itself.
            tokens[row, :size, chain] = (copy * -(-size // len(copy)))[:size]
            matched[row, :size, chain] = range(match.length, match.length + size)
    matched = np.minimum(matched, _LONGEST_EVIDENCE)
    claims, kinds = _CLAIMS[matched], _KINDS[matched]
    factors = 1 if ratios is None else ratios[np.arange(len(lookups))[:, None, None], kinds]
    chances = np.minimum(claims * factors, SUREST)
    # A lesser match is right only where the better ones are wrong.
    share = np.cumprod(1 - chances[:, 0, :-1], axis=1)
    claims[:, 0, 1:] *= share
    chances[:, 0, 1:] *= share
    return np.array([tokens, chances, claims, kinds], np.float32)
