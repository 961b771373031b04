"""Where a run's time goes."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field


@dataclass
class Timesheet:
    started: float  # on the monotonic clock
    phases: dict[str, float] = field(default_factory=dict)

    def seconds(self) -> dict[str, float]:
        """By phase, with what none accounts for as `other`."""
        return self.phases | {"other": max(0.0, time.monotonic() - self.started - sum(self.phases.values()))}


_open: ContextVar[Timesheet | None] = ContextVar("timesheet", default=None)


@contextmanager
def keeping(timesheet: Timesheet | None) -> Iterator[None]:
    token = _open.set(timesheet)
    try:
        yield
    finally:
        _open.reset(token)


@contextmanager
def spent_on(phase: str) -> Iterator[None]:
    """A phase within another counts toward the outer one, so the steps that try a method are not training steps."""
    timesheet, started = _open.get(), time.monotonic()
    with keeping(None):
        yield
    if timesheet:
        timesheet.phases[phase] = timesheet.phases.get(phase, 0.0) + time.monotonic() - started


def seconds_spent() -> dict[str, float] | None:
    return timesheet.seconds() if (timesheet := _open.get()) else None
