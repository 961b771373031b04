"""The best chain at every load, for engines that change the draft length with the batch."""

import math
from collections.abc import Callable, Iterable, Sequence
from itertools import groupby

from draftsmith.evaluate.prediction.cost_model import CostModel
from draftsmith.evaluate.result_parts import Load

LOADS = 1, 2, 4, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024


def schedule_of(model_at: Callable[[int], CostModel], loads: Iterable[int]) -> list[Load]:
    """Each load's best chain holds from just above the load before it.

    Chains usually shorten as the load grows. For a mixture of experts they can lengthen, once a batch reads all the
    experts anyway.
    """
    lengths, previous = dict[int, int](), 0
    for load in sorted(set(loads)):
        length = (model := model_at(load)).best_length()
        lengths[previous + 1], previous = length if model.time_per_token(length) < 1 else 0, load
    ranges = groupby(lengths, key=lengths.__getitem__)
    return [{"batch_size": next(starts), "num_speculative_tokens": length} for length, starts in ranges]


def capped(schedule: Sequence[Load], longest: int | None) -> dict[int, int]:
    """Return the lengths by the load from which they hold, or nothing if they leave an engine no choice to make."""
    ranges = groupby(schedule, key=lambda load: min(longest or math.inf, load["num_speculative_tokens"]))
    lengths = {next(loads)["batch_size"]: int(length) for length, loads in ranges}
    return lengths if len(lengths) > 1 else {}


def when_to_stop(schedule: Sequence[Load]) -> str | None:
    """Say above which load plain decoding is faster."""
    if not schedule:
        return None
    if schedule[-1]["num_speculative_tokens"]:
        return "Speculation pays up to the largest load that was considered."
    if len(schedule) == 1:
        return "Speculation pays at no load, so serve without this drafter."
    return f"Above {schedule[-1]['batch_size'] - 1:,} concurrent requests, speculation should be off."
