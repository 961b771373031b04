"""What a round costs on this machine by its size, in plain steps, learnt from the rounds themselves.

Only the ratio of two consecutive rounds' times is used, so whatever slows all sizes alike, such as a longer context
or a busy machine, cancels. The ratios feed a Kalman filter over log costs. It measures how noisy they are,
and the noisier they are the more it keeps to what it knew.
"""

import math
from collections import deque
from collections.abc import Sequence
from statistics import median

import numpy as np

from draftsmith.decode.tree import Shape

# The prior, in log cost for each unit of log(1 + nodes): a node is cheap, since the weights are read in any case.
# A machine that is bound by arithmetic is so at all larger sizes too, so most of the doubt is common to the slopes.
_SLOPE, _COMMON_SPREAD, _OWN_SPREAD = 0.2, 0.3, 0.12
_STEP_SPREAD = 0.04  # beyond that, at any knot: kernels work in blocks of rows, so the curve has steps
_FORGETTING = 3e-4  # at each round
_LEAST_NOISE, _FIRST_NOISE = 0.01, 0.05  # of a log ratio
_OUTLIER = 2.0  # standard deviations. What a surprise has beyond them counts as noise
# In standard deviations, in turn. Uncertain sizes thus get tried, both larger and smaller ones.
_CAUTION = 0.0, -0.7, 0.0, 0.7
_MOST_DOUBT = 0.5  # of a slope, so that no trial is ruinous

# The prior of a captured round. The price of each part in plain steps, and its standard deviation.
_TREE, _LOOKUP, _STEP, _MERGE = (0.1, 0.2), (0.03, 0.12), (0.12, 0.15), (0.02, 0.03)
_EACH_TREE, _EACH_LOOKUP = (0.002, 0.008), (0.005, 0.02)  # the host's work for each sequence
_ROW = 0.003, 0.004  # of a verifying pass. A GPU multiplies about 300 rows in the time that it reads the weights
_SHAPE_SPREAD = 0.025  # in log cost, of what the parts do not explain
# One stall spoils two ratios. After more outliers in a row the estimates are wrong, maybe by several deviations.
_STALL_OUTLIERS, _WRONG_BY = 2, 3.0
_FIRST_TIMINGS, _TIMED_EVERY = 3, 8  # changes to a shape


class _RatioFilter:
    """Estimates parameters, given log ratios of times that are linear in them."""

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
        """A ratio that is down to noise, such as that of two times of the same work."""
        self._surprises.append(abs(log_ratio))

    def doubt_again(self) -> None:
        self.covariance += _WRONG_BY**2 * self._prior[1]
        self.outliers = 0

    def update(self, between: np.ndarray, log_ratio: float) -> float:
        """The ratio is expected to be `between` @ the parameters. Returns the part of its surprise that is noise."""
        surprise = log_ratio - float(between @ self.mean)
        spread = self.covariance @ between
        doubt = float(between @ spread)  # the variance that the parameters' own uncertainty explains
        noise = max(1.5 * median(self._surprises), _LEAST_NOISE) ** 2
        self.outliers = self.outliers + 1 if (surprise / _OUTLIER) ** 2 > doubt + noise else 0
        gain = spread / max(doubt + noise, (surprise / _OUTLIER) ** 2)
        self.mean += gain * surprise
        self.covariance -= gain[:, None] * spread
        return surprise * (noise / (noise + doubt)) ** 0.5


