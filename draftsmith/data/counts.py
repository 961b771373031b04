"""What was left out on the way from rows to training data."""

from collections import Counter
from dataclasses import dataclass, field, fields
from typing import Any, Self

from draftsmith.progress import log, warn

_MOST_REASONS = 20


@dataclass
class Counts:
    skipped: Counter[str] = field(default_factory=Counter)  # rows and turns, by reason
    dropped: Counter[str] = field(default_factory=Counter)  # parts that the template does not print, by kind
    answers: int = 0
    cut_off: int = 0  # answers that the length limit ended

    def __add__(self, other: Self) -> Self:
        return type(self)(*(getattr(self, count.name) + getattr(other, count.name) for count in fields(self)))

    def skip(self, reason: str) -> None:
        """The number of distinct reasons is capped, because a template's error message may quote the row."""
        self.skipped[reason if reason in self.skipped or len(self.skipped) < _MOST_REASONS else "other reasons"] += 1

    def add_answer(self, cut_off: bool) -> None:
        self.answers, self.cut_off = self.answers + 1, self.cut_off + cut_off

    def report(self, longer: str) -> None:
        """`longer` says how to get longer answers."""
        if self.skipped:
            warn(f"Skipped {self.skipped.total():,} ({listed(self.skipped)}).")
        if self.dropped:
            warn(f"The chat template leaves out, and so nothing is learned from: {listed(self.dropped)}.")
        cut = f"{self.cut_off:,} of {self.answers:,} answers were cut off by the length limit"
        if 2 * self.cut_off > self.answers:
            warn(f"{cut}, so a drafter will see few endings, and of a reasoning model only reasoning. {longer}")
        elif self.cut_off:
            log(f"{cut}.")


def listed(counts: Counter[str]) -> str:
    return "; ".join(f"{name.rstrip('.')}: {count:,}" for name, count in counts.most_common())


def skipped_rows(stage: str, rows: int, reasons: Counter[str]) -> dict[str, Any]:
    """An entry for `skipped` in the results. Reasons may quote rows, so they are values: keys go to trackers."""
    by_reason = [{"reason": reason, "rows": count} for reason, count in reasons.most_common()]
    return {stage: {"rows": reasons.total(), "of": rows, "reasons": by_reason}} if reasons else {}
