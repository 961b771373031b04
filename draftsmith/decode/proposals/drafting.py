"""Driving a drafter: feeding it what the target accepted, and stepping it along a beam."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from draftsmith.decode.proposals.beam import Beam
from draftsmith.decode.state import DeviceState, RoundBatch, RoundMode
from draftsmith.decode.tree import Shape
from draftsmith.heads.base import Drafter
from draftsmith.models.attention.interface import KVCache
from draftsmith.models.attention.packing import Packing
from draftsmith.models.attention.pool import KVPool


@dataclass(frozen=True)
class Drafting:
    drafter: Drafter
    pool: KVPool  # indexed by the target's block table, unless the drafter has a window
    triton: bool
    state: DeviceState
    min_confidence: float | None
    # A hook receives the batch, the depth from 0 and the logits there. It runs inside the round, and may be captured.
    logits_hooks: list[Callable[[RoundBatch, int, Tensor], None]] = field(default_factory=list)

    def feed(self, batch: RoundBatch, packing: Packing) -> tuple[Tensor, Tensor]:
        """Give the drafter the start of each backlog.

        Returns its packed results, and the index [batch] among them of the last position that each sequence fed.
        """
        state, lengths = self.state, batch.draft_cache_lengths
        last = (batch.context.lengths - lengths - 1).clamp_(0, packing.width - 1)
        offsets = torch.arange(packing.width, device=last.device).minimum(last[:, None])  # Padding repeats the last.
        indices = packing.pack(state.backlog_indices(batch.slots, lengths[:, None] + offsets))
        if batch.mode is RoundMode.CAPTURED:
            attention = self._cache(batch, lengths, None).chain(packing, last)
        else:
            host_lengths = [generation.draft_cache_length for generation in batch.generations]
            attention = self._cache(batch, lengths, host_lengths).chain(packing, None)
        results = self.drafter.prefill(state.backlog_tokens[indices], state.backlog_inputs[indices], attention)
        return results, packing.starts[:-1] + last

    def search(self, batch: RoundBatch, beam: Beam, shape: Shape, next_width: Callable[[Beam], int]) -> None:
        """Grow `beam` by one depth in each step, up to `shape.depth` or until `next_width` returns 0."""
        drafter, lengths, device = self.drafter, batch.context.lengths, batch.slots.device
        if batch.mode is RoundMode.CAPTURED:  # This is the longest backlog that a round of this shape can leave.
            backlogs = [shape.nodes + 1] * len(lengths)
        else:
            backlogs = [generation.backlog for generation in batch.generations]
        results, newest = self.feed(batch, Packing(backlogs, device))
        cache = self._cache(batch, lengths, batch.context.host_lengths)
        logits, states = drafter.first(results[newest], batch.roots, cache)
        for hook in self.logits_hooks:
            hook(batch, 0, logits)

        reach = batch.remaining - 1  # The bonus token takes an answer's last place.
        if drafter.context_length:
            reach = reach.minimum(drafter.context_length - lengths)
        confidence = drafter.confidence(states, batch.roots[:, None], 0)
        beam.grow(logits, drafter.vocabulary, shape.width, reach > 0, confidence)
        # The attention mask [batch, frontier, entries] and the depths [batch, entries] of the drafter's own tree.
        visible = torch.ones(len(lengths), 1, 0, dtype=torch.bool, device=device)
        depths = lengths.new_empty(len(lengths), 0)
        while beam.depth < shape.depth and (width := next_width(beam)):
            frontier = beam.frontier = beam.frontier.best(width)
            nodes = torch.arange(width := frontier.tokens.shape[1], device=device)
            itself = (nodes[:, None] == nodes).expand(len(lengths), -1, -1)
            visible = torch.cat([_inherited(visible, frontier.origins).expand(-1, width, -1), itself], dim=2)
            depths = pad(depths, (0, width), value=beam.depth - 1)
            parents = _inherited(states, frontier.origins)
            logits, states = drafter.extend(parents, frontier.tokens, beam.depth, cache.tree(visible, depths))
            for hook in self.logits_hooks:
                hook(batch, beam.depth, logits)
            allowed = reach > beam.depth
            if self.min_confidence:
                allowed &= frontier.scores.exp().sum(dim=1) >= self.min_confidence
            confidence = drafter.confidence(states, frontier.tokens, beam.depth)
            beam.grow(logits, drafter.vocabulary, shape.width, allowed, confidence)

    def _cache(self, batch: RoundBatch, lengths: Tensor, host_lengths: Sequence[int] | None) -> KVCache:
        """The drafter's KV cache once it has read `lengths` [batch] positions. A draft model holds one entry more."""
        offset = self.drafter.cache_offset
        host_lengths = host_lengths and [length + offset for length in host_lengths]
        context = replace(batch.context, lengths=lengths + offset, host_lengths=host_lengths)
        if self.drafter.window:
            host_table = [generation.draft_pages for generation in batch.generations] or None
            context = replace(context, table=self.state.draft_table.index_select(0, batch.slots), host_table=host_table)
        return KVCache(self.pool, context, self.triton)


def _inherited(
    values: Tensor,  # [batch, the last frontier's width or 1, ...]
    origins: Tensor,  # [batch, the new frontier's width]
) -> Tensor:
    """Give each node of the new frontier its parent's values."""
    if values.shape[1] == 1:
        return values
    return values[torch.arange(len(values), device=values.device)[:, None], origins]
