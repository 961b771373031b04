"""The clocks of `draftsmith doctor`."""

from draftsmith.doctor.timing import matmul_rate, timed

__all__ = ["matmul_rate", "timed"]
