"""The paired comparison of two drafters' acceptance on the same answers. Every choice between drafters uses it."""

from collections.abc import Sequence
from typing import Literal

import numpy as np

from draftsmith.decode.sequence import Generation
from draftsmith.evaluate.figures import FEWEST_PROMPTS, bootstrap, interval, ratio
from draftsmith.evaluate.result_parts import Paired

Counts = Sequence[Sequence[int]]  # for each answer: its tokens and its rounds


def counts_of(answers: Sequence[Generation]) -> list[tuple[int, int]]:
    return [(answer.stats.tokens, answer.stats.rounds) for answer in answers]


def paired(a: Counts, b: Counts, rows: Sequence[int] | None = None) -> Paired:
    """`rows` says whose turn each answer is. Both drafters are resampled on the same rows, so their noise cancels."""
    rows = range(len(a)) if rows is None else rows
    first, second = (tokens / rounds if rounds else 1.0 for tokens, rounds in (np.sum(side, axis=0) for side in (a, b)))
    bounds = interval(ratio(*bootstrap(rows, b)) - ratio(*bootstrap(rows, a)))
    low, high = bounds or (second - first,) * 2
    better: Literal["a", "b"] | None = "b" if low > 0 else "a" if high < 0 else None
    return {
        "prompts": len(set(rows)),
        "a": float(first),
        "b": float(second),
        "difference": float(second - first),
        "interval": bounds,
        "better": better if len(set(rows)) >= FEWEST_PROMPTS else None,
    }
