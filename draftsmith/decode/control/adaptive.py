"""The controller that sizes drafts for the most tokens per second, on every device.

Before each round it picks the shape with the most expected tokens for its cost. It does so separately for each batch
size and, for a lone sequence, by the length of lookup's match. It tries another shape only if that could be better
given what is still uncertain, and only while such trials have lost less than a small share of the time.

A small target's step takes a millisecond on a GPU, so most rounds only count tokens and reuse the last choice. The
choices depend on clocks and on tokens already emitted, and never on a draw to come, so they cannot bias sampling.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from draftsmith.decode.control.controller import CHECKED_DEPTHS, Controller, batch_bucket
from draftsmith.decode.control.costs import ShapeCosts
from draftsmith.decode.control.gains import BATCH, LONGEST_MATCH, NO_MATCH, SITUATIONS, Gains
from draftsmith.decode.control.shapes import shapes_within
from draftsmith.decode.control.trimming import Trimmer
from draftsmith.decode.outcome import Outcome
from draftsmith.decode.proposals.beam import Beam
from draftsmith.decode.proposals.calibration import Calibration
from draftsmith.decode.sequence import Generation
from draftsmith.decode.tree import Shape

_TRIAL_SHARE = 0.01  # Trials may lose this share of the time.
_MOST_CREDIT = 6.0  # They may lose at most this many plain steps in a row.
_OPTIMISM = 1.0  # A shape is considered for a trial at this many standard deviations above its expected speed.
# A shape must promise this speedup to be tried. One that has never run must promise more, since it may need a capture.
_WORTH_A_TRIAL, _WORTH_A_GRAPH = 1.01, 1.05
_BEST_EVERY = 4  # Every fourth round of a trial uses the best shape, since costs are learnt from changes of shape.
_PLAIN_EVERY = 256  # At most this many rounds pass between two plain steps.
_LONGEST_INTERVAL = 64  # At most this many rounds pass between two reviews of a choice.


@dataclass(slots=True)
class _Choice:
    """The shapes in use for one batch size and situation, each given by its index."""

    best: int = 0
    trial: int = 0  # equal to `best` if no other shape is worth trying
    loss: float = 0.0  # the plain steps that a round of the trial is expected to lose
    interval: int = 0  # the rounds from the last review to the next
    rounds: int = 0  # since the last review
    reviews: int = 0


@dataclass(slots=True)
class _Bucket:
    """What is known about one batch size."""

    costs: ShapeCosts
    trimmer: Trimmer = field(default_factory=Trimmer)
    choices: list[_Choice] = field(default_factory=lambda: [_Choice() for _ in range(SITUATIONS)])
    credit: float = _MOST_CREDIT  # the plain steps that trials may still lose
    rounds: int = 0
    next_plain: int = 0  # the round that will be the next plain step


class AdaptiveController(Controller):
    """If rounds are `eager`, they may stop short of the planned shape. Its gain and cost are then learnt as trimmed."""

    def __init__(self, limits: Shape, eager: bool = False) -> None:
        super().__init__(limits)
        self.eager = eager
        self.shapes = shapes_within(limits)
        self.gains = Gains(self.shapes, limits)
        self.calibration = Calibration()
        self.buckets: dict[int, _Bucket] = {}
        self._without_lookup = np.array([not shape.lookup for shape in self.shapes])

    def plan(self, batch: Sequence[Generation]) -> Shape:
        size, situation = batch_bucket(len(batch)), _situation(batch)
        bucket = self.buckets.get(size) or self._new_bucket(size)
        choice = bucket.choices[situation]
        if choice.rounds >= choice.interval:
            self.gains.forget(choice.rounds * size**0.5)  # A batch gathers evidence faster, so it can forget faster.
            self._review(choice, bucket.costs, situation)
        index = choice.trial if bucket.credit > 0 and (choice.rounds + 1) % _BEST_EVERY else choice.best
        # Plain steps come often at first and then seldom, so that no wrong estimate keeps a slower shape in use.
        if bucket.rounds >= bucket.next_plain:
            index, bucket.next_plain = 0, bucket.rounds + min(3 + 2 * bucket.rounds, _PLAIN_EVERY)
        if self.eager and index:
            bucket.trimmer.update_prices()
        self._bucket, self._situation, self._index = bucket, situation, index
        return self.shapes[index]

    def calibration_factors(self, batch: Sequence[Generation]) -> np.ndarray:
        return self.calibration.factors(*_temperatures_and_evidence(batch))

    def next_width(self, beam: Beam) -> int:
        if beam.depth in CHECKED_DEPTHS:
            self._width = self._bucket.trimmer.width(beam)
        return self._width

    def prune(self, scores: Tensor) -> list[int]:
        return self._bucket.trimmer.prune(scores)

    def record(self, batch: Sequence[Generation], outcome: Outcome) -> None:
        bucket, index = self._bucket, self._index
        shape, choice = self.shapes[index], bucket.choices[self._situation]
        if outcome.evidence is not None:
            self.calibration.record(*_temperatures_and_evidence(batch), outcome.evidence)
        if self.eager:
            bucket.trimmer.record(outcome)
        self.gains.record(self._situation, index, shape, outcome.verdicts)
        choice.rounds, bucket.rounds = choice.rounds + 1, bucket.rounds + 1
        # Beyond the drafter's context a round runs without its steps, and its time is not that of the shape.
        if (outcome.steps or not shape.depth) and bucket.costs.record(index, outcome.seconds, outcome.capture_failed):
            for stale in bucket.choices:
                stale.interval = 0
        cost = bucket.costs.costs[index]
        bucket.credit = min(bucket.credit + _TRIAL_SHARE * cost, _MOST_CREDIT)
        if index == choice.trial != choice.best:
            bucket.credit -= choice.loss + cost * outcome.catch_up_seconds / outcome.seconds

    def _new_bucket(self, size: int) -> _Bucket:
        """A new batch size starts from the costs of the nearest known one, if that is within a factor of two."""
        near = min(self.buckets, key=lambda known: max(known / size, size / known), default=0)
        similar = self.buckets[near].costs if size / 2 <= near <= 2 * size else None
        self.buckets[size] = _Bucket(ShapeCosts(self.shapes, size, similar))
        return self.buckets[size]

    def _review(self, choice: _Choice, costs: ShapeCosts, situation: int) -> None:
        """Pick the fastest shape that has run, and the shape whose speed has the highest upper confidence bound."""
        (increments, variances), contains = self.gains.increments(situation), self.gains.contains
        tokens = 1 + contains @ increments
        speeds = tokens / costs.costs
        if situation == NO_MATCH:
            speeds *= self._without_lookup
        best = int((speeds * costs.has_run).argmax())
        # Increments that two shapes both contain add no uncertainty to their comparison.
        spread = np.sqrt(abs(contains - contains[best]) @ variances / tokens[best] ** 2 + costs.variances_beside(best))
        promise = speeds * (1 + _OPTIMISM * spread) / np.where(costs.has_run, _WORTH_A_TRIAL, _WORTH_A_GRAPH)
        promise[best] = speeds[best]
        trial = int(promise.argmax())

        choice.best, choice.trial, choice.rounds, choice.reviews = best, trial, 0, choice.reviews + 1
        choice.loss = max(0.0, float(costs.costs[trial] - tokens[trial] / speeds[best]))
        choice.interval = min(choice.reviews, _LONGEST_INTERVAL)


def _situation(batch: Sequence[Generation]) -> int:
    if len(batch) > 1:
        return BATCH
    return min(batch[0].lookup.latest_match().bit_length(), LONGEST_MATCH) if batch[0].lookup else NO_MATCH


def _temperatures_and_evidence(batch: Sequence[Generation]) -> tuple[list[float], list[np.ndarray]]:
    temperatures = [generation.sampling.temperature for generation in batch]
    return temperatures, [generation.evidence for generation in batch]
