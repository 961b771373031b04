"""The controller of captured rounds, which picks a shape before each.

It picks the shape with the most tokens for its cost, separately for each batch size, and for a lone sequence by the
length of lookup's match. Another shape is tried only if it could be better given what is still uncertain, and only
while trials have lost less than a small share of the time.

A small target's step takes a millisecond, so most rounds only count tokens and reuse the last choice.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from draftsmith.decode.control.controller import AdaptiveController, batch_bucket, nearest_bucket
from draftsmith.decode.control.costs import ShapeCosts
from draftsmith.decode.control.gains import BATCH, LONGEST_MATCH, NO_MATCH, SITUATIONS, Gains
from draftsmith.decode.control.shapes import shapes_within
from draftsmith.decode.outcome import Outcome
from draftsmith.decode.sequence import Generation
from draftsmith.decode.tree import Shape

_TRIAL_SHARE = 0.01  # of the time
_MOST_CREDIT = 6.0  # plain steps that trials may lose in a row
_OPTIMISM = 1.0  # standard deviations
_WORTH_A_TRIAL, _WORTH_A_GRAPH = 1.01, 1.05  # the speedups that a shape must promise; a new one has to be captured
_BEST_EVERY = 4  # rounds of a trial, since costs are learnt from changes of shape
_PLAIN_EVERY = 256  # rounds
_LONGEST_STINT = 64  # rounds between two reviews of a choice


@dataclass(slots=True)
class _Choice:
    """For one batch size and situation. Shapes are given by their index."""

    best: int = 0
    trial: int = 0  # the same, if no other shape is worth trying
    loss: float = 0.0  # the plain steps that a trial is expected to lose
    stint: int = 0  # rounds from the last review to the next
    rounds: int = 0  # since the last review
    reviews: int = 0


@dataclass(slots=True)
class _Load:
    """What is known of one batch size."""

    costs: ShapeCosts
    choices: list[_Choice] = field(default_factory=lambda: [_Choice() for _ in range(SITUATIONS)])
    credit: float = _MOST_CREDIT
    rounds: int = 0
    next_plain: int = 0  # the round


class BucketController(AdaptiveController):
    def __init__(self, limits: Shape) -> None:
        super().__init__(limits)
        self.shapes = shapes_within(limits)
        self.gains = Gains(self.shapes, limits)
        self.loads: dict[int, _Load] = {}
        self._without_lookup = np.array([not shape.lookup for shape in self.shapes])

    def plan(self, batch: Sequence[Generation]) -> Shape:
        if (bucket := batch_bucket(len(batch))) not in self.loads:
            near = nearest_bucket(bucket, self.loads)
            similar = self.loads[near].costs if near and bucket / 2 <= near <= 2 * bucket else None
            self.loads[bucket] = _Load(ShapeCosts(self.shapes, bucket, similar))
        load, situation = self.loads[bucket], _situation(batch)
        choice = load.choices[situation]
        if choice.rounds >= choice.stint:
            self.gains.forget(choice.rounds * bucket**0.5)  # a batch has evidence to spare
            self._review(choice, load.costs, situation)
        index = choice.trial if load.credit > 0 and (choice.rounds + 1) % _BEST_EVERY else choice.best
        # Plain steps come often at first and then seldom, so that no wrong estimate keeps a slower shape in use.
        if load.rounds >= load.next_plain:
            index, load.next_plain = 0, load.rounds + min(3 + 2 * load.rounds, _PLAIN_EVERY)
        self._planned = load, situation, index
        return self.shapes[index]

    def record(self, batch: Sequence[Generation], outcome: Outcome) -> None:
        super().record(batch, outcome)
        load, situation, index = self._planned
        shape, choice = self.shapes[index], load.choices[situation]
        self.gains.record(situation, index, shape, outcome.verdicts)
        choice.rounds, load.rounds = choice.rounds + 1, load.rounds + 1
        # Beyond the drafter's context, a round runs without its steps.
        if (outcome.steps or not shape.depth) and load.costs.record(index, outcome.seconds, outcome.capture_failed):
            for each in load.choices:
                each.stint = 0
        cost = load.costs.costs[index]
        load.credit = min(load.credit + _TRIAL_SHARE * cost, _MOST_CREDIT)
        if index == choice.trial != choice.best:
            load.credit -= choice.loss + cost * outcome.catch_up_seconds / outcome.seconds

    def _review(self, choice: _Choice, costs: ShapeCosts, situation: int) -> None:
        (increments, variances), holds = self.gains.increments(situation), self.gains.holds
        tokens = 1 + holds @ increments
        speeds = tokens / costs.costs
        if situation == NO_MATCH:
            speeds *= self._without_lookup
        best = int((speeds * costs.has_run).argmax())
        # What two shapes both hold adds no doubt to their comparison.
        doubt = np.sqrt(abs(holds - holds[best]) @ variances / tokens[best] ** 2 + costs.variances_beside(best))
        promise = speeds * (1 + _OPTIMISM * doubt) / np.where(costs.has_run, _WORTH_A_TRIAL, _WORTH_A_GRAPH)
        promise[best] = speeds[best]
        trial = int(promise.argmax())

        choice.best, choice.trial, choice.rounds, choice.reviews = best, trial, 0, choice.reviews + 1
        choice.loss = max(0.0, float(costs.costs[trial] - tokens[trial] / speeds[best]))
        choice.stint = min(choice.reviews, _LONGEST_STINT)


def _situation(batch: Sequence[Generation]) -> int:
    if len(batch) > 1:
        return BATCH
    return min(batch[0].lookup.latest_match().bit_length(), LONGEST_MATCH) if batch[0].lookup else NO_MATCH
