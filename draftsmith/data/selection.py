"""Choosing the records of a log by their fields and their time, and counting what the chosen ones hold."""

import json
import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from draftsmith.data.limits import UnusableRow
from draftsmith.data.records.logs import logged_fields, logged_time
from draftsmith.data.records.times import bound, shown
from draftsmith.data.records.values import follow
from draftsmith.data.rows import Logged

_MOST_NAMES, _LISTED = 1000, 8


class Selection:
    """The filters of one pass over a source. An age is counted from the start of the pass."""

    def __init__(self, where: Mapping[str, str], since: str | None, until: str | None) -> None:
        self.where, self.is_timed = where, bool(since or until)
        self.start, self.end = bound(since) if since else -math.inf, bound(until, is_end=True) if until else math.inf
        self.left_out = 0
        self._others: Counter[str] = Counter()  # what the records that were left out have instead
        self._span = Census()

    def takes(self, record: dict[str, Any]) -> bool:
        if not (self.where or self.is_timed):
            return True
        fields = logged_fields(record)
        for name, wanted in self.where.items():
            value = follow(record, name) if "." in name else fields.get(name)
            if (text := value if isinstance(value, str) else json.dumps(value, default=str)) != wanted:
                _count(self._others, f"no {name}" if value is None else f"{name}:{text:.80}")
                self.left_out += 1
                return False
        if not self.is_timed:
            return True
        if (time := logged_time(fields)) is None:
            raise UnusableRow("no timestamp, which since= and until= need")
        if not (is_within := self.start <= time < self.end):
            self._span.add(Logged(time=time))
            self.left_out += 1
        return is_within

    def describe(self) -> str:
        """Say what was left out, which shows a mistyped filter."""
        found = [_listed(self._others)] * bool(self._others) + [f"others from {self._span.dates}"] * bool(
            self._span.dates
        )
        return f"{self.left_out:,} rows ({'; '.join(found)})" if self.left_out else ""


@dataclass
class Census:
    """What the requests that were read say of themselves."""

    rows: int = 0
    structured: int = 0
    models: Counter[str] = field(default_factory=Counter)
    first: float = math.inf
    last: float = -math.inf

    def add(self, logged: Logged) -> None:
        self.rows, self.structured = self.rows + 1, self.structured + logged.is_structured
        if logged.model:
            _count(self.models, logged.model)
        if logged.time:
            self.first, self.last = min(self.first, logged.time), max(self.last, logged.time)

    @property
    def dates(self) -> str:
        return f"{shown(self.first)} to {shown(self.last)}" if self.first <= self.last else ""

    def on_models(self) -> str | None:
        if len(self.models) < 2:
            return None
        return (
            f"The requests went to several models ({_listed(self.models)}), and a drafter is for one model's traffic. "
            f"Choose it after the path, as in PATH,where=model:{self.models.most_common(1)[0][0]}."
        )

    def on_structured_output(self) -> str | None:
        if not self.structured:
            return None
        return (
            f"{self.structured:,} of {self.rows:,} requests ask for structured output. Here they are answered without "
            "their grammar, while an engine also rejects drafts that break it. So the predicted speedup may not hold "
            "for them, and `draftsmith monitor` shows the real acceptance."
        )


def _count(names: Counter[str], name: str) -> None:
    names[name if name in names or len(names) < _MOST_NAMES else "others"] += 1


def _listed(names: Counter[str]) -> str:
    return ", ".join(f"{name}: {count:,}" for name, count in names.most_common(_LISTED))
