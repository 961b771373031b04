"""How many tokens a round of each shape gains, learnt from rounds of any shape.

A tree's nodes are ranked, so an accepted token shows the smallest shape that would have had it too. The token is
credited to that shape as its increment, and a shape's gain is the sum of the increments of all that it holds. One
round thus measures every smaller shape on the same text, which tells them apart in few rounds.

A token that the drafter finds alone is credited to a shape without lookup. Shapes with lookup are credited with the
difference that lookup makes, which is negative where the drafter repeats what lookup found with fewer steps.
"""

import heapq
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from statistics import fmean

import numpy as np

from draftsmith.decode.control.shapes import holds
from draftsmith.decode.outcome import Verdict
from draftsmith.decode.proposals.lookup import chances_of_copy
from draftsmith.decode.tree import BY_DRAFTER, BY_LOOKUP, Shape

# A round's situation is the bit length of lookup's match for a lone sequence. A batch has one of its own.
NO_MATCH, _SHORTEST_MATCH, LONGEST_MATCH, BATCH = 0, 1, 4, 5
SITUATIONS = 6
# If the shortest match proves to begin a copy, the next round has a longer one, and would get the rest in any case.
# So the copy's later tokens count as only this much.
_RECOVERABLE = 0.2
_USUAL_MATCH = 2  # tokens, in a batch
# A drafter's skill is the chance that its first guess is right. One that has not run is taken to be middling.
_SKILLS, _MIDDLING = (0.03, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9), 5
_NEXT_GUESS = 0.25  # the second guess finds this share of what the first leaves, and each later one half as much
_PRIOR_ROUNDS = 3.0  # the weight of what is expected, beside what is measured
_BORROWED_ROUNDS = 32.0  # the most weight of what the drafter did in other situations
_MEMORY = 0.9985  # of the older evidence, at each round
_WATCHED, _SUDDEN = 32, 0.35  # drafts, and a change in the share of them whose first token is right
_AFRESH = 3000  # rounds' worth of evidence that such a change voids


def _typical_tree(skill: float, limits: Shape) -> Iterator[tuple[int, float]]:
    """The depth and chance of each node that a drafter of this skill proposes, the likeliest first."""
    guesses = [skill, *((1 - skill) * _NEXT_GUESS * min(1, 2 * skill) / 2**at for at in range(limits.width - 1))]
    waiting = [(-1.0, 0)]
    while waiting:
        negated, depth = heapq.heappop(waiting)
        if depth:
            yield depth, -negated
        for chance in guesses if depth < limits.depth else ():
            heapq.heappush(waiting, (negated * chance, depth + 1))


def _worth_of_copied(situation: int, depth: int) -> float:
    return _RECOVERABLE if situation == _SHORTEST_MATCH and depth > 1 else 1


class Gains:
    def __init__(self, shapes: Sequence[Shape], limits: Shape) -> None:
        self.holds = np.array([[holds(shape, other) for other in shapes] for shape in shapes], float)
        self.tokens = np.zeros((SITUATIONS, len(shapes)))  # credited to each shape
        self.rounds = np.zeros((SITUATIONS, len(shapes)))  # that ran with it, counted for each sequence
        self._drafter_alone = np.array([not shape.lookup for shape in shapes])
        self._hits: list[bool] = []
        self._usual_hits: float | None = None

        @cache
        def smallest(rank: int, steps: int, lookup: bool) -> int:
            return next(at for at, shape in enumerate(shapes) if holds(shape, Shape(rank, steps, lookup=lookup)))

        self._smallest = smallest
        # The increments to expect of the drafter by its skill, and of lookup by the situation.
        self._by_skill, self._by_match = np.zeros((len(_SKILLS), len(shapes))), np.zeros_like(self.tokens)
        largest = shapes[-1]
        for expected, skill in zip(self._by_skill, _SKILLS, strict=True):
            nodes = _typical_tree(skill, replace(largest, width=limits.width))
            for rank, (depth, chance) in zip(range(1, largest.nodes + 1), nodes, strict=False):
                expected[smallest(rank, depth, False)] += chance
        for situation in range(NO_MATCH + 1, SITUATIONS) if limits.lookup else ():
            matched = _USUAL_MATCH if situation == BATCH else 1 << (situation - 1)
            for rank, chance in enumerate(chances_of_copy(matched, largest.nodes), start=1):
                self._by_match[situation, smallest(rank, 0, True)] += chance * _worth_of_copied(situation, rank)

    def record(self, situation: int, index: int, shape: Shape, verdicts: Sequence[Verdict]) -> None:
        self.rounds[situation, index] += len(verdicts)
        tokens = self.tokens[situation]
        for verdict in verdicts:
            steps, needs_lookup = 0, False
            for depth, (rank, source) in enumerate(zip(verdict.path, verdict.sources, strict=True), start=1):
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
        self._hits += [bool(each.path) and each.sources[0] != BY_LOOKUP for each in verdicts]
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
        self.tokens *= _MEMORY**rounds
        self.rounds *= _MEMORY**rounds

    def increments(self, situation: int) -> tuple[np.ndarray, np.ndarray]:
        """Each shape's, in tokens a round, and the variances of those estimates."""
        measured = self.rounds @ self.holds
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
