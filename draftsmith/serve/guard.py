"""The latency guard: it pauses speculation if that, rather than the load, makes the p99 time per token too high."""

from collections import deque
from collections.abc import Sequence
from typing import Literal

State = Literal["on", "checking", "off"]

_FEWEST_ROUNDS, _FEWEST_TOKENS = 16, 100  # A percentile needs at least this many of both.
_KEPT_ROUNDS = 128
_SHORTEST_WAIT, _LONGEST_WAIT = 5.0, 120.0  # seconds of decoding
_CLEARLY_FASTER = 0.9


class Guard:
    """When the limit is exceeded, the guard tries plain decoding. If that is no faster, speculation resumes.

    Either decision holds for a while. That wait doubles each time, until speculation meets the limit again.
    """

    def __init__(self, limit: float) -> None:
        self.limit = limit  # seconds
        self.state: State = "on"
        self.trips = 0
        self._rounds: deque[tuple[float, Sequence[int]]] = deque(maxlen=_KEPT_ROUNDS)
        self._breach = 0.0  # the percentile that is being checked
        self._wait, self._left = _SHORTEST_WAIT, 0.0
        self._resuming = False

    def record(self, seconds: float, tokens: Sequence[int]) -> None:
        """Record one round's time, and the tokens that each sequence gained in it."""
        if self._left > 0:
            self._left -= seconds
            self.state = "on" if self._left <= 0 else self.state
            return
        if self._resuming:  # In this round the drafter caught up on all that it had missed, so it is not typical.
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
        """A token's time is its round's time, divided by the tokens that its sequence gained in that round."""
        times = sorted(seconds / count for seconds, tokens in self._rounds for count in tokens for _ in range(count))
        if len(self._rounds) < _FEWEST_ROUNDS or len(times) < _FEWEST_TOKENS:
            return None
        return times[-1 - len(times) // 100]
