"""What the host learns of a round, from the one tensor that it reads afterwards."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from draftsmith.decode.proposals.calibration import KINDS

_FIELDS = 5  # for each node: the target's token after it, whether it was accepted, its parent, depth and source


@dataclass(frozen=True, slots=True)
class Verdict:
    """One sequence's."""

    tokens: list[int]  # those of the accepted nodes after the root, and then the target's own
    path: list[int]  # those nodes' ranks in the tree
    sources: list[int]  # and who proposed them
    drafted: int = 0
    depth: int = 0  # of the tree
    rejected: bool = False  # whether the path ended at a node whose children were all wrong

    @classmethod
    def of(cls, fields: list[list[int]]) -> Self:
        chosen, accepted, parents, depths, sources = fields
        nodes = [node for node, flag in enumerate(accepted) if flag]
        drafted = [parent for parent, depth in zip(parents, depths, strict=True) if depth]
        tokens, path = [chosen[node] for node in nodes], nodes[1:]
        return cls(tokens, path, [sources[node] for node in path], len(drafted), max(depths), nodes[-1] in drafted)


@dataclass(slots=True)
class Outcome:
    verdicts: list[Verdict]
    evidence: np.ndarray | None  # [batch, 2, kinds], for calibration
    steps: int  # of the drafter
    draft_seconds: float
    seconds: float  # of the whole round, the host's work included
    catch_up_seconds: float  # before it, for the tokens that the drafter and lookup had missed
    captured: bool


def read_report(report: np.ndarray, calibrated: bool) -> tuple[list[Verdict], np.ndarray | None]:
    """Each sequence's verdict, and the evidence for calibration."""
    if report.shape[1] == 1:  # there was no draft
        return [Verdict(tokens, [], []) for tokens in report.tolist()], None
    evidence = report[:, -2 * KINDS :].reshape(-1, 2, KINDS) if calibrated else None
    nodes = report[:, : -2 * KINDS if calibrated else None].astype(int).reshape(len(report), _FIELDS, -1)
    return [Verdict.of(each) for each in nodes.tolist()], evidence
