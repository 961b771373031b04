"""One round of speculative decoding, for every device: draft, verify, accept, commit.

The round is a function of tensors over `[batch, nodes]`. Unless it is given a controller to consult while drafting,
it has fixed shapes and reads nothing on the host, so it can be captured whole. Plain decoding is a round with no draft.

A round gains the accepted draft tokens and one more, the bonus token, which the target chose after the last of them.
"""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from draftsmith.decode.control.controller import Controller
from draftsmith.decode.outcome import Report
from draftsmith.decode.proposals.beam import Beam, SampledChain
from draftsmith.decode.proposals.calibration import evidence
from draftsmith.decode.proposals.drafting import Drafting
from draftsmith.decode.state import DeviceState, RoundBatch, RoundMode
from draftsmith.decode.tree import Candidates, Shape, Tree
from draftsmith.decode.verifier import Verifier
from draftsmith.models.attention.interface import KVCache
from draftsmith.models.attention.metadata import AttentionMetadata
from draftsmith.models.attention.packing import Packing
from draftsmith.models.model import Features


@dataclass(frozen=True, slots=True)
class Draft:
    tree: Tree
    beam: Beam
    candidates: Candidates
    kept: Tensor  # [batch, nodes]: the candidate that each node is
    is_chain: bool


@dataclass(frozen=True, slots=True)
class Verified:
    """The target's pass over every node."""

    features: Features  # [packed nodes, width]
    chosen: Tensor  # [batch, nodes]: the target's token after each node


@dataclass(frozen=True, slots=True)
class Accepted:
    """The path of each tree that the target agreed with. Paths are padded to a common length, n."""

    tokens: Tensor  # [batch, n]: the accepted draft tokens, and then the bonus token
    counts: Tensor  # [batch]: how many of the n are real
    features: Features  # [batch * n, width]
    path: Tensor | None = None  # [batch, n]: the nodes, from the root on. A plain step has no tree.
    mask: Tensor | None = None  # [batch, nodes]: whether each node is on the path


@dataclass(frozen=True, slots=True)
class RoundResult:
    report: Report
    features: Features  # [batch * n, width], along the accepted paths


