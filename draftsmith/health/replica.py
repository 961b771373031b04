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
    state: Literal["up", "restarted", "down"]
    activity: Activity = field(default_factory=Activity)
    running: int = 0  # requests, at the interval's end


class Replica:
    """The first reading must succeed, since a failure then is more likely a wrong address than an outage."""

    def __init__(self, url: str) -> None:
        self.endpoint = Endpoint(url, "", ChatOptions(), connections=1, retries=0)
        try:
            if not (engine := engine_behind(metrics := self.endpoint.metrics(_PATIENCE))):
                raise no_counters(self.endpoint)
            self.engine, self._last = engine, engine.counters(metrics)
            if engine.counts_from_the_start and not self._last.has_drafter:
                raise no_counters(self.endpoint)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self.endpoint.close()

    def read(self) -> Reading:
        """Return what happened since the last reading that succeeded."""
        try:
            after = self.engine.counters(self.endpoint.metrics(_PATIENCE))
        except (DraftsmithError, RowRefused):
            return Reading("down")
        if not after.sums:  # A proxy answers for a server that is starting.
            return Reading("down")
        has_restarted = after.follows_restart(self._last)
        before, self._last = Counters.parse("", "") if has_restarted else self._last, after
        by_position = after.accepted_by_position - before.accepted_by_position
        activity = Activity(self.engine.draft_counts(before, after), by_position, len(after.accepted_by_position))
        return Reading("restarted" if has_restarted else "up", activity, after.sums[self.engine.running_gauge])
