"""How many more steps a timed run can take."""

from collections import deque
from statistics import median_low

_REMEMBERED_STEPS, _FEWEST_STEPS = 31, 3


class Pace:
    """The median of the recent steps, which neither a first step that warms up nor a rare slow one can move."""

    def __init__(self, deadline: float, validate_every: int, pause: float) -> None:
        self.deadline, self.validate_every = deadline, validate_every
        self.steps: deque[float] = deque(maxlen=_REMEMBERED_STEPS)  # in seconds
        self.pause = pause  # the seconds of the latest validation, with its checkpoint

    def affordable(self, now: float) -> float | None:
        """None while it is too early to tell. The last validation and checkpoint come before the deadline too."""
        if len(self.steps) < _FEWEST_STEPS:
            return None if now < self.deadline else 0.0
        step = median_low(self.steps) + self.pause / self.validate_every
        return (self.deadline - now - self.pause) / max(step, 1e-9)
