"""Timing the inputs of the cost model."""

from collections.abc import Sequence
from typing import Any

from draftsmith.decode.stopwatch import Stopwatch
from draftsmith.evaluate.prediction.cost_model import LONGEST
from draftsmith.evaluate.replay import chain_length
from draftsmith.heads.base import Drafter
from draftsmith.models.loading.target import Target


def step_costs(target: Target, drafter: Drafter | None, context: Sequence[int], sequences: int) -> dict[str, Any]:
    """Time the passes of the target and the drafter, and return their costs in plain steps."""
    depth = chain_length(drafter) if drafter else LONGEST // 2
    stopwatch = Stopwatch(target, drafter, context, sequences, longest := max(LONGEST, depth))
    *passes, first, deepest = stopwatch.medians(
        [*map(stopwatch.verify, range(longest + 1)), stopwatch.draft(1), stopwatch.draft(depth)]
    )
    further = max(0.0, deepest - first) / (depth - 1) if depth > 1 else 0.0
    return {
        "plain_step_seconds": passes[0],
        "verify": [seconds / passes[0] for seconds in passes],
        "first_draft_step": first / passes[0],
        "further_draft_step": further / passes[0],
    }
