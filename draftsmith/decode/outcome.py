"""What the host learns about a round, and how that travels from the device in a single read."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor


@dataclass(frozen=True, slots=True)
class Verdict:
    """What one sequence gained in a round."""

    tokens: list[int]  # the accepted draft tokens, and then the bonus token
    ranks: list[int]  # each accepted draft token's rank in the tree, from 1 for the likeliest node
    sources: list[int]  # who proposed each accepted draft token
    drafted: int = 0  # the nodes that were verified, not counting the root
    depth: int = 0  # the depth of the tree
    rejected: bool = False  # whether the accepted path ended at a node whose children were all wrong

    @classmethod
    def of_tree(
        cls, chosen: list[int], accepted: list[int], parents: list[int], depths: list[int], sources: list[int]
    ) -> Self:
        """Each list has an entry for each node, as in `Report.of_tree`."""
        path = [node for node, is_accepted in enumerate(accepted) if is_accepted]
        draft_parents = [parent for parent, depth in zip(parents, depths, strict=True) if depth]
        return cls(
            tokens=[chosen[node] for node in path],
            ranks=path[1:],
            sources=[sources[node] for node in path[1:]],
            drafted=len(draft_parents),
            depth=max(depths),
            rejected=path[-1] in draft_parents,
        )


@dataclass(frozen=True, slots=True)
class Report:
    """A round's results on the device. Every read waits for the device, so the fields are joined into one tensor."""

    joined: Tensor  # [batch, columns] of integers
    columns: dict[str, slice]  # where each field lies

    @classmethod
    def of_plain_step(cls, chosen: Tensor) -> Self:
        """`chosen` [batch, 1] is the target's next token."""
        return cls(chosen, {"chosen": slice(0, 1)})

    @classmethod
    def of_tree(
        cls,
        *,
        chosen: Tensor,  # [batch, nodes]: the target's token after each node
        accepted: Tensor,  # [batch, nodes]
        parents: Tensor,  # [batch, nodes]
        depths: Tensor,  # [batch, nodes], which is 0 for the root and for padding
        sources: Tensor,  # [batch, nodes]
        evidence: Tensor | None,  # [batch, 2, bins], if the round was calibrated
    ) -> Self:
        fields = {"chosen": chosen, "accepted": accepted, "parents": parents, "depths": depths, "sources": sources}
        if evidence is not None:  # These are the only floats, and they travel as their bit patterns.
            fields["evidence"] = evidence.float().flatten(1).view(torch.int32)
        columns, start = {}, 0
        for name, field in fields.items():
            columns[name] = slice(start, start := start + field.shape[1])
        return cls(torch.cat([field.long() for field in fields.values()], dim=1), columns)

    def read(self, sequences: int) -> tuple[list[Verdict], np.ndarray | None]:
        """The verdicts of the first `sequences` rows, and their evidence for calibration. Later rows are padding."""
        joined = self.joined.cpu().numpy()[:sequences]
        fields = {name: joined[:, columns] for name, columns in self.columns.items()}
        if "accepted" not in fields:
            return [Verdict(tokens, [], []) for tokens in fields["chosen"].tolist()], None
        bits = fields.pop("evidence", None)
        evidence = None if bits is None else bits.astype(np.int32).view(np.float32).reshape(sequences, 2, -1)
        lists = {name: field.tolist() for name, field in fields.items()}
        return [Verdict.of_tree(**{name: lists[name][row] for name in lists}) for row in range(sequences)], evidence


@dataclass(slots=True)
class Outcome:
    """What a round gained and what it cost, from which the controller learns."""

    verdicts: list[Verdict]
    evidence: np.ndarray | None  # [batch, 2, bins], for calibration
    steps: int  # the drafter's passes
    draft_seconds: float
    seconds: float  # the whole round, including the host's work
    catch_up_seconds: float  # spent before the round on tokens that the drafter and lookup had missed
    capture_failed: bool  # whether the round ran eagerly although it was meant to be a graph
