"""What a round costs on this machine by its size, in plain steps, learnt from the rounds themselves.

Only the ratio of two consecutive rounds' times is used, so whatever slows all sizes alike, such as a longer context
or a busy machine, cancels. The ratios feed a Kalman filter over the curve's slopes. It measures how noisy they are,
and the noisier they are the more it keeps to what it knew.
"""

import math
from collections import deque
from collections.abc import Sequence
from statistics import median

import numpy as np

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


class CostCurve:
    """For one batch size. Sizes are draft nodes for each sequence, and the log cost is linear between the `knots`."""

    def __init__(self, knots: Sequence[float], guess: np.ndarray | None = None) -> None:
        self.knots = np.array(knots, float)
        self._widths, spans = np.diff(self.knots), np.diff(np.log1p(self.knots))
        self._prior_rises = _SLOPE * spans if guess is None else np.diff(np.log(guess))
        self._prior = np.diag((_OWN_SPREAD * spans + _STEP_SPREAD) ** 2) + _COMMON_SPREAD**2 * np.outer(spans, spans)
        self.rises, self.covariance = self._prior_rises.copy(), self._prior.copy()  # of the log cost, knot to knot
        self.largest = 0.0  # size that has run
        self._surprises = deque([_FIRST_NOISE], maxlen=15)
        self._last: tuple[int, float, float] | None = None
        self._rounds = 0
        self._logs = np.append(0, self.rises.cumsum())

    @property
    def frontier(self) -> float:
        """The largest size worth trying: twice the tokens of any pass so far."""
        return 2 * self.largest + 1

    def costs(self, sizes: np.ndarray | Sequence[float]) -> np.ndarray:
        return np.exp(np.interp(sizes, self.knots, self._logs))

    def for_batch(self, ratio: float, knots: Sequence[float]) -> "CostCurve":
        """A first guess for a batch `ratio` times this one's size, from passes of as many tokens."""
        sizes, costs = ratio * (1 + np.array(knots, float)) - 1, np.exp(np.append(0, self.rises.clip(0).cumsum()))
        # Beyond its ends the curve goes on in straight lines.
        slopes = np.diff(costs) / self._widths
        beyond = min(slopes[0], 0.7) * sizes.clip(max=0) + slopes[-1] * (sizes - self.knots[-1]).clip(0)
        return CostCurve(knots, np.interp(sizes, self.knots, costs) + beyond)

    def record(self, sequences: int, size: float, seconds: float) -> None:
        now = math.log(max(seconds, 1e-9))
        if self._last and self._last[0] == sequences:
            self._update(self._covered(size) - self._covered(self._last[1]), now - self._last[2])
        self._last, self.largest, self._rounds = (sequences, size, now), max(self.largest, size), self._rounds + 1
        self.rises += _FORGETTING * (self._prior_rises - self.rises)
        self.covariance += _FORGETTING * (self._prior - self.covariance)
        doubt = np.minimum(np.sqrt(self.covariance.diagonal()), _MOST_DOUBT * abs(self.rises))
        rises = self.rises + _CAUTION[self._rounds % len(_CAUTION)] * doubt
        self._logs[1:] = np.maximum(rises, 0).cumsum()  # more nodes never cost less

    def _covered(self, size: float) -> np.ndarray:
        """The share of each stretch between knots that lies below `size`."""
        return np.minimum(np.maximum((size - self.knots[:-1]) / self._widths, 0), 1)

    def _update(self, between: np.ndarray, log_ratio: float) -> None:
        surprise = log_ratio - float(between @ self.rises)
        spread = self.covariance @ between
        doubt = float(between @ spread)  # the variance that the curve's own uncertainty explains
        noise = max(1.5 * median(self._surprises), _LEAST_NOISE) ** 2
        self._surprises.append(abs(surprise) * (noise / (noise + doubt)) ** 0.5)
        gain = spread / max(doubt + noise, (surprise / _OUTLIER) ** 2)
        self.rises += gain * surprise
        self.covariance -= gain[:, None] * spread
