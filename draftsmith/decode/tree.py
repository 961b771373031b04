"""Draft trees. Every drafter offers scored candidates to one trie, and the likeliest part of it is verified."""

import heapq
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count

from torch import Tensor

DRAFTER, LOOKUP, TARGET = "drafter", "lookup", "target"
SUREST = 0.98


@dataclass(frozen=True, slots=True)
class Draft:
    """The tokens of one verifying pass. Node 0 is the last accepted token, and parents precede their children."""

    tokens: list[int]
    parents: list[int]
    sources: list[str]
    sampled_from: list[Tensor] | None = None  # for a sampled chain, the distribution q of each drafted token

    @classmethod
    def empty(cls, last_token: int) -> "Draft":
        return cls([last_token], [-1], [TARGET])

    def __len__(self) -> int:
        return len(self.tokens)

    def child(self, parent: int, token: int) -> int | None:
        nodes = range(parent + 1, len(self))
        return next((node for node in nodes if self.parents[node] == parent and self.tokens[node] == token), None)

    def depths(self) -> list[int]:
        depths = [0]
        for parent in self.parents[1:]:
            depths.append(depths[parent] + 1)
        return depths


@dataclass(frozen=True, slots=True)
class Claim:
    """A proposer's own score for a candidate."""

    kind: tuple[str, int]  # the proposer, and which of its scores are calibrated together
    score: float


@dataclass(slots=True, eq=False)
class Candidate:
    token: int
    source: str = TARGET
    chance: float = 1.0  # of being accepted, given that its parent is
    children: dict[int, "Candidate"] = field(default_factory=dict)
    claims: list[Claim] = field(default_factory=list)

    @property
    def looked_up(self) -> bool:
        return any(claim.kind[0] == LOOKUP for claim in self.claims)

    def offer(self, token: int, chance: float, claim: Claim) -> "Candidate":
        """Add a child. Two offers of the same token count as independent evidence for it."""
        child, source = self.children.get(token), claim.kind[0]
        if child is None:
            child = self.children[token] = Candidate(token, source, chance)
        else:
            child.source = source if chance > child.chance else child.source
            child.chance = 1 - (1 - child.chance) * (1 - chance)
        child.claims.append(claim)
        return child


@dataclass(frozen=True, slots=True)
class Shape:
    """The limits on one round's draft."""

    size: int
    depth: int
    branches: int  # children of a node; 1 makes a chain
    floor: float = 0.0  # the least chance of acceptance for which a node is worth verifying


@dataclass(frozen=True, slots=True)
class Chosen:
    candidate: Candidate
    parent: int  # an index among those chosen before it, the root being 0
    depth: int
    chance: float  # that the whole path to it is accepted


def best_first(root: Candidate, shape: Shape) -> Iterator[Chosen]:
    """The root and then its likeliest descendants: the tree of this size with the most expected tokens."""
    order = count()
    queue = [(-1.0, next(order), Chosen(root, -1, 0, 1.0))]
    for index in range(shape.size + 1):
        if not queue:
            return
        chosen = heapq.heappop(queue)[-1]
        yield chosen
        if chosen.depth < shape.depth:
            for child in heapq.nlargest(shape.branches, chosen.candidate.children.values(), key=lambda c: c.chance):
                if (chance := chosen.chance * child.chance) >= shape.floor:
                    heapq.heappush(queue, (-chance, next(order), Chosen(child, index, chosen.depth + 1, chance)))


def as_draft(nodes: Sequence[Chosen]) -> Draft:
    """Depth first, so that the likeliest path comes first and needs no moving in the cache if it is accepted."""
    paths: list[tuple[int, ...]] = [()]
    for index, node in enumerate(nodes[1:], start=1):
        paths.append((*paths[node.parent], index))
    order = sorted(range(len(nodes)), key=paths.__getitem__)
    places = {index: place for place, index in enumerate(order)}
    return Draft(
        tokens=[nodes[index].candidate.token for index in order],
        parents=[places.get(nodes[index].parent, -1) for index in order],
        sources=[nodes[index].candidate.source for index in order],
    )
