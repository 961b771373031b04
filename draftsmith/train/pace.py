"""Estimating how many more steps a timed run can take."""

from collections import deque
from statistics import fmean, median_low

FEWEST_STEPS = 3  # It takes this many steps to estimate the pace.
_REMEMBERED_STEPS = 100
# A step is an outlier if it takes more than the first number times the median. At most the second number of them are
# ignored.
_OUTLIER, _MOST_OUTLIERS = 3, 2


class Pace:
    """The mean duration of the recent steps.

    One or two steps that were warming up or were held up are ignored, but slow steps that recur do count.
    """

    def __init__(self, deadline: float, validate_every: int, pause: float) -> None:
        self.deadline, self.validate_every = deadline, validate_every
        self.steps: deque[float] = deque(maxlen=_REMEMBERED_STEPS)  # The durations are in seconds.
        self.pause = pause  # This is how many seconds the latest validation took, with its checkpoint.

    def affordable(self, now: float) -> float | None:
        """Return how many more steps fit before the deadline, or None while it is too early to tell.

        The last validation and checkpoint must also finish before the deadline.
        """
        if len(self.steps) < FEWEST_STEPS:
            return None if now < self.deadline else 0.0
        ordered, longest = sorted(self.steps), _OUTLIER * median_low(self.steps)
        usual = ordered[:-_MOST_OUTLIERS] + [seconds for seconds in ordered[-_MOST_OUTLIERS:] if seconds <= longest]
        return (self.deadline - now - self.pause) / max(fmean(usual) + self.pause / self.validate_every, 1e-9)
