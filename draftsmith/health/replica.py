"""Reading one server's counters, interval by interval. It is sent no request but that for its metrics."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Literal

from draftsmith.data.chat.template import ChatOptions
from draftsmith.distill.endpoint import Endpoint, RowRefused
from draftsmith.errors import DraftsmithError
from draftsmith.evaluate.served import engine_behind, no_counters
from draftsmith.formats.engines.counters import Counters, DraftCounts

_PATIENCE = 10.0  # seconds


@dataclass(frozen=True)
class Activity:
    """What servers did in some time."""

    counts: DraftCounts = field(default_factory=lambda: DraftCounts(0, 0, 0))
    accepted_by_position: Counter[int] = field(default_factory=Counter)
    longest: int = 0  # the longest draft that they may make, if they tell

    def __add__(self, other: "Activity") -> "Activity":
        by_position = self.accepted_by_position + other.accepted_by_position
        return Activity(self.counts + other.counts, by_position, max(self.longest, other.longest))


@dataclass(frozen=True)
class Reading:
    state: Literal["up", "restarted", "down", "without a drafter"]
    activity: Activity = field(default_factory=Activity)
    running: int = 0  # requests, at the interval's end


class Replica:
    def __init__(self, url: str) -> None:
        self.endpoint = Endpoint(url, "", ChatOptions(), connections=1, retries=0)
        self._last: Counters | None = None
        self.problem: DraftsmithError | None = None  # why the latest reading was of no use

    def close(self) -> None:
        self.endpoint.close()

    def read(self) -> Reading:
        """Return what happened since the last reading that succeeded. The first one counts nothing."""
        try:
            engine = engine_behind(metrics := self.endpoint.metrics(_PATIENCE))
        except (DraftsmithError, RowRefused) as error:
            self.problem = DraftsmithError(str(error))
            return Reading("down")
        self.problem = None
        if not engine:  # A proxy may answer for a server that is starting.
            self.problem = no_counters(self.endpoint)
            return Reading("down")
        after, nothing = engine.counters(metrics), Counters.parse("", "")
        running = after.sums[engine.running_gauge]
        if engine.counts_from_the_start and not after.has_drafter:
            self.problem = no_counters(self.endpoint)
            return Reading("without a drafter", running=running)
        has_restarted = self._last is not None and after.follows_restart(self._last)
        before, self._last = nothing if has_restarted else self._last or after, after
        by_position = after.accepted_by_position - before.accepted_by_position
        activity = Activity(engine.draft_counts(before, after), by_position, len(after.accepted_by_position))
        return Reading("restarted" if has_restarted else "up", activity, running)
