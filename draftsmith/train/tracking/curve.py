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

from draftsmith.train.batches.order import DECAY_SHARE
from draftsmith.train.tracking.metrics import read_metrics

CURVE = "curve"  # in the metrics, the section of validations that serve only this
_FIRST_STEP, _POINTS, _CHAIN = 8, 4, 4
_FRESH_EPOCHS = 2
_LEAST_GROWTH = 0.02  # less than this is within the noise of a validation


def fresh_steps(lengths: Sequence[int], batch_tokens: int) -> float:
    """Those before repeating the data flattens the curve. A longer run writes more data, and so does not meet that."""
    return _FRESH_EPOCHS * sum(map(int, lengths)) / batch_tokens


def is_on_curve(step: int, steps: int, fresh: float = math.inf) -> bool:
    """At the last few powers of two."""
    end = _end(steps, fresh)
    return step.bit_count() == 1 and max(_FIRST_STEP, end / 2**_POINTS) <= step <= end


def growth(metrics: Path, fresh: float = math.inf) -> float | None:
    """The share by which the accepted draft tokens of a round grow with each doubling.

    None if the curve is too short or too noisy to show a rise, which is no evidence that more time would gain nothing.
    """
    lines = read_metrics(metrics)
    points = {line["step"]: _accepted(shares) for line in lines if (shares := _acceptance(line))}
    last = max(points, default=0)
    flat = {step: value for step, value in points.items() if _FIRST_STEP <= step <= _end(last, fresh)}
    if len(flat) < 2 or not points[last]:
        return None
    slope, _ = np.polyfit([math.log2(step) for step in flat], list(flat.values()), 1)
    return share if (share := float(slope) / points[last]) >= _LEAST_GROWTH else None


def _end(steps: int, fresh: float) -> float:
    return min((1 - DECAY_SHARE) * steps, max(fresh, 4 * _FIRST_STEP))


def _acceptance(line: dict[str, float]) -> list[float]:
    section = CURVE if f"{CURVE}/acceptance_1" in line else "validation"
    return [line[key] for key in takewhile(line.__contains__, (f"{section}/acceptance_{at}" for at in count(1)))]


def _accepted(shares: Sequence[float]) -> float:
    """Of a chain, if each depth's acceptance held independently. The last one stands for those not validated."""
    return sum(accumulate((shares[min(at, len(shares) - 1)] for at in range(_CHAIN)), mul))
