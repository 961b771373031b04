"""Drafts that stop before the first token whose probability is below a threshold, as they can in llama.cpp.

What each threshold would do is counted on the rounds of a fixed chain, so one replay serves them all. The engine's
rounds begin at somewhat other places, which makes the counts an estimate.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

_THRESHOLDS = 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9
_CANDIDATES = 10  # The engine takes the softmax over only this many logits, at temperature 1.


@dataclass(frozen=True)
class Drafts:
    """The chains of one answer. Each field is [rounds, length], and zero where the answer left no room to draft."""

    probability: np.ndarray
    right: np.ndarray


def top_probability(logits: Tensor) -> tuple[Tensor, Tensor]:
    """From [batch, draft vocabulary], the likeliest token's probability as the engine has it, and its column."""
    best, columns = logits.topk(min(_CANDIDATES, logits.shape[1]))
    return best.float().softmax(dim=1)[:, 0].nan_to_num(0), columns[:, 0]


def by_min_probability(answers: Sequence[Drafts]) -> list[dict[str, Any]]:
    if not answers:
        return []
    probability = np.concatenate([drafts.probability for drafts in answers])
    right = np.concatenate([drafts.right for drafts in answers]).cumprod(axis=1)
    return [
        {
            "min_probability": threshold,
            "drafted_by_position": (drafted := (probability >= threshold).cumprod(axis=1)).sum(axis=0).tolist(),
            "accepted_by_position": (drafted * right).sum(axis=0).tolist(),
        }
        for threshold in _THRESHOLDS
    ]
