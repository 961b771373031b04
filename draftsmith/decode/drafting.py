"""Growing each sequence's draft, one depth per drafter step, for a whole batch at once."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from draftsmith.decode.lookup import PromptLookup
from draftsmith.decode.sampling import draw
from draftsmith.decode.sequence import Generation
from draftsmith.decode.settings import Speculation
from draftsmith.decode.tree import DRAFTER, TARGET, Candidate, Draft, Shape, best_first, select
from draftsmith.errors import DraftsmithError
from draftsmith.heads.base import Accepted, Drafter, Node

_BRANCHES = 8
_DEEPEST_TREE = 12
_ADAPTIVE_SIZE = 16
# On a CPU one more node takes as long as this share of a token, for each sequence in the batch. A node that is less
# likely than that to be accepted is left out.
_NODE_COST, _HIGHEST_FLOOR = 0.08, 0.6


@dataclass
class _Tree:
    """Chosen candidates: the drafter's top tokens, merged with those of prompt lookup."""

    generation: Generation
    shape: Shape
    root: Candidate
    frontier: list[Candidate]
    expanded: dict[Candidate, int] = field(default_factory=dict)

    def grow(self, logits: Tensor, ids: Tensor, depth: int, min_confidence: float) -> list[Node]:
        temperature = max(1.0, self.generation.sampling.temperature)
        top, columns = (logits / temperature).softmax(dim=-1).topk(min(self.shape.branches, len(ids)))
        tokens, probabilities, trust = ids[columns].tolist(), top.tolist(), self.generation.trust
        if depth == 1:
            trust.guess(self.generation.tokens, tokens[0][0], probabilities[0][0])
        for parent, children, row in zip(self.frontier, tokens, probabilities, strict=True):
            for token, chance in zip(children, trust.chances(row), strict=True):
                parent.offer(token, chance, DRAFTER)

        # A node outside the best tree so far cannot have a descendant in the final one.
        best = list(best_first(self.root, self.shape))
        parents = set(self.frontier)
        leaves = [node for node in best if node.depth == depth and best[node.parent].candidate in parents]
        if sum(leaf.chance for leaf in leaves) < min_confidence:
            return []
        self.frontier = [leaf.candidate for leaf in leaves]
        for candidate in self.frontier:
            self.expanded[candidate] = len(self.expanded)
        slot = self.generation.slot
        return [
            Node(slot, leaf.candidate.token, self.expanded.get(best[leaf.parent].candidate, -1), depth)
            for leaf in leaves
        ]

    def draft(self) -> Draft:
        return select(self.root, self.shape)


@dataclass
class _SampledChain:
    """Tokens drawn from the drafter's distribution q, under the sequence's own sampling settings."""

    generation: Generation
    shape: Shape
    vocab_size: int
    tokens: list[int] = field(default_factory=list)
    qs: list[Tensor] = field(default_factory=list)
    confidence: float = 1.0

    def grow(self, logits: Tensor, ids: Tensor, depth: int, min_confidence: float) -> list[Node]:
        spread = logits.new_full([self.vocab_size], -torch.inf).index_put((ids,), logits[0])
        q = self.generation.distribution(spread, self.tokens)
        token = draw(q, self.generation.chance(self.tokens, "draft"))
        # Dropping a token for its own score would bias the output. Low confidence only stops what follows it.
        self.tokens.append(token)
        self.qs.append(q)
        self.confidence *= float(q[token])
        return [Node(self.generation.slot, token, depth - 2, depth)] if self.confidence >= min_confidence else []

    def draft(self) -> Draft:
        count = len(self.tokens)
        tokens = [self.generation.tokens[-1], *self.tokens]
        return Draft(tokens, list(range(-1, count)), [TARGET, *[DRAFTER] * count], self.qs)


class Proposer:
    """Makes every round's drafts, from a drafter, from prompt lookup, from both or from neither."""

    def __init__(self, drafter: Drafter | None, speculation: Speculation, slots: int, vocab_size: int) -> None:
        self.drafter, self.speculation, self.vocab_size = drafter, speculation, vocab_size
        self.session = drafter.session(slots) if drafter else None
        self.uses_lookup = speculation.uses_lookup(drafter is not None)
        chain = speculation.num_speculative_tokens
        if chain and drafter and drafter.max_depth and chain > drafter.max_depth and not self.uses_lookup:
            raise DraftsmithError(
                f"This drafter drafts at most {drafter.max_depth} tokens ahead, not {chain}. "
                "Lower num_speculative_tokens, or add lookup."
            )
        self.min_confidence = speculation.min_confidence or 0.0
        if drafter and speculation.min_confidence is None and not (chain or speculation.tree_size):
            self.min_confidence = drafter.min_confidence

    def observe(self, updates: Sequence[Accepted]) -> None:
        if self.drafter and self.session:
            limit = self.drafter.context_length
            if updates := [each for each in updates if limit is None or each.start + len(each.tokens) <= limit]:
                self.session.observe(updates)

    def propose(self, generations: Sequence[Generation]) -> list[Draft]:
        drafts = [self._begin(generation, len(generations)) for generation in generations]
        if self.drafter and self.session and (growing := [each for each in drafts if self._reach(each) > 0]):
            logits = self.session.first([each.generation.slot for each in growing])
            sizes, depth = [1] * len(growing), 1
            while True:
                ids = self.drafter.vocabulary.to(logits.device)
                wanted = [
                    (each, nodes)
                    for each, rows in zip(growing, logits.split(sizes), strict=True)
                    if (nodes := each.grow(rows, ids, depth, self.min_confidence)) and depth < self._reach(each)
                ]
                if not wanted:
                    break
                growing, sizes = [each for each, _ in wanted], [len(nodes) for _, nodes in wanted]
                logits = self.session.extend([node for _, nodes in wanted for node in nodes])
                depth += 1
        return [each.draft() for each in drafts]

    def _begin(self, generation: Generation, batch_size: int) -> _Tree | _SampledChain:
        speculation = self.speculation
        shape = self._shape(generation, batch_size)
        if speculation.num_speculative_tokens and not self.uses_lookup and not generation.sampling.greedy:
            return _SampledChain(generation, shape, self.vocab_size)
        root = Candidate(generation.tokens[-1])
        if self.uses_lookup:
            if generation.lookup is None:
                generation.lookup = PromptLookup(speculation.prompt_lookup_min, speculation.prompt_lookup_max)
            generation.lookup.offer(generation.tokens, root, shape.depth)
        return _Tree(generation, shape, root, [root])

    def _shape(self, generation: Generation, batch_size: int) -> Shape:
        room = generation.remaining - 1  # the round's last token is the target's own
        if chain := self.speculation.num_speculative_tokens:
            return Shape(chain, min(chain, room), branches=1)
        if size := self.speculation.tree_size:
            return Shape(size, min(size, room), min(size, _BRANCHES))
        floor = min(_NODE_COST * batch_size, _HIGHEST_FLOOR)
        return Shape(_ADAPTIVE_SIZE, min(_ADAPTIVE_SIZE, room), _BRANCHES, floor)

    def _reach(self, draft: _Tree | _SampledChain) -> int:
        """How deep the drafter itself may go."""
        assert self.drafter is not None
        limits = [draft.shape.depth, self.drafter.max_depth or self.speculation.num_speculative_tokens or _DEEPEST_TREE]
        if self.drafter.context_length is not None:
            limits.append(self.drafter.context_length - len(draft.generation.tokens) + 1)
        return min(limits)
