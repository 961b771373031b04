"""Prompt lookup: what followed an earlier occurrence of the last few tokens may well follow again."""

from collections import defaultdict
from collections.abc import Callable, Sequence

from draftsmith.decode.tree import LOOKUP, SUREST, Candidate, Claim, Shape

_OCCURRENCES = 8  # the most recent ones are compared
_CONTINUATIONS = 3
_LONGEST_EVIDENCE = 24


def _chance(matched: int) -> float:
    """That a copy goes on for one more token, once it has matched this many: 0.17, 0.41, 0.55, 0.63, ..."""
    matched = min(matched, _LONGEST_EVIDENCE)
    return (matched - 0.6) / (matched + 1.4)


class PromptLookup:
    """An index of one growing sequence's n-grams."""

    def __init__(self, shortest: int, longest: int) -> None:
        self.sizes = range(longest, shortest - 1, -1)
        self.followers: defaultdict[tuple[int, ...], list[int]] = defaultdict(list)
        self.indexed = 0

    def offer(
        self, tokens: Sequence[int], root: Candidate, shape: Shape, ratio: Callable[[tuple[str, int]], float]
    ) -> None:
        """Add continuations to a `root` that has no children yet. `ratio` calibrates a score by its kind."""
        for matched, start in self._matches(tokens):
            if tokens[start] in root.children or len(root.children) == _CONTINUATIONS:
                continue
            # A lesser match is right only where the better ones are wrong.
            share = 1 - sum(child.chance for child in root.children.values())
            node, period, reached = root, len(tokens) - start, 1.0
            for step in range(shape.depth):
                kind = LOOKUP, min(matched + step, _LONGEST_EVIDENCE).bit_length()
                claim = Claim(kind, share * _chance(matched + step))
                chance = min(claim.score * ratio(kind), share * SUREST)
                # A copy that reaches the end of the text goes on by copying itself.
                node = node.offer(tokens[start + step % period], chance, claim)
                share, reached = 1.0, reached * chance
                if reached < shape.floor:
                    break

    def _matches(self, tokens: Sequence[int]) -> list[tuple[int, int]]:
        """(tokens matched, where the continuation starts), longest and then latest first."""
        for end in range(self.indexed, len(tokens)):
            for size in self.sizes:
                if size <= end:
                    self.followers[tuple(tokens[end - size : end])].append(end)
        self.indexed = len(tokens)

        starts = {
            start for size in self.sizes for start in self.followers.get(tuple(tokens[-size:]), [])[-_OCCURRENCES:]
        }
        return sorted(((_matched(tokens, start), start) for start in starts), reverse=True)


def _matched(tokens: Sequence[int], start: int) -> int:
    limit = min(start, _LONGEST_EVIDENCE)
    return next((back for back in range(limit) if tokens[start - 1 - back] != tokens[-1 - back]), limit)