class CostCurve:
    """For one batch size. Sizes are draft nodes for each sequence, and the log cost is linear between the `knots`."""

    def __init__(self, knots: Sequence[float], guess: np.ndarray | None = None) -> None:
        self.knots = np.array(knots, float)
        self._widths, spans = np.diff(self.knots), np.diff(np.log1p(self.knots))
        self._rises = _RatioFilter(  # of the log cost, knot to knot
            _SLOPE * spans if guess is None else np.diff(np.log(guess)),
            np.diag((_OWN_SPREAD * spans + _STEP_SPREAD) ** 2) + _COMMON_SPREAD**2 * np.outer(spans, spans),
        )
        self.largest = 0.0  # size that has run
        self._last: tuple[int, float, float] | None = None
        self._rounds = 0
        self._logs = np.append(0, self._rises.mean.cumsum())

    @property
    def frontier(self) -> float:
        """The largest size worth trying: twice the tokens of any pass so far."""
        return 2 * self.largest + 1

    def costs(self, sizes: np.ndarray | Sequence[float]) -> np.ndarray:
        return np.exp(np.interp(sizes, self.knots, self._logs))

    def for_batch(self, ratio: float, knots: Sequence[float]) -> "CostCurve":
        """A first guess for a batch `ratio` times this one's size, from passes of as many tokens."""
        sizes = ratio * (1 + np.array(knots, float)) - 1
        costs = np.exp(np.append(0, self._rises.mean.clip(0).cumsum()))
        # Beyond its ends the curve goes on in straight lines.
        slopes = np.diff(costs) / self._widths
        beyond = min(slopes[0], 0.7) * sizes.clip(max=0) + slopes[-1] * (sizes - self.knots[-1]).clip(0)
        return CostCurve(knots, np.interp(sizes, self.knots, costs) + beyond)

    def record(self, sequences: int, size: float, seconds: float) -> None:
        now = math.log(max(seconds, 1e-9))
        if self._last and self._last[0] == sequences:
            between = self._covered(size) - self._covered(self._last[1])
            self._rises.add_noise(self._rises.update(between, now - self._last[2]))
        self._last, self.largest, self._rounds = (sequences, size, now), max(self.largest, size), self._rounds + 1
        self._rises.forget()
        doubt = np.minimum(np.sqrt(self._rises.covariance.diagonal()), _MOST_DOUBT * abs(self._rises.mean))
        rises = self._rises.mean + _CAUTION[self._rounds % len(_CAUTION)] * doubt
        self._logs[1:] = np.maximum(rises, 0).cumsum()  # more nodes never cost less

    def _covered(self, size: float) -> np.ndarray:
        """The share of each stretch between knots that lies below `size`."""
        return np.minimum(np.maximum((size - self.knots[:-1]) / self._widths, 0), 1)


class ShapeCosts:
    """Of whole captured rounds at one batch size. The first shape is plain decoding.

    Shapes are made of the same parts, so their costs are correlated, and timing a few predicts the rest. A new batch
    size starts as far from its prior as a `similar` one has proved to be.
    """

    def __init__(self, shapes: Sequence[Shape], sequences: int, similar: "ShapeCosts | None" = None) -> None:
        nodes, depth, lookup = np.array([(shape.nodes, shape.depth, shape.lookup) for shape in shapes], float).T
        once, each = [nodes > 0, lookup, depth, depth * lookup], [nodes > 0, lookup, nodes]
        parts = np.vstack([once, sequences * np.array(each)]).T
        prices, spreads = np.array([_TREE, _LOOKUP, _STEP, _MERGE, _EACH_TREE, _EACH_LOOKUP, _ROW]).T
        plain = 1 + _ROW[0] * sequences
        self._prior = 1 + parts @ prices / plain
        slopes = parts * spreads / (plain * self._prior[:, None])  # of the log costs, for a deviation of each price
        self._logs = _RatioFilter(np.log(self._prior), slopes @ slopes.T + np.diag((nodes > 0) * _SHAPE_SPREAD**2))
        if similar:
            shift = np.log(similar.costs / similar._prior)
            self._logs.mean += shift
            self._logs.covariance += np.outer(shift, shift)  # this size may not be like it at all
        self.costs: np.ndarray = np.exp(self._logs.mean)
        self.has_run = nodes == 0
        self._changes, self._uncaptured = [0] * len(shapes), set[int]()
        self._last: tuple[int, float] | None = None
        self._rounds = 0  # since the last update

    def variances_beside(self, index: int) -> np.ndarray:
        """Of the log of each cost's ratio to this shape's."""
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
