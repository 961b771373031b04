"""Draft trees as tensors over `[batch, nodes]`: choosing one from scored candidates, and accepting a path of it."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Self

import torch
from torch import Tensor

from draftsmith.models.attention.packing import Packing

TARGET, DRAFTER, LOOKUP = "target", "drafter", "lookup"
# A node's source is a code that indexes this tuple. One that both proposed is credited to the more confident proposer.
SOURCES = TARGET, DRAFTER, LOOKUP, DRAFTER, LOOKUP
BY_DRAFTER, BY_LOOKUP, BY_BOTH, BY_BOTH_LOOKUP_SURER = 1, 2, 3, 4
# Probabilities are capped at this, so that a node always scores below its parent and the best nodes form a tree.
MAX_PROB = 0.98


@dataclass(frozen=True, slots=True)
class Shape:
    """The limits on one round's drafts. The default is plain decoding."""

    nodes: int = 0  # the draft tokens that are verified, not counting the root
    depth: int = 0  # the drafter's steps
    width: int = 1  # the beam's width, and the children of each node. 1 makes a chain.
    lookup: bool = False


@dataclass(frozen=True, slots=True)
class Candidates:
    """Proposed tokens, each field [batch, candidates]. Candidate 0 is the root: the newest accepted token."""

    tokens: Tensor
    parents: Tensor
    scores: Tensor  # the log-probability that the whole path to it is accepted, or −∞ if it is absent
    raw_probs: Tensor  # its proposer's uncalibrated probability for it, given its parent
    bins: Tensor  # the bin in which that probability is calibrated
    sources: Tensor  # who proposed it

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        return cls(*(torch.cat([getattr(part, field.name) for part in parts], dim=1) for field in fields(cls)))


@dataclass(frozen=True, slots=True)
class Tree:
    """The tokens of one verifying pass. Node 0 is the root, and parents precede their children."""

    tokens: Tensor  # [batch, nodes]
    parents: Tensor  # [batch, nodes]
    ancestors: Tensor  # [batch, nodes, nodes]: for each node, a mask of those on its path, itself included
    depths: Tensor  # [batch, nodes]
    valid: Tensor  # [batch, nodes]. The other nodes are padding, and their parent is the root.
    packing: Packing

    @classmethod
    def of(
        cls,
        candidates: Candidates,
        kept: Tensor,  # [batch, nodes]: the indices of the best candidates, in descending order of score
        valid: Tensor,  # [batch, nodes]
        packing: Packing,
    ) -> Self:
        tokens = candidates.tokens.gather(1, kept * valid)
        parents = (candidates.parents.gather(1, kept)[:, :, None] == kept[:, None]).byte().argmax(dim=2) * valid
        nodes = torch.arange(kept.shape[1], device=kept.device)
        ancestors, above = (nodes[:, None] == nodes).expand(len(kept), -1, -1), parents
        for _ in range((len(nodes) - 1).bit_length()):  # Each turn doubles how far up the known ancestors reach.
            ancestors = ancestors | ancestors.gather(1, above[:, :, None].expand_as(ancestors))
            above = above.gather(1, above)
        return cls(tokens, parents, ancestors, ancestors.sum(dim=2) - 1, valid, packing)

    def paths(self) -> tuple[Tensor, Tensor]:
        """For each packed node, its tree's drafted tokens [tokens, nodes - 1] and a mask of those on its path."""
        drafted = self.tokens[:, None, 1:].expand(-1, self.tokens.shape[1], -1)
        return self.packing.pack(drafted), self.packing.pack(self.ancestors[:, :, 1:])

    def accepted(self, chosen: Tensor) -> Tensor:
        """Mask the nodes with no wrong token on their path, given the target's token after each: [batch, nodes]."""
        wrong = (self.tokens != chosen.gather(1, self.parents)) | ~self.valid
        return ~(self.ancestors[:, :, 1:] & wrong[:, None, 1:]).any(dim=2)
