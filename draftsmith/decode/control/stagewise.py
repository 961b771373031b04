"""The controller of eager rounds, which decides between the stages, step by step and node by node.

Everything is weighed in tokens: a plain step's time is worth the tokens that decoding has lately made in one. A node
or a drafting step is taken if the tokens that it is expected to add exceed that price of its time, which in the long
run maximises tokens per second.
"""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from draftsmith.decode.control.controller import CHECKED_DEPTHS, AdaptiveController, batch_bucket, nearest_bucket
from draftsmith.decode.control.costs import CostCurve
from draftsmith.decode.control.shapes import MOST_EXPANSIONS
from draftsmith.decode.outcome import Outcome
from draftsmith.decode.proposals.beam import Beam
from draftsmith.decode.sequence import Generation
from draftsmith.decode.tree import BY_DRAFTER, Shape

_ALONE = 0, 1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 16, 24, 32, 64  # knots of the cost curve
_TOGETHER = 0, 0.5, 1, 1.5, 2, 3, 4, 6, 8, 16, 32, 64
_RATE = 0.025  # of the running means
_UNTIMED_STEP = 0.1  # in plain steps
_NODES_PRICED = 5  # for each sequence; a node's rough price is their mean one
_LOWEST_PRICE, _HIGHEST_PRICE = 0.02, 0.95
_WORTH_EXTENDING = 0.6  # of that price, since some nodes are cheaper than the mean
_SHORTEST_REST, _LONGEST_REST = 8, 64  # rounds
_PATIENCE = 1.0  # tokens that a drafter may lose on each sequence before it rests


@dataclass(slots=True)
class _Account:
    """Whether the drafter pays. If not, it rests, and is tried again ever more rarely."""

    balance: float = _PATIENCE
    rest: int = _SHORTEST_REST
    resting: int = 0  # rounds to go

    def book(self, profit: float) -> None:
        self.balance = min(self.balance + profit, 2 * _PATIENCE)
        if self.balance >= _PATIENCE:
            self.rest = _SHORTEST_REST
        elif self.balance < 0:
            self.balance, self.resting, self.rest = 0.0, self.rest, min(2 * self.rest, _LONGEST_REST)


@dataclass(slots=True)
class _Load:
    """What is known of one batch size. Times are in plain steps, and tokens are for each sequence."""

    curve: CostCurve
    steps: deque[float] = field(default_factory=lambda: deque(maxlen=16))  # the latest drafting steps' times
    tokens: float = 1.0  # of a round
    time: float = 1.0
    account: _Account = field(default_factory=_Account)
    rounds: int = 0

    def for_batch(self, ratio: float, knots: Sequence[float]) -> "_Load":
        """A first guess for a batch `ratio` times this one's size."""
        return _Load(self.curve.for_batch(ratio, knots), deque([self.step] if self.steps else [], self.steps.maxlen))

    @property
    def rate(self) -> float:
        return max(1.0, self.tokens / self.time)

    @property
    def step(self) -> float:
        """The lower quartile, since a stall of the machine only ever adds time."""
        return sorted(self.steps)[len(self.steps) // 4] if self.steps else _UNTIMED_STEP


class StagewiseController(AdaptiveController):
    def __init__(self, limits: Shape) -> None:
        super().__init__(limits)
        self.loads: dict[int, _Load] = {}
        self.first_chance = 0.5  # of the drafter's likeliest token, where lookup does not have it too

    def plan(self, batch: Sequence[Generation]) -> Shape:
        if (bucket := batch_bucket(len(batch))) not in self.loads:
            knots, near = _ALONE if bucket == 1 else _TOGETHER, nearest_bucket(bucket, self.loads)
            self.loads[bucket] = self.loads[near].for_batch(bucket / near, knots) if near else _Load(CostCurve(knots))
        load = self._load = self.loads[bucket]
        nodes = min(_NODES_PRICED, load.curve.frontier)
        slope = (float(load.curve.costs([nodes])[0]) - 1) / nodes
        self._node_price = min(max(load.rate * slope, _LOWEST_PRICE), _HIGHEST_PRICE)
        self._step_price, self._surplus = load.rate * load.step, 0.0
        self._ratios, self._width, self._expanded = super().calibration_factors(batch), self.limits.width, 0

        if not any(each.stats.rounds for each in batch):  # these texts may suit the drafter better than the last
            load.account = _Account()
        load.account.resting -= 1
        # Where lookup is all but sure, the drafter has too little to add. Whether it pays elsewhere, the account tells.
        matches = (each.lookup.matches() if each.lookup else [] for each in batch)
        sure = sum(found[0].chance(ratios) for found, ratios in zip(matches, self._ratios, strict=True) if found)
        if load.account.resting >= 0 or (sure and 1 - sure / len(batch) <= self._step_price):
            return replace(self.limits, depth=0)
        return self.limits

    def calibration_factors(self, batch: Sequence[Generation]) -> np.ndarray:
        return self._ratios

    def next_width(self, beam: Beam) -> int:
        if beam.depth in CHECKED_DEPTHS:
            chances, open_chances, by_drafter = beam.prospects()
            if beam.depth == 1:
                for chance in chances[by_drafter[:, 0], 0].tolist():
                    self.first_chance += _RATE * (chance - self.first_chance)
            gain = np.maximum(open_chances * self.first_chance - self._node_price, 0).sum() / len(chances)
            likely = np.count_nonzero(chances >= _WORTH_EXTENDING * self._node_price) / len(chances)
            self._width = math.ceil(likely) if gain > self._step_price else 0
        width = min(self._width, MOST_EXPANSIONS - self._expanded)
        self._expanded += width
        return width

    def prune(self, scores: Tensor, sources: Tensor) -> list[int]:
        """The likeliest nodes of the whole batch, as many as pay for their share of the pass."""
        chances, proposers = torch.stack([scores.exp(), sources]).cpu().numpy()[:, :, 1:]
        load, (sequences, nodes) = self._load, chances.shape
        # The drafter is credited only with what lookup did not propose.
        self._surplus = float(np.maximum(chances[proposers == BY_DRAFTER] - self._node_price, 0).sum()) / sequences
        most = min(np.count_nonzero(chances), math.ceil(load.curve.frontier * sequences))
        order = np.argsort(-chances, axis=None, kind="stable")[:most]
        expected = np.append(0, chances.ravel()[order].cumsum()) / sequences
        count = (expected - load.rate * load.curve.costs(np.arange(most + 1) / sequences)).argmax()
        return (1 + np.bincount(order[:count] // nodes, minlength=sequences)).tolist()

    def record(self, batch: Sequence[Generation], outcome: Outcome) -> None:
        super().record(batch, outcome)
        load, verifying = self._load, max(outcome.seconds - outcome.draft_seconds, 1e-9)
        size = sum(each.drafted for each in outcome.verdicts) / len(batch)
        load.curve.record(len(batch), size, verifying)
        time = float(load.curve.costs([size])[0])
        if outcome.steps:
            load.steps.append(outcome.draft_seconds / outcome.steps / verifying * time)
            load.account.book(self._surplus - outcome.steps * load.step * load.rate)
        load.rounds += 1
        rate = max(_RATE, 1 / (4 + load.rounds))
        load.tokens += rate * (sum(len(each.tokens) for each in outcome.verdicts) / len(batch) - load.tokens)
        load.time += rate * (time + outcome.steps * load.step - load.time)
