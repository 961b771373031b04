"""The outcome of comparing a fast path with its reference."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal, Self

from draftsmith.errors import first_line


@dataclass(frozen=True)
class Check:
    name: str  # of the fast path, as the subject of a sentence
    status: Literal["passed", "wrong", "failed", "unused"]
    reason: str = ""  # in fixed words. For a path that raised, the class of its error
    message: str = ""  # of that error, which may name the user's files

    @classmethod
    def of(cls, name: str, disagreement: Callable[[], str | None]) -> Self:
        """`disagreement` runs the path, and says what is wrong with its result, if anything."""
        try:
            reason = disagreement()
        except Exception as error:  # noqa: BLE001  # a compiler or a driver may raise anything
            return cls(name, "failed", type(error).__name__, first_line(error))
        return cls(name, "wrong", reason) if reason else cls(name, "passed")

    def indispensable(self) -> Self:
        """For a path with no slower one behind it, to fail is as bad as to be wrong."""
        return replace(self, status="wrong") if self.status == "failed" else self

    @property
    def passed(self) -> bool:
        return self.status == "passed"

    @property
    def problem(self) -> str:
        return f"{self.name} failed ({self.message})" if self.status == "failed" else f"{self.name} {self.reason}"
