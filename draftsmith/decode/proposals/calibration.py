"""Calibrating the proposers' raw probabilities against the tokens that the target went on to write.

A head trained on little data is overconfident, a good draft model is underconfident, and a match of four tokens means
more in code than in a story. Raw probabilities are therefore sorted into bins, and each bin has a factor that turns
them into calibrated ones. The factors depend only on tokens that were already emitted, so they cannot bias sampling.
"""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from draftsmith.decode.tree import Candidates

# Bin 0 is for the root and for absent candidates. The drafter has a bin for its likeliest token and one for its others,
# at each of the depths 1, 2 and beyond. Lookup has a bin for each bit length of its match's length.
FIRST_DRAFTER_BIN, FIRST_LOOKUP_BIN, BINS = 1, 7, 12
_PRIOR_WEIGHT = 3.0  # The prior counts as this many predicted acceptances.
_DECAY = 0.99  # A bin's evidence is multiplied by this in each round that adds to it.


def no_evidence() -> np.ndarray:
    """[2, bins]: the number of candidates that were right, and the sum of all candidates' raw probabilities."""
    return np.zeros((2, BINS), np.float32)


def evidence(
    candidates: Candidates,
    kept: Tensor,  # [batch, nodes]: the candidates that were verified
    truth: Tensor,  # [batch, nodes]: the target's token after each of them, or −1 if that node was rejected
) -> Tensor:  # [batch, 2, bins]
    """One round's evidence. Every child of an accepted node is known to be right or wrong, even if not verified."""
    after_parent = torch.full_like(candidates.tokens, -1).scatter_(1, kept, truth).gather(1, candidates.parents)
    is_right, is_known = candidates.tokens == after_parent, after_parent >= 0
    amounts = torch.stack([is_right, candidates.raw_probs], dim=1) * is_known[:, None]
    return amounts.new_zeros(len(kept), 2, BINS).scatter_add_(2, candidates.bins[:, None].expand_as(amounts), amounts)


class Calibration:
    """A bin's factor is the number of acceptances that occurred, divided by the number that was predicted.

    Each sequence keeps its own evidence. Its prior is the evidence of all sequences at the same temperature.
    """

    def __init__(self) -> None:
        self.shared: defaultdict[float, np.ndarray] = defaultdict(no_evidence)

    def factors(self, temperatures: Sequence[float], own: Sequence[np.ndarray]) -> np.ndarray:  # [batch, bins]
        shared = np.array([self.shared[round(temperature, 1)] for temperature in temperatures]) + _PRIOR_WEIGHT
        sums = np.array(own)
        return (sums[:, 0] + _PRIOR_WEIGHT * shared[:, 0] / shared[:, 1]) / (sums[:, 1] + _PRIOR_WEIGHT)

    def record(self, temperatures: Sequence[float], own: Sequence[np.ndarray], found: np.ndarray) -> None:
        """Add a round's evidence, `found` [batch, 2, bins], to each sequence's `own` and to the shared evidence."""
        decays = np.where(found[:, 1] > 0, np.float32(_DECAY), np.float32(1))
        for temperature, own_sums, new, decay in zip(temperatures, own, found, decays, strict=True):
            for sums in own_sums, self.shared[round(temperature, 1)]:
                sums *= decay
                sums += new
