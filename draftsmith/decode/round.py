"""One round of speculative decoding, for every device: draft, select, verify, accept, commit.

It is a function of tensors over `[batch, nodes]`. Without a `controller` to ask between its stages it reads nothing
on the host and has fixed shapes, so it can be captured whole. Plain decoding is the round with no draft.
"""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from draftsmith.decode.control.controller import Controller
from draftsmith.decode.proposals.beam import Beam, SampledChain
from draftsmith.decode.proposals.calibration import evidence
from draftsmith.decode.proposals.drafting import Drafting
from draftsmith.decode.state import DeviceState, Rows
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
    kept: Tensor  # [batch, nodes]: which candidate each node is
    is_chain: bool


@dataclass(frozen=True)
class Round:
    verifier: Verifier
    drafting: Drafting | None
    state: DeviceState
    samples_chains: bool  # whether a sequence that samples has its drafts drawn, and not chosen

    def draft(
        self, rows: Rows, shape: Shape, lookup: Tensor | None, ratios: Tensor | None, controller: Controller | None
    ) -> Draft | None:
        """Propose candidates, and select the likeliest: the tree of its size with the most expected tokens."""
        if not shape.depth and lookup is None:
            return None
        beam = SampledChain(rows) if self.samples_chains and rows.sampler.mode.samples else Beam(rows, lookup, ratios)
        if self.drafting and shape.depth:
            self.drafting.search(rows, beam, shape, controller.next_width if controller else lambda _: shape.width)
        candidates = beam.candidates()
        scores, kept = candidates.scores.topk(min(shape.nodes + 1, beam.size))
        packing, valid = Packing([kept.shape[1]] * len(kept), kept.device), scores > -torch.inf
        if controller:
            packing = Packing(controller.prune(scores, candidates.sources.gather(1, kept)), kept.device)
            kept = kept[:, : packing.width]
            valid = torch.arange(packing.width, device=kept.device) < packing.starts.diff()[:, None]
        return Draft(Tree.of(candidates, kept, valid, packing), beam, candidates, kept, shape.width == 1)

    def finish(self, rows: Rows, draft: Draft | None) -> tuple[Tensor, Features]:
        """Verify, accept and commit. Returns what `Outcome` reads, and the features at the accepted nodes."""
        features, chosen = self.verify(rows, draft)
        if draft is None:
            self._commit(rows, features, chosen, rows.room.clamp_max(1), drafted=False)
            return chosen, features

        tree, accepted = draft.tree, draft.tree.accepted(chosen)
        path = tree.depths.masked_fill(~accepted, tree.packing.width).argsort(dim=1)  # the accepted nodes come first
        if not draft.beam.lookup:
            path = path[:, : draft.beam.depth + 1]
        count = accepted.sum(dim=1).minimum(rows.room)
        for pool in self.verifier.pools:
            if not draft.is_chain and tree.packing.width > 2:  # a chain's keys lie in place already
                KVCache(pool, rows.context).commit(path)
            if pool.states:
                pool.commit_states(rows.slots, path.gather(1, (count[:, None] - 1).clamp_min_(0))[:, 0])
        features = features[tree.packing.tokens.gather(1, path).flatten()]
        self._commit(rows, features, chosen.gather(1, path), count, drafted=draft.beam.depth > 0)

        sources = draft.candidates.sources.gather(1, draft.kept)
        report = [chosen, accepted, tree.parents, tree.depths * tree.valid, sources]
        if draft.beam.ratios is not None:
            report.append(evidence(draft.candidates, draft.kept, chosen.masked_fill(~accepted, -1)).flatten(1))
        return torch.cat([each.float() for each in report], dim=1), features

    def verify(self, rows: Rows, draft: Draft | None) -> tuple[Features, Tensor]:
        """One pass of the target: its packed features, and its token after every node [batch, nodes]."""
        if draft is None:
            tokens = rows.roots
            metadata = AttentionMetadata(Packing([1] * len(tokens), tokens.device), rows.context)
        else:
            tree = draft.tree
            tokens = tree.packing.pack(tree.tokens)
            metadata = AttentionMetadata(tree.packing, rows.context, tree.ancestors, tree.depths)
        features, chosen = self.verifier(
            rows.slots, tokens, metadata, lambda logits: _choose(logits, rows, draft, metadata)
        )
        return features, metadata.packing.unpack(chosen)

    def catch_up(self, rows: Rows, packing: Packing) -> None:
        """Feed the drafter up to `packing.width` positions of each backlog, but never the newest one."""
        assert self.drafting is not None
        before_newest = rows.context.lengths - 1
        self.drafting.feed(replace(rows, context=replace(rows.context, lengths=before_newest)), packing)
        self.state.advance(rows, 0, (rows.fed + packing.width).minimum(before_newest), rows.roots)

    def _commit(self, rows: Rows, features: Features, emitted: Tensor, count: Tensor, drafted: bool) -> None:
        """Of the `emitted` tokens [batch, n], `count` are real. Whatever lies beyond is overwritten later."""
        state, lengths, emitted = self.state, rows.context.lengths, emitted.clamp_min(0)
        places = torch.arange(emitted.shape[1], device=emitted.device)
        roots = emitted.gather(1, (count[:, None] - 1).clamp_min_(0))
        if self.drafting:
            positions = lengths[:, None] + places if len(places) > 1 else lengths[:, None]
            state.remember(rows.slots, positions, emitted, self.drafting.drafter.inputs(features))
        if rows.sampler.mode.penalises:
            state.sampling.count(rows.slots, emitted, places < count[:, None])
        state.advance(rows, count, lengths if drafted else rows.fed, roots[:, 0])


def _choose(logits: Tensor, rows: Rows, draft: Draft | None, metadata: AttentionMetadata) -> Tensor:
    """The target's token at every node at once, each as if the node's path had been accepted."""
    sampler, packing, chain, drawing = rows.sampler, metadata.packing, None, None
    if draft and (sampler.mode.samples or sampler.mode.penalises or sampler.mode.biases):
        sampler = sampler.at(packing.places[0])
    logits = sampler.biased(logits)
    if sampler.mode.penalises:
        logits = sampler.penalised(logits, draft.tree.paths() if draft else None)
    if draft and isinstance(draft.beam, SampledChain):  # node i + 1 was drawn from the q at node i
        q = torch.stack(draft.beam.qs, dim=1)[:, : packing.width - 1] * draft.tree.valid[:, 1:, None]
        chain = packing.pack(pad(q, (0, 0, 0, 1))), packing.pack(draft.tree.tokens.roll(-1, 1))
    if rows.generations and sampler.mode.samples and any(greedy := [each.sampling.greedy for each in rows.generations]):
        drawing = torch.as_tensor(np.flatnonzero(~np.repeat(greedy, packing.counts)), device=logits.device)
    return sampler.choose(logits, metadata.positions, chain, drawing)
