"""A run's learning curve, and what it says about training for twice as long.

The accepted length grows about linearly in the logarithm of the steps. Only points before the learning rate falls are
compared, since the fall brings a gain of its own that a longer run gets too.
"""

import math
from collections.abc import Sequence
from itertools import accumulate, count, takewhile
from operator import mul
from pathlib import Path

import numpy as np

from draftsmith.train.metrics import read_metrics
from draftsmith.train.order import DECAY_SHARE

CURVE = "curve"  # in the metrics, the section of validations that serve only this
_FIRST_STEP, _POINTS, _CHAIN = 8, 4, 4


def is_on_curve(step: int, steps: int) -> bool:
    """At the last few powers of two."""
    flat = (1 - DECAY_SHARE) * steps
    return step.bit_count() == 1 and max(_FIRST_STEP, flat / 2**_POINTS) <= step <= flat


def growth(metrics: Path) -> float | None:
    """The share by which the accepted draft tokens of a round grow with each doubling. None for too short a run."""
    lines = read_metrics(metrics)
    points = {line["step"]: _accepted(shares) for line in lines if (shares := _acceptance(line))}
    last = max(points, default=0)
    flat = {step: value for step, value in points.items() if _FIRST_STEP <= step <= (1 - DECAY_SHARE) * last}
    if len(flat) < 2 or not points[last]:
        return None
    slope, _ = np.polyfit([math.log2(step) for step in flat], list(flat.values()), 1)
    return max(0.0, float(slope)) / points[last]


def _acceptance(line: dict[str, float]) -> list[float]:
    section = CURVE if f"{CURVE}/acceptance_1" in line else "validation"
    return [line[key] for key in takewhile(line.__contains__, (f"{section}/acceptance_{at}" for at in count(1)))]


def _accepted(shares: Sequence[float]) -> float:
    """Of a chain, if each depth's acceptance held independently. The last one stands for those not validated."""
    return sum(accumulate((shares[min(at, len(shares) - 1)] for at in range(_CHAIN)), mul))
