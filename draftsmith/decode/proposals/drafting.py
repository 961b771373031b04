"""Driving a drafter: feeding it what the target accepted, and stepping it along a beam."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from draftsmith.decode.proposals.beam import Beam
from draftsmith.decode.state import DeviceState, Rows
from draftsmith.decode.tree import Shape
from draftsmith.heads.base import Drafter
from draftsmith.models.attention.interface import KVCache
from draftsmith.models.attention.packing import Packing
from draftsmith.models.attention.pool import KVPool


@dataclass(frozen=True)
class Drafting:
    drafter: Drafter
    pool: KVPool  # with the same pages as the target's
    triton: bool
    state: DeviceState
    min_confidence: float | None
    # A hook is shown the rows, the depth from 0 and the logits there. It runs inside the round, and may be captured.
    logits_hooks: list[Callable[[Rows, int, Tensor], None]] = field(default_factory=list)

    def feed(self, rows: Rows, packing: Packing) -> tuple[Tensor, Tensor]:
        """Give it the start of each sequence's backlog. Returns its packed results, and the newest position's place."""
        last = (rows.context.lengths - rows.fed - 1).clamp_(0, packing.width - 1)
        offsets = torch.arange(packing.width, device=last.device).minimum(last[:, None])  # padding repeats the last
        places = packing.pack(self.state.places(rows.slots, rows.fed[:, None] + offsets))
        known = [each.fed for each in rows.generations] if rows.generations else None
        attention = self._cache(rows, rows.fed, known).chain(packing, None if known else last)
        results = self.drafter.prefill(self.state.backlog_tokens[places], self.state.backlog_inputs[places], attention)
        return results, packing.starts[:-1] + last

    def search(self, rows: Rows, beam: Beam, shape: Shape, next_width: Callable[[Beam], int]) -> None:
        """Grow `beam` one depth a step, for as long as `next_width` is above 0."""
        drafter, lengths, device = self.drafter, rows.context.lengths, rows.slots.device
        # A captured round takes the longest backlog that a round of its shape leaves.
        backlogs = [each.backlog for each in rows.generations] if rows.generations else [shape.nodes + 1] * len(lengths)
        fed, newest = self.feed(rows, Packing(backlogs, device))
        cache = self._cache(rows, lengths, rows.context.host_lengths)
        logits, states = drafter.first(fed[newest], rows.roots, cache)
        for hook in self.logits_hooks:
            hook(rows, 0, logits)

        reach = rows.room - 1  # the last token of a round is the target's own
        if drafter.context_length:
            reach = reach.minimum(drafter.context_length - lengths)
        beam.grow(
            logits, drafter.vocabulary, shape.width, reach > 0, drafter.confidence(states, rows.roots[:, None], 0)
        )
        visible = torch.ones(len(lengths), 1, 0, dtype=torch.bool, device=device)  # of the drafter's tentative entries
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
                hook(rows, beam.depth, logits)
            allowed = reach > beam.depth
            if self.min_confidence:
                allowed &= frontier.scores.exp().sum(dim=1) >= self.min_confidence
            confidence = drafter.confidence(states, frontier.tokens, beam.depth)
            beam.grow(logits, drafter.vocabulary, shape.width, allowed, confidence)

    def _cache(self, rows: Rows, fed: Tensor, known: Sequence[int] | None) -> KVCache:
        lead = self.drafter.lead
        context = replace(rows.context, lengths=fed + lead, host_lengths=known and [each + lead for each in known])
        return KVCache(self.pool, context, self.triton)


def _inherited(values: Tensor, origins: Tensor) -> Tensor:
    """From the last frontier's `values` [batch, width or 1, ...], those of each new node's parent."""
    if values.shape[1] == 1:
        return values
    return values[torch.arange(len(values), device=values.device)[:, None], origins]
