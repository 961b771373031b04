"""A round's candidates while they grow: the drafter's beam search, merged depth by depth with lookup's chains."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from draftsmith.decode.proposals.calibration import FIRST_DRAFTER_KIND
from draftsmith.decode.sampling import DRAFT_DRAW
from draftsmith.decode.state import Rows
from draftsmith.decode.tree import BY_BOTH, BY_BOTH_LOOKUP_SURER, BY_DRAFTER, BY_LOOKUP, SUREST, Candidates

# Greedy decoding takes the target's likeliest token, which a sharpened guess at its distribution scores better.
_COLDEST_SCORES = 0.7
_LEAST_CHANCE = 1e-30


@dataclass(frozen=True, slots=True)
class Frontier:
    """The nodes whose successors the drafter is asked for next, the likeliest first. Each field is [batch, width]."""

    indices: Tensor  # among the candidates
    scores: Tensor
    tokens: Tensor
    origins: Tensor  # the parent's place in the last frontier

    def best(self, width: int) -> Self:
        if width >= self.scores.shape[1]:
            return self
        return type(self)(*(each[:, :width] for each in (self.indices, self.scores, self.tokens, self.origins)))


class LookupChains:
    """Each tensor is [batch, depth, chains]. They are the candidates after the root, in that order."""

    def __init__(self, offered: Tensor) -> None:
        tokens, chances, self.claims, kinds = offered.unbind()
        self.tokens, self.kinds, self.chances = tokens.long(), kinds.long(), chances.clone()
        self.sources = torch.full_like(self.tokens, BY_LOOKUP)
        _, self.depth, chains = tokens.shape
        self.size = self.depth * chains
        self.indices = torch.arange(1, 1 + self.size, device=tokens.device).view(-1, chains)
        self.parents = (self.indices - chains).clamp_min_(0)

    def scores(self) -> Tensor:
        return self.chances.log().cumsum(dim=1)

    def candidates(self) -> Candidates:
        parts = self.tokens, self.parents.expand_as(self.tokens), self.scores(), self.claims, self.kinds, self.sources
        return Candidates(*(part.flatten(1) for part in parts))


class Beam:
    def __init__(self, rows: Rows, lookup: Tensor | None, ratios: Tensor | None) -> None:
        self.rows, self.ratios = rows, ratios  # [batch, kinds], if claims are calibrated
        self.lookup = None if lookup is None else LookupChains(lookup)
        roots = rows.roots[:, None]
        zero, self.depth = torch.zeros_like(roots), 0
        self.root = Candidates(roots, zero, certain := zero.float(), certain, zero, zero)
        self.frontier = Frontier(zero, certain, roots, zero)
        self.size = 1 + (self.lookup.size if self.lookup else 0)
        self.levels: list[Candidates] = []
        self._temperature: Tensor | float = _COLDEST_SCORES
        if rows.sampler.mode.samples:
            self._temperature = rows.sampler.temperature.clamp_min(_COLDEST_SCORES)[:, None, None]

    def candidates(self) -> Candidates:
        return Candidates.join([self.root, *([self.lookup.candidates()] if self.lookup else ()), *self.levels])

    def grow(
        self,
        logits: Tensor,  # [batch, the frontier's width or 1, draft vocabulary]
        vocabulary: Tensor,
        branches: int,
        allowed: Tensor,  # [batch]: the sequences that may go deeper
        confidence: Tensor | None = None,  # [batch, the frontier's width]: the drafter's, in each node's first child
    ) -> None:
        """Add the best `branches` children of every node of the frontier. The best as many of all are the next one."""
        parents, scores = self.frontier.indices, torch.where(allowed[:, None], self.frontier.scores, -torch.inf)
        tokens, claims = (each.expand(*parents.shape, -1) for each in self.children(logits, vocabulary, branches))
        if confidence is not None:  # the other children share what it leaves, as they shared what the first did
            own = confidence.nan_to_num(0)[:, :, None]
            others = claims[:, :, 1:] * (1 - own) / (1 - claims[:, :, :1]).clamp_min(1e-6)
            claims = torch.cat([own, others.minimum(own)], dim=2)
        branches, first = tokens.shape[2], self.size
        kinds = torch.arange(branches, device=tokens.device).clamp_max_(1) + FIRST_DRAFTER_KIND + 2 * min(self.depth, 2)
        chances = claims if self.ratios is None else claims * self.ratios[:, None, kinds]
        # At most one child can be right.
        chances = (chances / (chances.sum(dim=2, keepdim=True) / SUREST).clamp_min_(1)).clamp_min_(_LEAST_CHANCE)

        joining = None
        if self.lookup and self.depth < self.lookup.depth:
            joining = self._merge(self.lookup, tokens, chances, scores > -torch.inf)
        level = Candidates(
            tokens.flatten(1),
            parents.repeat_interleave(branches, dim=1),
            (chances.log() + scores[:, :, None]).flatten(1),
            claims.flatten(1),
            kinds.expand_as(tokens).flatten(1),
            tokens.new_full((1, 1), BY_DRAFTER).expand(len(tokens), parents.shape[1] * branches),
        )
        places = torch.arange(level.tokens.shape[1], device=tokens.device).expand_as(level.tokens)
        parts = [places + first, level.scores, level.tokens, places // branches]
        if joining:
            parts = [torch.cat(pair, dim=1) for pair in zip(parts, joining, strict=True)]
        scores, best = parts[1].topk(branches)
        self.frontier = Frontier(parts[0].gather(1, best), scores, parts[2].gather(1, best), parts[3].gather(1, best))
        self.levels.append(level)
        self.size, self.depth = first + level.tokens.shape[1], self.depth + 1

    def children(self, logits: Tensor, vocabulary: Tensor, branches: int) -> tuple[Tensor, Tensor]:
        """The tokens after each node and the drafter's chances for them, each [batch, width or 1, branches]."""
        claims, columns = (logits / self._temperature).softmax(dim=2).topk(min(branches, len(vocabulary)))
        return vocabulary[columns], claims.nan_to_num_(0)  # a drafter that overflows only drafts badly

    def _merge(self, lookup: LookupChains, tokens: Tensor, chances: Tensor, alive: Tensor) -> list[Tensor]:
        """A token that both propose stays lookup's node, and the two chances count as independent evidence for it.

        Changes `chances` and lookup's. Returns the fields of a frontier of lookup's nodes at this depth.
        """
        depth = self.depth
        theirs, their_tokens = lookup.chances[:, depth], lookup.tokens[:, depth]  # [batch, chains]
        beside = (self.frontier.indices[:, :, None] == lookup.parents[depth]) & alive[:, :, None]  # [.., width, chains]
        same = beside[:, :, None] & (tokens[..., None] == their_tokens[:, None, None])  # [.., width, branches, chains]
        agreed = (chances[..., None] * same).sum(dim=(1, 2))
        lookup.sources[:, depth].masked_fill_(agreed > 0, BY_BOTH_LOOKUP_SURER).masked_fill_(agreed > theirs, BY_BOTH)
        theirs.addcmul_(1 - theirs, agreed).clamp_max_((1 + SUREST) / 2)
        chances.masked_fill_(same.any(dim=3), 0)
        reached, origins = beside.max(dim=1)
        if tokens.shape[2] == 1:  # a chain has room for only the likelier of the two
            wins = reached & (theirs >= chances[:, 0])
            theirs.mul_(wins | ~alive)
            chances.mul_(~wins[:, None])
        scores = (self.frontier.scores.gather(1, origins) + theirs.log()).where(reached, -torch.inf)
        return [lookup.indices[depth].expand_as(origins), scores, their_tokens.clamp_min(0), origins]

    def prospects(self) -> Tensor:
        """[3, batch, width]: each frontier node's chance, the part of it that lookup does not continue, its index."""
        chances = open_chances = self.frontier.scores.exp()
        if self.lookup and self.depth < self.lookup.depth:
            beside = self.frontier.indices[:, :, None] == self.lookup.parents[self.depth]
            open_chances = chances * (1 - (beside * self.lookup.chances[:, self.depth, None]).sum(dim=2))
        return torch.stack([chances, open_chances, self.frontier.indices])


