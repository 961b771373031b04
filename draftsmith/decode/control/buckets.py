"""The controller of captured rounds, which picks one of a few shapes before each.

The shapes form a ladder, each holding the one below. A tree's nodes are ranked, so one round also shows what every
smaller shape would have accepted. Gains are thus compared on the same text, and need few rounds to tell apart.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from draftsmith.decode.control.controller import AdaptiveController, batch_bucket, nearest_bucket
from draftsmith.decode.control.costs import CostCurve
from draftsmith.decode.outcome import Outcome, Verdict
from draftsmith.decode.sequence import Generation
from draftsmith.decode.tree import BY_DRAFTER, Shape

_RUNGS = (1, 1), (3, 2), (7, 4), (15, 5), (32, 6), (64, 8)  # nodes, and steps of the drafter
_UNTRIED_GAIN = 0.5  # tokens; it draws the controller up to a rung that it does not know
_SLOWEST_RATE = 0.02  # of the running means, for each sequence of a round
_PROBE_EVERY, _PROBE_EVERY_AT_FIRST, _FIRST_ROUNDS = 16, 3, 36


def ladder(limits: Shape) -> list[Shape]:
    shapes = {0: Shape()}
    for most, steps in _RUNGS:
        nodes = min(most, limits.nodes)
        depth = min(nodes if limits.width == 1 else steps, nodes, limits.depth)
        shapes.setdefault(nodes, Shape(nodes, depth, min(limits.width, (nodes + 1) // 2), limits.lookup))
    return list(shapes.values())


def _accepted_within(verdict: Verdict, shape: Shape) -> int:
    nodes = enumerate(zip(verdict.path, verdict.sources, strict=True))
    outside = (at for at, (rank, by) in nodes if rank > shape.nodes or (at >= shape.depth and by == BY_DRAFTER))
    return next(outside, len(verdict.path))


@dataclass(slots=True)
class _Load:
    curve: CostCurve
    rounds: int = 0


class BucketController(AdaptiveController):
    def __init__(self, limits: Shape) -> None:
        super().__init__(limits)
        self.shapes = ladder(limits)
        self.sizes = [shape.nodes for shape in self.shapes]
        self.gains = np.array([1.0] + [_UNTRIED_GAIN] * (len(self.shapes) - 1))  # of each rung over the one below
        self.samples = np.ones(len(self.shapes))
        self.loads: dict[int, _Load] = {}  # by batch size

    def plan(self, batch: Sequence[Generation]) -> Shape:
        if (bucket := batch_bucket(len(batch))) not in self.loads:
            near = nearest_bucket(bucket, self.loads)
            curve = self.loads[near].curve.for_batch(bucket / near, self.sizes) if near else CostCurve(self.sizes)
            self.loads[bucket] = _Load(curve)
        load = self._load = self.loads[bucket]
        known = sum(size <= load.curve.largest for size in self.sizes)
        speeds = (self.gains.cumsum() / load.curve.costs(self.sizes))[: known + 1]
        load.rounds += 1
        # Now and then one rung higher, whose gain nothing else would show, and in turn one lower, for its cost.
        probes, wait = divmod(load.rounds, _PROBE_EVERY_AT_FIRST if load.rounds < _FIRST_ROUNDS else _PROBE_EVERY)
        probe = 0 if wait else 1 if probes % 2 else -1
        self._rung = max(0, min(int(speeds.argmax()) + probe, known, len(self.shapes) - 1))
        return self.shapes[self._rung]

    def record(self, batch: Sequence[Generation], outcome: Outcome) -> None:
        super().record(batch, outcome)
        self._load.curve.record(len(batch), self.sizes[self._rung], outcome.seconds)
        drafted = [each for each in outcome.verdicts if each.path]
        accepted = [sum(_accepted_within(each, shape) for each in drafted) for shape in self.shapes[: self._rung + 1]]
        shown = slice(1, self._rung + 1)
        self.samples[shown] += len(batch)
        rates = np.minimum(len(batch) * np.maximum(1 / self.samples[shown], _SLOWEST_RATE / len(batch) ** 0.5), 1)
        self.gains[shown] += rates * (np.diff(accepted) / len(batch) - self.gains[shown])
