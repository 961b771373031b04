"""Prompt lookup: what followed an earlier occurrence of the last few tokens may well follow again.

Matches are found on the host, and enter the round as a few scored chains from the root.
"""

from collections import defaultdict
from collections.abc import Sequence
from itertools import takewhile
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from draftsmith.decode.proposals.calibration import FIRST_LOOKUP_BIN
from draftsmith.decode.tree import BY_LOOKUP, MAX_PROB, Candidates

CONTINUATIONS = 3  # the most chains that lookup proposes
_OCCURRENCES = 8  # Only this many of an n-gram's latest occurrences are compared.
_LONGEST_MATCH = 24  # A longer match is no better evidence.

# These tables are indexed by the length of a match. They give the raw probability that the next token matches too
# (0.17, 0.41, 0.55, 0.63, ...), and the bin in which that is calibrated.
_MATCHED = np.arange(_LONGEST_MATCH + 1)
_RAW_PROBS = np.maximum(0, (_MATCHED - 0.6) / (_MATCHED + 1.4))
_BINS = np.array([length and FIRST_LOOKUP_BIN + length.bit_length() - 1 for length in _MATCHED.tolist()])


class Match(NamedTuple):
    length: int
    start: int  # where its continuation begins

    def chance(self, factors: np.ndarray) -> float:
        """That its first token is right."""
        return min(float(_RAW_PROBS[self.length] * factors[_BINS[self.length]]), MAX_PROB)


class PromptLookup:
    """An index of the n-grams in a list of tokens. The list may grow between calls."""

    def __init__(self, tokens: Sequence[int], shortest: int, longest: int) -> None:
        self.tokens, self.sizes = tokens, range(longest, shortest - 1, -1)
        self.followers: defaultdict[tuple[int, ...], list[int]] = defaultdict(list)
        self.indexed = self._searched = 0
        self._matches: list[Match] = []

    def index(self) -> None:
        """Index the tokens that were added since the last call."""
        tokens = self.tokens
        for end in range(self.indexed, len(tokens)):
            for size in self.sizes:
                if size <= end and tokens[end] >= 0:  # The target never writes an image's token.
                    self.followers[tuple(tokens[end - size : end])].append(end)
        self.indexed = len(tokens)

    def matches(self) -> list[Match]:
        """The best few matches that continue with different tokens, ordered by length and then by recency."""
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
        tokens, limit = self.tokens, min(start, _LONGEST_MATCH)
        return next((back for back in range(limit) if tokens[start - 1 - back] != tokens[-1 - back]), limit)


def copy_probs(matched: int, depth: int) -> np.ndarray:
    """[depth]: the raw probability that a copy of a match of this length is right up to each further token."""
    return _RAW_PROBS[np.minimum(matched + np.arange(depth), _LONGEST_MATCH)].cumprod()


def lookup_chains(
    lookups: Sequence[PromptLookup],
    longest: Sequence[int],  # the most tokens that each sequence's chains may have
    factors: np.ndarray | None,  # [batch, bins], for calibration
    depth: int,
    chains: int,
) -> np.ndarray:  # [4, batch, depth, chains]
    """Stack the fields of `LookupChains`, so that one copy takes them to the device. An absent token is −1."""
    tokens, matched = np.full((len(lookups), depth, chains), -1), np.zeros((len(lookups), depth, chains), int)
    for row, (lookup, limit) in enumerate(zip(lookups, longest, strict=True)):
        for chain, match in enumerate(lookup.matches()[:chains] if (size := min(limit, depth)) else ()):
            copy = list(lookup.tokens[match.start : match.start + size])
            # A copy that reaches the end of the text goes on by copying itself, and one that reaches an image ends.
            copy = list(takewhile(lambda token: token >= 0, (copy * -(-size // len(copy)))[:size]))
            tokens[row, : len(copy), chain] = copy
            matched[row, : len(copy), chain] = range(match.length, match.length + len(copy))
    matched = np.minimum(matched, _LONGEST_MATCH)
    raw_probs, bins = _RAW_PROBS[matched], _BINS[matched]
    scale = 1 if factors is None else factors[np.arange(len(lookups))[:, None, None], bins]
    probs = np.minimum(raw_probs * scale, MAX_PROB)
    # The chains begin with different tokens, so a weaker match can be right only if the better ones are wrong.
    better_are_wrong = np.cumprod(1 - probs[:, 0, :-1], axis=1)
    raw_probs[:, 0, 1:] *= better_are_wrong
    probs[:, 0, 1:] *= better_are_wrong
    return np.array([tokens, probs, raw_probs, bins], np.float32)


class LookupChains:
    """Lookup's candidates on the device. Each is [batch, depth, chains], and they are numbered from 1 in that order."""

    def __init__(self, stacked: Tensor) -> None:
        tokens, probs, self.raw_probs, bins = stacked.unbind()
        self.tokens, self.bins, self.probs = tokens.long(), bins.long(), probs.clone()
        self.sources = torch.full_like(self.tokens, BY_LOOKUP)
        _, self.depth, chains = tokens.shape
        self.size = self.depth * chains
        self.indices = torch.arange(1, 1 + self.size, device=tokens.device).view(-1, chains)  # [depth, chains]
        self.parents = (self.indices - chains).clamp_min_(0)

    def candidates(self) -> Candidates:
        parents, scores = self.parents.expand_as(self.tokens), self.probs.log().cumsum(dim=1)
        fields = self.tokens, parents, scores, self.raw_probs, self.bins, self.sources
        return Candidates(*(field.flatten(1) for field in fields))
