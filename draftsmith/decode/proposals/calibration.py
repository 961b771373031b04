"""How far each proposer's scores can be believed, learnt from what the target went on to write.

A head trained on little data promises more than it delivers, a good draft model less, and a match of four tokens
means more in code than in a story. Only emitted tokens feed this, so it cannot bias sampling.
"""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from draftsmith.decode.tree import Candidates

# Kind 0 is no claim. A drafter has one for its likeliest token and one for the others, at depths 1, 2 and beyond.
# Lookup has one for each bit length of its match.
FIRST_DRAFTER_KIND, FIRST_LOOKUP_KIND, KINDS = 1, 7, 12
_PRIOR_WEIGHT = 3.0  # in promised acceptances
_MEMORY = 0.99  # of the older evidence, at each round that brings more


def no_evidence() -> np.ndarray:
    """[2, kinds]: the acceptances delivered, and those promised."""
    return np.zeros((2, KINDS), np.float32)


def evidence(candidates: Candidates, kept: Tensor, truth: Tensor) -> Tensor:
    """[batch, 2, kinds]. Every child of an accepted node is now known to be right or wrong, verified or not.

    `truth` [batch, nodes] is the target's token after each of the `kept` candidates, or −1 if that was rejected.
    """
    after_parent = torch.full_like(candidates.tokens, -1).scatter_(1, kept, truth).gather(1, candidates.parents)
    amounts = torch.stack([candidates.tokens == after_parent, candidates.claims], dim=1) * (after_parent >= 0)[:, None]
    return amounts.new_zeros(len(kept), 2, KINDS).scatter_add_(2, candidates.kinds[:, None].expand_as(amounts), amounts)


class Calibration:
    """For each kind of claim, the ratio of the acceptances that it delivered to those that it promised.

    A sequence has evidence of its own, and starts from what others at its temperature have shown.
    """

    def __init__(self) -> None:
        self.shared: defaultdict[float, np.ndarray] = defaultdict(no_evidence)

    def ratios(self, temperatures: Sequence[float], own: Sequence[np.ndarray]) -> np.ndarray:  # [batch, kinds]
        shared = np.array([self.shared[round(each, 1)] for each in temperatures]) + _PRIOR_WEIGHT
        sums = np.array(own)
        return (sums[:, 0] + _PRIOR_WEIGHT * shared[:, 0] / shared[:, 1]) / (sums[:, 1] + _PRIOR_WEIGHT)

    def record(self, temperatures: Sequence[float], own: Sequence[np.ndarray], found: np.ndarray) -> None:
        memories = np.where(found[:, 1] > 0, np.float32(_MEMORY), np.float32(1))
        for temperature, sums, new, memory in zip(temperatures, own, found, memories, strict=True):
            for each in sums, self.shared[round(temperature, 1)]:
                each *= memory
                each += new
