"""How many tokens a round of each shape gains, learnt from rounds of any shape.

A tree's nodes are ranked, so each accepted token reveals the smallest shape that would also have had it. The token is
credited to that shape's increment, and a shape's gain is the sum of the increments of all the shapes that it contains.
One round thus measures every smaller shape on the same text, so few rounds are needed to tell them apart.

A token that the drafter finds alone is credited to a shape without lookup. Shapes with lookup are credited with the
difference that lookup makes, which is negative where the drafter repeats what lookup found with fewer steps.
"""

import heapq
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from statistics import fmean

import numpy as np

from draftsmith.decode.control.shapes import contains
from draftsmith.decode.outcome import Verdict
from draftsmith.decode.proposals.lookup import copy_probs
from draftsmith.decode.tree import BY_DRAFTER, BY_LOOKUP, Shape

# Gains are estimated separately for each situation. For a lone sequence, that is the bit length of the length of
# lookup's match. All larger batches share one more situation.
NO_MATCH, _SHORTEST_MATCH, LONGEST_MATCH, BATCH = 0, 1, 4, 5
SITUATIONS = 6
# If a match of one token turns out to begin a copy, the next round has a longer match and would get the rest of the
# copy anyway. Its later tokens therefore count as only this much.
_RECOVERABLE = 0.2
_USUAL_MATCH = 2  # the length of match that the prior assumes in a batch
# A drafter's skill is the probability that its first guess is right. The prior is built from the skill that fits best.
_SKILLS, _MIDDLING = (0.03, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9), 5
_NEXT_GUESS = 0.25  # The second guess finds this share of what the first misses, and each later one half as much.
_PRIOR_ROUNDS = 3.0  # The prior counts as this many rounds.
_BORROWED_ROUNDS = 32.0  # The drafter's record in other situations counts as at most this many rounds.
_DECAY = 0.9985  # The evidence is multiplied by this for each round.
# The share of drafts whose first token is right is compared between windows of `_WATCHED` drafts. If it changes by more
# than `_SUDDEN`, the evidence is aged by `_AFRESH` rounds, which all but erases it.
_WATCHED, _SUDDEN, _AFRESH = 32, 0.35, 3000


def _typical_tree(skill: float, limits: Shape) -> Iterator[tuple[int, float]]:
    """The depth and probability of each node that a drafter of this skill proposes, the likeliest first."""
    guesses = [skill, *((1 - skill) * _NEXT_GUESS * min(1, 2 * skill) / 2**at for at in range(limits.width - 1))]
    waiting = [(-1.0, 0)]
    while waiting:
        negated, depth = heapq.heappop(waiting)
        if depth:
            yield depth, -negated
        for prob in guesses if depth < limits.depth else ():
            heapq.heappush(waiting, (negated * prob, depth + 1))


def _worth_of_copied(situation: int, depth: int) -> float:
    return _RECOVERABLE if situation == _SHORTEST_MATCH and depth > 1 else 1


class Gains:
    def __init__(self, shapes: Sequence[Shape], limits: Shape) -> None:
        self.contains = np.array([[contains(shape, other) for other in shapes] for shape in shapes], float)
        self.tokens = np.zeros((SITUATIONS, len(shapes)))  # the tokens credited to each shape
        self.rounds = np.zeros((SITUATIONS, len(shapes)))  # the rounds of each shape, once for each sequence
        self._drafter_alone = np.array([not shape.lookup for shape in shapes])
        self._hits: list[bool] = []
        self._usual_hits: float | None = None

        @cache
        def smallest(rank: int, steps: int, lookup: bool) -> int:
            return next(at for at, shape in enumerate(shapes) if contains(shape, Shape(rank, steps, lookup=lookup)))

        self._smallest = smallest
        # The prior increments: the drafter's for each skill, and lookup's for each situation.
        self._by_skill, self._by_match = np.zeros((len(_SKILLS), len(shapes))), np.zeros_like(self.tokens)
        largest = shapes[-1]
        for expected, skill in zip(self._by_skill, _SKILLS, strict=True):
            nodes = _typical_tree(skill, replace(largest, width=limits.width))
            for rank, (depth, prob) in zip(range(1, largest.nodes + 1), nodes, strict=False):
                expected[smallest(rank, depth, False)] += prob
        for situation in range(NO_MATCH + 1, SITUATIONS) if limits.lookup else ():
            matched = _USUAL_MATCH if situation == BATCH else 1 << (situation - 1)
            for rank, prob in enumerate(copy_probs(matched, largest.nodes), start=1):
                self._by_match[situation, smallest(rank, 0, True)] += prob * _worth_of_copied(situation, rank)

    def record(self, situation: int, index: int, shape: Shape, verdicts: Sequence[Verdict]) -> None:
        self.rounds[situation, index] += len(verdicts)
        tokens = self.tokens[situation]
        for verdict in verdicts:
            steps, needs_lookup = 0, False
            for depth, (rank, source) in enumerate(zip(verdict.ranks, verdict.sources, strict=True), start=1):
                steps, needs_lookup = depth if source == BY_DRAFTER else steps, needs_lookup or source == BY_LOOKUP
                worth = 1 if source == BY_DRAFTER else _worth_of_copied(situation, depth)
                if shape.lookup:
                    tokens[self._smallest(rank, steps, True)] += worth
                if not needs_lookup:
                    tokens[self._smallest(rank, depth, False)] += 1
                    if shape.lookup:
                        tokens[self._smallest(rank, depth, True)] -= worth
        if shape.depth:
            self._watch(verdicts)

    def _watch(self, verdicts: Sequence[Verdict]) -> None:
        """Start afresh if the drafter suddenly does far better or worse, as it may on a text in another language."""
        self._hits += [bool(verdict.ranks) and verdict.sources[0] != BY_LOOKUP for verdict in verdicts]
        if len(self._hits) >= _WATCHED:
            recent, self._hits = fmean(self._hits), []
            if self._usual_hits is None:
                self._usual_hits = recent
            elif abs(recent - self._usual_hits) > _SUDDEN:
                self._usual_hits = recent
                self.forget(_AFRESH)
            self._usual_hits += (recent - self._usual_hits) / 4

    def forget(self, rounds: float) -> None:
        """Text changes, so evidence fades. A shape that has long been left out thus comes to be tried again."""
        self.tokens *= _DECAY**rounds
        self.rounds *= _DECAY**rounds

    def increments(self, situation: int) -> tuple[np.ndarray, np.ndarray]:
        """Estimate each shape's increment in tokens per round. Returns the estimates and their variances."""
        measured = self.rounds @ self.contains
        all_rounds, all_tokens = measured.sum(axis=0), self.tokens.sum(axis=0)
        # The skill that explains the drafter's tokens so far tells what to expect of deeper and larger trees.
        imagined = _PRIOR_ROUNDS * np.array(_SKILLS)
        explained = self._by_skill @ all_rounds + imagined
        skill = abs(explained - all_tokens @ self._drafter_alone - imagined[_MIDDLING]).argmin()
        prior = self._by_skill[skill] + self._by_match[situation]

        rounds, tokens = measured[situation], self.tokens[situation]
        borrowed = self._drafter_alone * _BORROWED_ROUNDS / (_BORROWED_ROUNDS + all_rounds - rounds)
        weight = rounds + borrowed * (all_rounds - rounds) + _PRIOR_ROUNDS
        mean = (tokens + borrowed * (all_tokens - tokens) + _PRIOR_ROUNDS * prior) / weight
        return mean, abs(mean) / weight  # as for a Poisson count