class SampledChain(Beam):
    """A chain of tokens drawn from the drafter's distribution q, under each sequence's own sampling settings."""

    def __init__(self, rows: Rows) -> None:
        super().__init__(rows, None, None)
        self.qs: list[Tensor] = []  # by depth: [batch, vocabulary]

    def children(self, logits: Tensor, vocabulary: Tensor, branches: int) -> tuple[Tensor, Tensor]:
        sampler, (likeliest, claims) = self.rows.sampler, super().children(logits, vocabulary, 1)
        spread = logits.new_full([len(logits), sampler.settings.vocab_size], -torch.inf)
        spread.index_copy_(1, vocabulary, logits[:, 0].nan_to_num(0, 1e30).clamp_min_(-1e30))
        if sampler.mode.biases:  # q must stay a distribution even if all of the draft vocabulary is suppressed
            spread = sampler.biased(spread).clamp_min_(-1e30)
        if sampler.mode.penalises:
            path = torch.cat([each.tokens for each in (self.root, *self.levels)], dim=1)[:, 1:]
            spread = sampler.penalised(spread, (path, torch.ones_like(path)))
        self.qs.append(q := sampler.distribution(spread))
        drawn = sampler.draw(q, self.rows.context.lengths + self.depth, DRAFT_DRAW)[:, None]
        # Dropping a token for its own score would bias the output. Low confidence only stops what follows it.
        samples = (sampler.temperature > 0)[:, None, None]
        return drawn[:, None].where(samples, likeliest), q.gather(1, drawn)[:, None].where(samples, claims)
