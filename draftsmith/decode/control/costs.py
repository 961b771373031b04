"""What a round of each shape costs on this machine, in plain steps, learnt from the rounds themselves.

Only the ratio of two consecutive rounds' times is used, so whatever slows all shapes alike cancels, such as a longer
context or a busy machine. The ratios feed a Kalman filter over the log costs. The filter also measures how noisy the
ratios are, and the noisier they are, the less each one moves its estimates.
"""

import math
from collections import deque
from collections.abc import Sequence
from statistics import median

import numpy as np

from draftsmith.decode.tree import Shape

# The prior. Each pair is the price of one part of a round in plain steps, and its standard deviation.
_TREE, _LOOKUP, _STEP, _MERGE = (0.1, 0.2), (0.03, 0.12), (0.12, 0.15), (0.02, 0.03)
_EACH_TREE, _EACH_LOOKUP = (0.002, 0.008), (0.005, 0.02)  # the host's work for each sequence
_ROW = 0.003, 0.004  # one token of the target's pass. A GPU multiplies about 300 in the time that it reads the weights.
_SHAPE_SPREAD = 0.025  # the standard deviation of the log cost that the parts do not explain

_FORGETTING = 3e-4  # In each round, the estimates move this far back towards the prior.
_LEAST_NOISE, _FIRST_NOISE = 0.01, 0.05  # standard deviations of a log ratio
_OUTLIER = 2.0  # The part of a surprise beyond this many standard deviations is treated as noise.
# One stall spoils two ratios. More outliers in a row mean that the estimates are wrong, maybe by several deviations.
_STALL_OUTLIERS, _WRONG_BY = 2, 3.0
# An update takes time too. The first few changes to a shape all cause one, and later there is at most one in 8 rounds.
_FIRST_TIMINGS, _TIMED_EVERY = 3, 8


class _RatioFilter:
    """A Kalman filter for parameters in which the observed log ratios of times are linear."""

    def __init__(self, mean: np.ndarray, covariance: np.ndarray) -> None:
        self._prior = mean, covariance
        self.mean, self.covariance = mean.copy(), covariance.copy()
        self._surprises = deque([_FIRST_NOISE], maxlen=15)
        self.outliers = 0  # in a row

    def forget(self, rounds: int = 1) -> None:
        share = 1 - (1 - _FORGETTING) ** rounds
        self.mean += share * (self._prior[0] - self.mean)
        self.covariance += share * (self._prior[1] - self.covariance)

    def add_noise(self, log_ratio: float) -> None:
        """Record a ratio that differs from 1 only by noise, such as that of two times of the same work."""
        self._surprises.append(abs(log_ratio))

    def doubt_again(self) -> None:
        self.covariance += _WRONG_BY**2 * self._prior[1]
        self.outliers = 0

    def update(self, between: np.ndarray, log_ratio: float) -> None:
        """Observe a log ratio that is expected to equal `between` @ the parameters."""
        surprise = log_ratio - float(between @ self.mean)
        spread = self.covariance @ between
        doubt = float(between @ spread)  # the variance that the parameters' own uncertainty explains
        noise = max(1.5 * median(self._surprises), _LEAST_NOISE) ** 2
        self.outliers = self.outliers + 1 if (surprise / _OUTLIER) ** 2 > doubt + noise else 0
        gain = spread / max(doubt + noise, (surprise / _OUTLIER) ** 2)
        self.mean += gain * surprise
        self.covariance -= gain[:, None] * spread


class ShapeCosts:
    """The costs of whole rounds at one batch size. The first shape is plain decoding, which costs 1.

    Shapes are made of the same parts, so their costs are correlated, and timing a few predicts the rest. A new batch
    size starts from its prior, corrected by as much as that of a `similar` size had to be.
    """

    def __init__(self, shapes: Sequence[Shape], sequences: int, similar: "ShapeCosts | None" = None) -> None:
        nodes, depth, lookup = np.array([(shape.nodes, shape.depth, shape.lookup) for shape in shapes], float).T
        once, per_sequence = [nodes > 0, lookup, depth, depth * lookup], [nodes > 0, lookup, nodes]
        parts = np.vstack([once, sequences * np.array(per_sequence)]).T
        prices, spreads = np.array([_TREE, _LOOKUP, _STEP, _MERGE, _EACH_TREE, _EACH_LOOKUP, _ROW]).T
        plain = 1 + _ROW[0] * sequences
        self._prior = 1 + parts @ prices / plain
        slopes = parts * spreads / (plain * self._prior[:, None])  # how each price's deviation moves the log costs
        self._logs = _RatioFilter(np.log(self._prior), slopes @ slopes.T + np.diag((nodes > 0) * _SHAPE_SPREAD**2))
        if similar:
            shift = np.log(similar.costs / similar._prior)
            self._logs.mean += shift
            self._logs.covariance += np.outer(shift, shift)  # The correction may not hold at this size.
        self.costs: np.ndarray = np.exp(self._logs.mean)
        self.has_run = nodes == 0
        self._changes, self._uncaptured = [0] * len(shapes), set[int]()
        self._last: tuple[int, float] | None = None
        self._rounds = 0  # since the last update

    def variances_beside(self, index: int) -> np.ndarray:
        """For each shape, the variance of the log of its cost divided by that of shape `index`."""
        covariance = self._logs.covariance
        return (covariance.diagonal() + covariance[index, index] - 2 * covariance[index]).clip(0)

    def record(self, index: int, seconds: float, capture_failed: bool) -> bool:
        """Returns whether this was one of the shape's first timings, which may well change a choice."""
        last, self._last, self._rounds = self._last, (index, seconds), self._rounds + 1
        self.has_run[index] = True
        if capture_failed and index not in self._uncaptured:  # Its time says little about any captured shape.
            self._uncaptured.add(index)
            self._logs.covariance[index, index] += 1
        if last is None:
            return False
        if last[0] == index:
            self._logs.add_noise(math.log(seconds / last[1]))
            return False
        self._changes[index] += 1
        is_new = min(self._changes[index], self._changes[last[0]]) <= _FIRST_TIMINGS
        if is_new or self._logs.outliers or self._rounds >= _TIMED_EVERY:
            between = np.zeros(len(self.costs))
            between[index], between[last[0]] = 1, -1
            self._logs.forget(self._rounds)
            self._logs.update(between, math.log(seconds / last[1]))
            if self._logs.outliers > _STALL_OUTLIERS:
                self._logs.doubt_again()
            self.costs, self._rounds = np.exp((self._logs.mean - self._logs.mean[0]).clip(0)), 0
        return is_new
