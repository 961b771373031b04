"""How many more steps a timed run can take."""

from collections import deque
from statistics import fmean, median_low

FEWEST_STEPS = 3  # that tell the pace
_REMEMBERED_STEPS = 100
_OUTLIER, _MOST_OUTLIERS = 3, 2  # times the median step, and how many such steps are taken for accidents


class Pace:
    """The mean of the recent steps, without one or two that warmed up or were held up. Slow ones that recur count."""

    def __init__(self, deadline: float, validate_every: int, pause: float) -> None:
        self.deadline, self.validate_every = deadline, validate_every
        self.steps: deque[float] = deque(maxlen=_REMEMBERED_STEPS)  # in seconds
        self.pause = pause  # the seconds of the latest validation, with its checkpoint

    def affordable(self, now: float) -> float | None:
        """None while it is too early to tell. The last validation and checkpoint come before the deadline too."""
        if len(self.steps) < FEWEST_STEPS:
            return None if now < self.deadline else 0.0
        ordered, longest = sorted(self.steps), _OUTLIER * median_low(self.steps)
        usual = ordered[:-_MOST_OUTLIERS] + [seconds for seconds in ordered[-_MOST_OUTLIERS:] if seconds <= longest]
        return (self.deadline - now - self.pause) / max(fmean(usual) + self.pause / self.validate_every, 1e-9)
