"""Switching speculation off while it, and not the load, breaks a limit on the 99th percentile of time per token."""

from collections import deque
from collections.abc import Sequence
from typing import Literal

State = Literal["on", "checking", "off"]

_FEWEST_ROUNDS, _FEWEST_TOKENS = 16, 100  # before a percentile is believed
_KEPT_ROUNDS = 128
_SHORTEST_WAIT, _LONGEST_WAIT = 5.0, 120.0  # seconds of decoding
_CLEARLY_FASTER = 0.9


class Guard:
    """After a breach it checks, by decoding plainly. If that is no faster, speculation was not the cause, and resumes.
    Either way it waits before it tries again, twice as long each time until the limit holds."""

    def __init__(self, limit: float) -> None:
        self.limit = limit  # seconds
        self.state: State = "on"
        self.trips = 0
        self._rounds: deque[tuple[float, Sequence[int]]] = deque(maxlen=_KEPT_ROUNDS)
        self._breach = 0.0  # the percentile that is being checked
        self._wait, self._left = _SHORTEST_WAIT, 0.0
        self._resuming = False

    def record(self, seconds: float, tokens: Sequence[int]) -> None:
        """One round's time, and the tokens that each sequence gained in it."""
        if self._left > 0:
            self._left -= seconds
            self.state = "on" if self._left <= 0 else self.state
            return
        if self._resuming:  # the drafter prefilled all that it had missed, which says nothing about later rounds
            self._resuming = False
            return
        self._rounds.append((seconds, tokens))
        if (p99 := self._p99()) is None:
            return
        if self.state == "checking":
            self.state = "off" if p99 <= max(self.limit, _CLEARLY_FASTER * self._breach) else "on"
            self.trips += self.state == "off"
            self._left, self._wait = self._wait, min(2 * self._wait, _LONGEST_WAIT)
            self._resuming = True
            self._rounds.clear()
        elif p99 > self.limit:
            self.state, self._breach = "checking", p99
            self._rounds.clear()
        elif len(self._rounds) == _KEPT_ROUNDS:
            self._wait = _SHORTEST_WAIT

    def _p99(self) -> float | None:
        """Each token takes its round's time, divided by the tokens that its sequence gained with it."""
        times = sorted(seconds / count for seconds, tokens in self._rounds for count in tokens for _ in range(count))
        if len(self._rounds) < _FEWEST_ROUNDS or len(times) < _FEWEST_TOKENS:
            return None
        return times[-1 - len(times) // 100]
