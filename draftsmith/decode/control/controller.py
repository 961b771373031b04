"""The controller's interface, which by itself keeps to a fixed shape."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from draftsmith.decode.outcome import Outcome
from draftsmith.decode.proposals.beam import Beam
from draftsmith.decode.sequence import Generation
from draftsmith.decode.tree import Shape

# Reading the beam waits for the device, so an eager round does so only after these depths.
CHECKED_DEPTHS = 1, 2, 3, 4, 6, 9


def batch_bucket(sequences: int) -> int:
    """1, 2, 4, 8, 12, 16, 24, 32, 48, ...: the batch sizes that have a graph and costs of their own."""
    power = 1 << (sequences - 1).bit_length()
    return power * 3 // 4 if 8 < sequences <= power * 3 // 4 else power


class Controller:
    """The engine calls `plan` before each round and `record` after it. Eager rounds also call `next_width` and `prune`.

    In this class those two only skip work that cannot change the tree. A draft of a fixed size therefore depends
    neither on a clock nor on the other sequences.
    """

    def __init__(self, limits: Shape, gated: bool = False) -> None:
        self.limits = limits
        self.gated = gated  # whether low confidence may end a chain early

    def plan(self, batch: Sequence[Generation]) -> Shape:
        return self.limits

    def calibration_factors(self, batch: Sequence[Generation]) -> np.ndarray | None:
        """[batch, bins]: the factor for each bin's raw probabilities, or None if they are not calibrated."""
        return None

    def next_width(self, beam: Beam) -> int:
        """How many nodes of each frontier to extend; 0 ends the search."""
        if beam.depth not in CHECKED_DEPTHS or (self.limits.width == 1 and not self.gated):
            return self.limits.width
        # A node outside the best tree so far cannot have a descendant in the final one.
        scores = beam.candidates().scores
        cut = scores.topk(self.limits.nodes + 1).values[:, -1:] if beam.size > self.limits.nodes else -torch.inf
        return int((beam.frontier.scores > cut).sum(dim=1).max())

    def prune(self, scores: Tensor) -> list[int]:
        """How many of each sequence's best nodes to verify, the root included, given their `scores` [batch, nodes]."""
        return (scores > -torch.inf).sum(dim=1).tolist()

    def record(self, batch: Sequence[Generation], outcome: Outcome) -> None:
        pass
