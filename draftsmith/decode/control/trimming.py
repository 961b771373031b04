"""Cutting an eager round short of its planned shape, where the drafts turn out to be unlikely.

A graph must run its whole shape. An eager round can look at the candidates' probabilities first, which matters on a
CPU, where every verified node has a noticeable cost. Time is priced in tokens, at the recent rate of decoding, and a
node or a drafting step is worth taking if its expected tokens exceed its price.
"""

import math
from collections import deque
from typing import NamedTuple

import numpy as np
from torch import Tensor

from draftsmith.decode.outcome import Outcome
from draftsmith.decode.proposals.beam import Beam

_WINDOW = 64  # Prices come from this many of the latest rounds.
_UNTIMED_PRICE = 0.1
# A node likelier than the highest price is always verified. Whether drafting pays at all is the plan's decision.
_LOWEST_NODE_PRICE, _HIGHEST_NODE_PRICE = 0.02, 0.6
_SMOOTHING = 0.025  # the weight of a new value in a running mean


class _Timing(NamedTuple):
    rows: int  # the tokens in the target's pass
    verify_seconds: float
    step_seconds: float  # the mean of the drafter's steps, or 0 if it took none
    tokens: int  # those that the whole batch gained
    seconds: float


class Trimmer:
    """Prices and decisions for one batch size."""

    def __init__(self) -> None:
        self.node_price = self.step_price = _UNTIMED_PRICE
        self._timings: deque[_Timing] = deque(maxlen=_WINDOW)
        self._first_prob = 0.5  # the running mean of the probability of the drafter's likeliest first token

    def width(self, beam: Beam) -> int:
        """How many nodes of each frontier are worth extending. It is 0 if the next step would not repay its time."""
        probs, uncovered, by_drafter = beam.prospects()
        if beam.depth == 1:
            for prob in probs[by_drafter[:, 0], 0].tolist():
                self._first_prob += _SMOOTHING * (prob - self._first_prob)
        if np.maximum(uncovered * self._first_prob - self.node_price, 0).sum() <= self.step_price:
            return 0
        return math.ceil(np.count_nonzero(probs > self.node_price) / len(probs))

    def prune(self, scores: Tensor) -> list[int]:
        """How many of each sequence's nodes are likely enough to verify, given their `scores` [batch, nodes]."""
        return (scores > math.log(self.node_price)).sum(dim=1).tolist()

    def record(self, outcome: Outcome) -> None:
        timing = _Timing(
            rows=sum(1 + verdict.drafted for verdict in outcome.verdicts),
            verify_seconds=outcome.seconds - outcome.draft_seconds,
            step_seconds=outcome.steps and outcome.draft_seconds / outcome.steps,
            tokens=sum(len(verdict.tokens) for verdict in outcome.verdicts),
            seconds=outcome.seconds,
        )
        self._timings.append(timing)

    def update_prices(self) -> None:
        if len(self._timings) < 2:
            return
        rows, verify_seconds, step_seconds, tokens, seconds = np.array(self._timings).T
        rate = tokens.sum() / seconds.sum()
        if steps := sorted(step_seconds[step_seconds > 0]):
            self.step_price = rate * steps[len(steps) // 4]  # A stall can only add time, so take the lower quartile.
        row_seconds = _median_slope(np.diff(rows), np.diff(verify_seconds))
        price = _UNTIMED_PRICE if row_seconds is None else rate * row_seconds
        self.node_price = min(max(price, _LOWEST_NODE_PRICE), _HIGHEST_NODE_PRICE)


def _median_slope(runs: np.ndarray, rises: np.ndarray) -> float | None:
    """The median of rise / run, weighted by the size of the run, or None if every run is 0.

    Differences between consecutive rounds cancel a slow drift in the machine's speed, and the median ignores stalls.
    """
    if not (changed := runs != 0).any():
        return None
    slopes, weights = rises[changed] / runs[changed], abs(runs[changed])
    order = slopes.argsort()
    cumulative = weights[order].cumsum()
    return float(slopes[order[cumulative.searchsorted(cumulative[-1] / 2)]])