@dataclass(frozen=True)
class Round:
    verifier: Verifier
    drafting: Drafting | None
    state: DeviceState
    samples_chains: bool  # whether draft tokens are sampled at a temperature above 0, rather than the likeliest taken

    def draft(
        self,
        batch: RoundBatch,
        shape: Shape,
        lookup: Tensor | None = None,  # [4, batch, depth, chains], from `lookup_chains`
        factors: Tensor | None = None,  # [batch, bins], which calibrate the raw probabilities
        controller: Controller | None = None,  # may stop the search early and prune the tree, in an eager round
    ) -> Draft | None:
        """Propose candidates and keep the likeliest, which form the tree of that size with the most expected tokens."""
        if not shape.depth and lookup is None:
            return None
        samples = self.samples_chains and batch.sampler.mode.samples
        beam = SampledChain(batch) if samples else Beam(batch, lookup, factors)
        if self.drafting and shape.depth:
            self.drafting.search(batch, beam, shape, controller.next_width if controller else lambda _: shape.width)
        candidates = beam.candidates()
        scores, kept = candidates.scores.topk(min(shape.nodes + 1, beam.size))
        if controller:
            packing = Packing(controller.prune(scores), kept.device)
            kept = kept[:, : packing.width]
            valid = torch.arange(packing.width, device=kept.device) < packing.starts.diff()[:, None]
        else:
            packing, valid = Packing([kept.shape[1]] * len(kept), kept.device), scores > -torch.inf
        return Draft(Tree.of(candidates, kept, valid, packing), beam, candidates, kept, shape.width == 1)

    def finish(self, batch: RoundBatch, draft: Draft | None) -> RoundResult:
        verified = self.verify(batch, draft)
        accepted = self.accept(batch, draft, verified)
        self.commit(batch, draft, accepted)
        return RoundResult(_report(draft, verified, accepted), accepted.features)

    def verify(self, batch: RoundBatch, draft: Draft | None) -> Verified:
        """Run the target once over all the trees."""
        if draft is None:
            tokens = batch.roots
            metadata = AttentionMetadata(Packing([1] * len(tokens), tokens.device), batch.context)
        else:
            tree = draft.tree
            tokens = tree.packing.pack(tree.tokens)
            metadata = AttentionMetadata(tree.packing, batch.context, tree.ancestors, tree.depths)
        features, chosen = self.verifier(
            batch.slots, tokens, metadata, lambda logits: _choose(logits, batch, draft, metadata)
        )
        return Verified(features, metadata.packing.unpack(chosen))

    @staticmethod
    def accept(batch: RoundBatch, draft: Draft | None, verified: Verified) -> Accepted:
        """Follow each tree from its root for as long as it has the token that the target chose."""
        if draft is None:
            return Accepted(verified.chosen, batch.remaining.clamp_max(1), verified.features)
        tree = draft.tree
        mask = tree.accepted(verified.chosen)
        path = tree.depths.masked_fill(~mask, tree.packing.width).argsort(dim=1)  # Accepted nodes sort first.
        if not draft.beam.lookup:  # Only lookup's chains can be deeper than the drafter's steps.
            path = path[:, : draft.beam.depth + 1]
        counts = mask.sum(dim=1).minimum(batch.remaining)
        features = verified.features[tree.packing.tokens.gather(1, path).flatten()]
        return Accepted(verified.chosen.gather(1, path), counts, features, path, mask)

    def commit(self, batch: RoundBatch, draft: Draft | None, accepted: Accepted) -> None:
        """Advance the caches and the sequences along the accepted paths. Later rounds overwrite the padding."""
        state, lengths, tokens = self.state, batch.context.lengths, accepted.tokens.clamp_min(0)
        last = (accepted.counts[:, None] - 1).clamp_min_(0)
        if draft and accepted.path is not None:
            for pool in self.verifier.pools:
                if not draft.is_chain and draft.tree.packing.width > 2:  # A chain's keys are already in place.
                    KVCache(pool, batch.context).commit(accepted.path)
                if pool.states:
                    pool.commit_states(batch.slots, accepted.path.gather(1, last)[:, 0])
        offsets = torch.arange(tokens.shape[1], device=tokens.device)
        if self.drafting:
            positions = lengths[:, None] + offsets if len(offsets) > 1 else lengths[:, None]
            state.add_to_backlog(batch.slots, positions, tokens, self.drafting.drafter.inputs(accepted.features))
        if batch.sampler.mode.penalises:
            state.sampling.count(batch.slots, tokens, offsets < accepted.counts[:, None])
        # A drafter that ran in this round began by reading its whole backlog.
        draft_cache_lengths = lengths if draft and draft.beam.depth else batch.draft_cache_lengths
        state.advance(batch, accepted.counts, draft_cache_lengths, tokens.gather(1, last)[:, 0])

    def catch_up(self, batch: RoundBatch, packing: Packing) -> None:
        """Feed the drafter up to `packing.width` positions of each backlog, but never the newest one."""
        assert self.drafting is not None
        before_newest = batch.context.lengths - 1
        self.drafting.feed(replace(batch, context=replace(batch.context, lengths=before_newest)), packing)
        self.state.advance(batch, 0, (batch.draft_cache_lengths + packing.width).minimum(before_newest), batch.roots)


def _choose(
    logits: Tensor,  # [packed nodes, vocabulary]
    batch: RoundBatch,
    draft: Draft | None,
    metadata: AttentionMetadata,
) -> Tensor:
    """Sample the target's token at every node at once, each as if the node's path had been accepted."""
    sampler, packing, chain, sampled_rows = batch.sampler, metadata.packing, None, None
    if draft and (sampler.mode.samples or sampler.mode.penalises or sampler.mode.biases):
        sampler = sampler.at(packing.places[0])
    logits = sampler.biased(logits)
    if sampler.mode.penalises:
        logits = sampler.penalised(logits, draft.tree.paths() if draft else None)
    if draft and isinstance(draft.beam, SampledChain):  # Node i + 1 was drawn from the distribution q at node i.
        q = torch.stack(draft.beam.qs, dim=1)[:, : packing.width - 1] * draft.tree.valid[:, 1:, None]
        chain = packing.pack(pad(q, (0, 0, 0, 1))), packing.pack(draft.tree.tokens.roll(-1, 1))
    if batch.mode is RoundMode.EAGER and sampler.mode.samples:  # The host knows which rows can skip the sampling.
        greedy = [generation.sampling.greedy for generation in batch.generations]
        if any(greedy):
            sampled_rows = torch.as_tensor(np.flatnonzero(~np.repeat(greedy, packing.counts)), device=logits.device)
    return sampler.choose(logits, metadata.positions, chain, sampled_rows)


def _report(draft: Draft | None, verified: Verified, accepted: Accepted) -> Report:
    if draft is None or accepted.mask is None:
        return Report.of_plain_step(verified.chosen)
    found = None
    if draft.beam.factors is not None:
        found = evidence(draft.candidates, draft.kept, verified.chosen.masked_fill(~accepted.mask, -1))
    return Report.of_tree(
        chosen=verified.chosen,
        accepted=accepted.mask,
        parents=draft.tree.parents,
        depths=draft.tree.depths * draft.tree.valid,
        sources=draft.candidates.sources.gather(1, draft.kept),
        evidence=found,
    )
