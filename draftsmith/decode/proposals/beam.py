"""A round's candidates while they grow: the drafter's beam search, merged depth by depth with lookup's chains.

A raw probability is what a proposer gives for a token after its parent. `probs` are the calibrated ones, and a score
is the log of their product along the path from the root.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from draftsmith.decode.proposals.calibration import FIRST_DRAFTER_BIN
from draftsmith.decode.proposals.lookup import LookupChains
from draftsmith.decode.sampling import DRAFT_DRAW
from draftsmith.decode.state import RoundBatch
from draftsmith.decode.tree import BY_BOTH, BY_BOTH_LOOKUP_SURER, BY_DRAFTER, MAX_PROB, Candidates

# Greedy decoding takes the target's likeliest token. A sharpened draft distribution predicts that better, so candidates
# are scored at the sequence's temperature or at this one, whichever is higher.
_MIN_TEMPERATURE = 0.7
_MIN_PROB = 1e-30


@dataclass(frozen=True, slots=True)
class Frontier:
    """The nodes that the drafter extends next, the likeliest first. Each field is [batch, width]."""

    indices: Tensor  # among the candidates
    scores: Tensor
    tokens: Tensor
    origins: Tensor  # the parent's place in the previous frontier

    def best(self, width: int) -> Self:
        if width >= self.scores.shape[1]:
            return self
        return type(self)(*(part[:, :width] for part in (self.indices, self.scores, self.tokens, self.origins)))


class Prospects(NamedTuple):
    """A frontier as the host sees it, for deciding whether to extend it. Each field is [batch, width]."""

    probs: np.ndarray  # that the path to the node is accepted
    uncovered: np.ndarray  # that it is accepted, and that lookup has not already proposed the right token after it
    by_drafter: np.ndarray  # whether the drafter alone proposed the node


class Beam:
    def __init__(
        self,
        batch: RoundBatch,
        lookup: Tensor | None,  # [4, batch, depth, chains]
        factors: Tensor | None,  # [batch, bins], if probabilities are calibrated
    ) -> None:
        self.batch, self.factors = batch, factors
        self.lookup = None if lookup is None else LookupChains(lookup)
        roots = batch.roots[:, None]
        zero, self.depth = torch.zeros_like(roots), 0
        self.root = Candidates(roots, zero, certain := zero.float(), certain, zero, zero)
        self.frontier = Frontier(zero, certain, roots, zero)
        self.size = 1 + (self.lookup.size if self.lookup else 0)
        self.levels: list[Candidates] = []
        self._temperature: Tensor | float = _MIN_TEMPERATURE
        if batch.sampler.mode.samples:
            self._temperature = batch.sampler.temperature.clamp_min(_MIN_TEMPERATURE)[:, None, None]

    def candidates(self) -> Candidates:
        return Candidates.join([self.root, *([self.lookup.candidates()] if self.lookup else ()), *self.levels])

    def grow(
        self,
        logits: Tensor,  # [batch, the frontier's width or 1, draft vocabulary]
        vocabulary: Tensor,  # [draft vocabulary]: the target's id of each token
        branches: int,
        allowed: Tensor,  # [batch]: the sequences that may go deeper
        confidence: Tensor | None = None,  # [batch, the frontier's width]: the drafter's, in each node's first child
    ) -> None:
        """Add the best `branches` children of each frontier node. The best `branches` of all become the frontier."""
        parents, scores = self.frontier.indices, torch.where(allowed[:, None], self.frontier.scores, -torch.inf)
        tokens, raw_probs = (part.expand(*parents.shape, -1) for part in self.children(logits, vocabulary, branches))
        if confidence is not None:  # It replaces the first child's probability, and the others are rescaled to fit.
            own = confidence.nan_to_num(0)[:, :, None]
            others = raw_probs[:, :, 1:] * (1 - own) / (1 - raw_probs[:, :, :1]).clamp_min(1e-6)
            raw_probs = torch.cat([own, others.minimum(own)], dim=2)
        branches, first = tokens.shape[2], self.size
        bins = torch.arange(branches, device=tokens.device).clamp_max_(1) + FIRST_DRAFTER_BIN + 2 * min(self.depth, 2)
        probs = raw_probs if self.factors is None else raw_probs * self.factors[:, None, bins]
        # At most one child can be right, so their probabilities must not sum to more than 1.
        probs = (probs / (probs.sum(dim=2, keepdim=True) / MAX_PROB).clamp_min_(1)).clamp_min_(_MIN_PROB)

        from_lookup = None
        if self.lookup and self.depth < self.lookup.depth:
            from_lookup = self._merge(self.lookup, tokens, probs, scores > -torch.inf)
        level = Candidates(
            tokens.flatten(1),
            parents.repeat_interleave(branches, dim=1),
            (probs.log() + scores[:, :, None]).flatten(1),
            raw_probs.flatten(1),
            bins.expand_as(tokens).flatten(1),
            tokens.new_full((1, 1), BY_DRAFTER).expand(len(tokens), parents.shape[1] * branches),
        )
        places = torch.arange(level.tokens.shape[1], device=tokens.device).expand_as(level.tokens)
        fields = [places + first, level.scores, level.tokens, places // branches]
        if from_lookup:
            fields = [torch.cat(pair, dim=1) for pair in zip(fields, from_lookup, strict=True)]
        indices, scores, tokens, origins = fields
        scores, best = scores.topk(branches)
        self.frontier = Frontier(indices.gather(1, best), scores, tokens.gather(1, best), origins.gather(1, best))
        self.levels.append(level)
        self.size, self.depth = first + level.tokens.shape[1], self.depth + 1

    def children(self, logits: Tensor, vocabulary: Tensor, branches: int) -> tuple[Tensor, Tensor]:
        """The likeliest tokens after each node and their raw probabilities, each [batch, width or 1, branches]."""
        raw_probs, columns = (logits / self._temperature).softmax(dim=2).topk(min(branches, len(vocabulary)))
        return vocabulary[columns], raw_probs.nan_to_num_(0)  # An overflow in the drafter only makes a poor draft.

    def _merge(
        self,
        lookup: LookupChains,
        tokens: Tensor,  # [batch, width, branches]: the drafter's new children
        probs: Tensor,  # [batch, width, branches]
        alive: Tensor,  # [batch, width]: the frontier nodes that may have children
    ) -> list[Tensor]:
        """Keep a token that both propose once, as lookup's node, with the two probabilities as independent evidence.

        This changes `probs` and `lookup.probs`. It returns the fields of a frontier of lookup's nodes at this depth.
        """
        depth = self.depth
        lookup_probs, lookup_tokens = lookup.probs[:, depth], lookup.tokens[:, depth]  # [batch, chains]
        # These two are [batch, width, chains] and [batch, width, branches, chains].
        is_parent = (self.frontier.indices[:, :, None] == lookup.parents[depth]) & alive[:, :, None]
        same = is_parent[:, :, None] & (tokens[..., None] == lookup_tokens[:, None, None])
        agreed = (probs[..., None] * same).sum(dim=(1, 2))
        sources = lookup.sources[:, depth]
        sources.masked_fill_(agreed > 0, BY_BOTH_LOOKUP_SURER).masked_fill_(agreed > lookup_probs, BY_BOTH)
        lookup_probs.addcmul_(1 - lookup_probs, agreed).clamp_max_((1 + MAX_PROB) / 2)
        probs.masked_fill_(same.any(dim=3), 0)
        reached, origins = is_parent.max(dim=1)
        if tokens.shape[2] == 1:  # A chain can hold only the likelier of the two proposals.
            wins = reached & (lookup_probs >= probs[:, 0])
            lookup_probs.mul_(wins | ~alive)
            probs.mul_(~wins[:, None])
        scores = (self.frontier.scores.gather(1, origins) + lookup_probs.log()).where(reached, -torch.inf)
        return [lookup.indices[depth].expand_as(origins), scores, lookup_tokens.clamp_min(0), origins]

    def prospects(self) -> Prospects:
        """Copy the frontier to the host, in one read."""
        probs = uncovered = self.frontier.scores.exp()
        if self.lookup and self.depth < self.lookup.depth:
            is_parent = self.frontier.indices[:, :, None] == self.lookup.parents[self.depth]
            uncovered = probs * (1 - (is_parent * self.lookup.probs[:, self.depth, None]).sum(dim=2))
        host = torch.stack([probs, uncovered, self.frontier.indices]).cpu().numpy()
        return Prospects(host[0], host[1], host[2] > (self.lookup.size if self.lookup else 0))


class SampledChain(Beam):
    """A chain of tokens drawn from the drafter's distribution q, under each sequence's own sampling settings."""

    def __init__(self, batch: RoundBatch) -> None:
        super().__init__(batch, None, None)
        self.qs: list[Tensor] = []  # [batch, vocabulary] for each depth

    def children(self, logits: Tensor, vocabulary: Tensor, branches: int) -> tuple[Tensor, Tensor]:
        sampler, (likeliest, raw_probs) = self.batch.sampler, super().children(logits, vocabulary, 1)
        full_logits = logits.new_full([len(logits), sampler.settings.vocab_size], -torch.inf)
        full_logits.index_copy_(1, vocabulary, logits[:, 0].nan_to_num(0, 1e30).clamp_min_(-1e30))
        if sampler.mode.biases:  # q must stay a distribution even if the whole draft vocabulary is suppressed.
            full_logits = sampler.biased(full_logits).clamp_min_(-1e30)
        if sampler.mode.penalises:
            path = torch.cat([level.tokens for level in (self.root, *self.levels)], dim=1)[:, 1:]
            full_logits = sampler.penalised(full_logits, (path, torch.ones_like(path)))
        self.qs.append(q := sampler.distribution(full_logits))
        drawn = sampler.draw(q, self.batch.context.lengths + self.depth, DRAFT_DRAW)[:, None]
        # Dropping a token for its own score would bias the output, so low confidence only stops what follows it.
        samples = (sampler.temperature > 0)[:, None, None]
        return drawn[:, None].where(samples, likeliest), q.gather(1, drawn)[:, None].where(samples, raw_probs)
