"""A run's learning curve, and what it predicts about training for twice as long.

The accepted length grows about linearly in the logarithm of the steps. Only points from before the learning rate decays
are compared, since the decay brings a gain of its own that a longer run gets too.
"""

import math
from collections.abc import Sequence
from itertools import accumulate, count, takewhile
from operator import mul
from pathlib import Path

import numpy as np

from draftsmith.train.batches.order import DECAY_SHARE
from draftsmith.train.tracking.metrics import read_metrics

CURVE = "curve"  # Validations that serve only the curve are logged under this section of the metrics.
_FIRST_STEP, _POINTS, _CHAIN = 8, 4, 4
_FRESH_EPOCHS = 2
_LEAST_GROWTH = 0.02  # Growth below this is within the noise of a validation.


def fresh_steps(lengths: Sequence[int], batch_tokens: int) -> float:
    """Return how many steps pass before repeated data flattens the curve.

    A longer run writes more data, so it would not flatten at that point.
    """
    return _FRESH_EPOCHS * sum(map(int, lengths)) / batch_tokens


def is_on_curve(step: int, steps: int, fresh: float = math.inf) -> bool:
    """Return whether the curve gets a point at this step. Its points are at the last few powers of two."""
    end = _end(steps, fresh)
    return step.bit_count() == 1 and max(_FIRST_STEP, end / 2**_POINTS) <= step <= end


def growth(metrics: Path, fresh: float = math.inf) -> float | None:
    """Return the share by which a round's accepted draft tokens grow each time the steps double.

    Return None if the curve is too short or too noisy to show a rise. That does not mean that more time would gain
    nothing.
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
    """Return the expected number of accepted tokens in a chain, if acceptance at each depth is independent.

    The deepest validated acceptance stands in for the depths beyond it.
    """
    return sum(accumulate((shares[min(at, len(shares) - 1)] for at in range(_CHAIN)), mul))
