"""How many more steps a timed run can take."""

from collections import deque
from statistics import fmean, median_low

_REMEMBERED_STEPS, _FEWEST_STEPS = 100, 3
_OUTLIER = 3  # times the median step


class Pace:
    """The mean of the recent steps, without the first ones that warm up and the rare ones that something holds up."""

    def __init__(self, deadline: float, validate_every: int, pause: float) -> None:
        self.deadline, self.validate_every = deadline, validate_every
        self.steps: deque[float] = deque(maxlen=_REMEMBERED_STEPS)  # in seconds
        self.pause = pause  # the seconds of the latest validation, with its checkpoint

    def affordable(self, now: float) -> float | None:
        """None while it is too early to tell. The last validation and checkpoint come before the deadline too."""
        if len(self.steps) < _FEWEST_STEPS:
            return None if now < self.deadline else 0.0
        longest = _OUTLIER * median_low(self.steps)
        step = fmean(seconds for seconds in self.steps if seconds <= longest) + self.pause / self.validate_every
        return (self.deadline - now - self.pause) / max(step, 1e-9)
