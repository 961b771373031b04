"""Clocks that wait for the device."""

import time
from collections.abc import Callable
from typing import TypeVar

import torch

T = TypeVar("T")

_CALLS, _TRIALS = 8, 5


def timed(work: Callable[[], T], device: torch.device) -> tuple[T, float]:
    """The result, and the seconds until the device has finished with it."""
    _wait(device)
    started, result = time.perf_counter(), work()
    _wait(device)
    return result, time.perf_counter() - started


def fastest(operation: Callable[[], object], device: torch.device) -> float:
    """The best time of one call. Each trial queues several calls, so that the final wait hardly counts."""

    def trial() -> None:
        for _ in range(_CALLS):
            operation()

    return min(timed(trial, device)[1] for _ in range(_TRIALS)) / _CALLS


def matmul_rate(side: int, dtype: torch.dtype, device: torch.device) -> float:
    """FLOP/s of a linear layer on square matrices. They are random, since a GPU multiplies zeros at a higher clock."""
    inputs, weight = torch.randn(2, side, side, dtype=dtype, device=device)
    return 2 * side**3 / fastest(lambda: torch.nn.functional.linear(inputs, weight), device)


def _wait(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
