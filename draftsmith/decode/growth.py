"""One sequence's draft while it grows: a tree of chosen candidates, or a chain of sampled tokens."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor

from draftsmith.decode.sampling import draw
from draftsmith.decode.sequence import Generation
from draftsmith.decode.tree import DRAFTER, SUREST, TARGET, Candidate, Chosen, Claim, Draft, Shape, best_first
from draftsmith.heads.base import Node

EXPANSIONS = 3  # nodes that a drafter may extend for each that is verified, which bounds its cache


@dataclass(eq=False)
class Tree:
    """The drafter's top tokens, merged with those of prompt lookup."""

    generation: Generation
    shape: Shape
    root: Candidate
    frontier: list[Chosen] = field(init=False)  # the nodes whose successors the drafter is asked for next
    expanded: dict[Candidate, int] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.frontier = [Chosen(self.root, -1, 0, 1.0)]

    @cached_property
    def best(self) -> list[Chosen]:
        return list(best_first(self.root, self.shape))

    def grow(self, tokens: Sequence[Sequence[int]], scores: Sequence[Sequence[float]], depth: int) -> list[Node]:
        """Take the drafter's top tokens after each node of the frontier, and return the new frontier."""
        ratio = self.generation.calibration.ratio
        kinds = [(DRAFTER, 2 * min(depth, 3) + min(rank, 1)) for rank in range(self.shape.branches)]
        ratios = [ratio(kind) for kind in kinds]
        for parent, children, row in zip(self.frontier, tokens, scores, strict=True):
            room = SUREST  # at most one child can be right
            for token, score, kind, factor in zip(children, row, kinds, ratios, strict=False):
                room -= (chance := min(score * factor, room))
                parent.candidate.offer(token, chance, Claim(kind, score))
        vars(self).pop("best", None)

        # A node outside the best tree so far cannot have a descendant in the final one.
        best, parents = self.best, {parent.candidate for parent in self.frontier}
        self.frontier = [node for node in best if node.depth == depth and best[node.parent].candidate in parents]
        del self.frontier[EXPANSIONS * self.shape.size - len(self.expanded) :]
        nodes = []
        for leaf in self.frontier:
            parent_index = self.expanded.get(best[leaf.parent].candidate, -1)
            nodes.append(Node(self.generation.slot, leaf.candidate.token, parent_index, depth))
            self.expanded[leaf.candidate] = len(self.expanded)
        return nodes

    @property
    def confidence(self) -> float:
        return sum(leaf.chance for leaf in self.frontier)

    def promise(self, first_chance: float, price: float) -> float:
        """The tokens that one more drafting step should add, less the `price` of verifying each new node."""
        unclaimed = (
            leaf.chance * max(0.0, 1 - sum(child.chance for child in leaf.candidate.children.values()))
            for leaf in self.frontier
        )
        return sum(max(0.0, chance * first_chance - price) for chance in unclaimed)

    def surplus(self, price: float) -> float:
        """The tokens that the drafter should add to lookup's, less the `price` of verifying each node."""
        return sum(max(0.0, node.chance - price) for node in self.best[1:] if not node.candidate.looked_up)


@dataclass(eq=False)
class SampledChain:
    """Tokens drawn from the drafter's distribution q, under the sequence's own sampling settings."""

    generation: Generation
    shape: Shape
    vocab_size: int
    tokens: list[int] = field(default_factory=list)
    qs: list[Tensor] = field(default_factory=list)
    confidence: float = 1.0

    def grow(self, logits: Tensor, ids: Tensor, depth: int) -> list[Node]:
        spread = logits.new_full([self.vocab_size], -torch.inf).index_put((ids,), logits)
        q = self.generation.distribution(spread, self.tokens)
        (token,) = draw(q[None], [self.generation.chance(self.tokens, "draft")])
        # Dropping a token for its own score would bias the output. Low confidence only stops what follows it.
        self.tokens.append(token)
        self.qs.append(q)
        self.confidence *= float(q[token])
        return [Node(self.generation.slot, token, depth - 2, depth)]

    def draft(self) -> Draft:
        count = len(self.tokens)
        tokens = [self.generation.tokens[-1], *self.tokens]
        return Draft(tokens, list(range(-1, count)), [TARGET, *[DRAFTER] * count], self.qs)
