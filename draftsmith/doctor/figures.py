"""The results of measurements, and how they are printed. Nothing here needs torch."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Work:
    """The least that one pass must do: its matrix products, and reading its weights and its KV cache once."""

    flops: float
    bytes_read: float = 0


@dataclass(frozen=True)
class DeviceLimits:
    bytes_per_second: float
    flops_per_second: float

    def seconds(self, *passes: Work) -> float:
        """The roofline: each pass takes as long as the slower of its arithmetic and its reading."""
        return sum(max(work.flops / self.flops_per_second, work.bytes_read / self.bytes_per_second) for work in passes)


@dataclass(frozen=True)
class Figure:
    value: float
    path: str  # the code path that ran
    detail: str  # the workload
    limit: float | None = None  # the value that the device's roofline allows


def described(machine: dict[str, Any]) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    rates = f"{number(machine['bytes_per_second'] / 1e9)} GB/s, {number(machine['flops_per_second'] / 1e12)} TFLOP/s"
    return f"{machine['device']}, measured at {rates}.\n{versions}."


def number(value: float | None) -> str:
    return "" if value is None else f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
