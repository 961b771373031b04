"""What the measurements hand to the report. Nothing here needs torch, which only the worker loads."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Work:
    """The least that one pass must do: its matrix products, and reading its weights and its KV cache once."""

    flops: float
    bytes_read: float = 0


@dataclass(frozen=True)
class Card:
    bytes_per_second: float
    flops_per_second: float

    def seconds(self, *passes: Work) -> float:
        """The roofline: each pass takes as long as the slower of its arithmetic and its reading."""
        return sum(max(each.flops / self.flops_per_second, each.bytes_read / self.bytes_per_second) for each in passes)


@dataclass(frozen=True)
class Figure:
    value: float
    path: str  # how it ran
    detail: str  # on what
    limit: float | None = None


@dataclass(frozen=True)
class Failure:
    error: str
