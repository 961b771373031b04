"""Leaving out the tokens that a windowed drafter cannot see from any answer, such as most of a long prompt."""

from collections.abc import Sequence

import numpy as np

from draftsmith.data.rows import Example
from draftsmith.models.attention.packing import upload
from draftsmith.models.model import Features


def within_reach(examples: Sequence[Example], features: Features, reach: int) -> tuple[list[Example], Features]:
    """Return the examples and their joined features, with only the `reach` rows before each answer, and the answers.

    The loss is unchanged, because RoPE makes attention depend only on the distance between two positions.
    """
    shortened, rows, start = [], [], 0
    for example in examples:
        kept = _kept(np.array(example.mask), reach)
        shortened.append(Example(tuple(example.tokens[at] for at in kept), tuple(example.mask[at] for at in kept)))
        rows.append(start + kept[:-1])
        start += len(example.tokens) - 1
    if sum(map(len, rows)) == start:
        return list(examples), features
    return shortened, features[upload(np.concatenate(rows), features.hidden.device)]


def _kept(mask: np.ndarray, reach: int) -> np.ndarray:
    """Return the indices of the tokens that are at most `reach` before a supervised one."""
    supervised, places = np.flatnonzero(mask[1:]) + 1, np.arange(len(mask))
    if not len(supervised):
        return places[:2]
    places = places[: supervised[-1] + 1]
    return places[supervised[np.searchsorted(supervised, places)] - places <= reach]
