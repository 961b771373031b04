"""Training many drafts at once. A draft begins at an anchor: a row t after which the target has chosen x[t+1]."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from draftsmith.heads.base import Batch, Prediction

_QUERIES_AT_ONCE = 256


@dataclass(frozen=True)
class Anchors:
    batch: Batch
    chosen: Tensor  # [rows]
    rows: Tensor  # [anchors]: the chosen rows, and row 0 so that every weight takes part even if none is chosen

    @classmethod
    def of(cls, batch: Batch, share: float = 1.0) -> Self:
        """The supervised rows, or a random share of them that does not depend on the rest of the batch."""
        chosen = batch.supervised
        if share < 1:
            draws = (batch.positions * 40_503 + batch.labels * 30_011 + batch.seed % 65_521) % 65_521
            chosen = chosen & (draws * (draws + 12_347) % 65_521 < share * 65_521)
        return cls(batch, chosen, (chosen | (torch.arange(len(chosen), device=chosen.device) == 0)).nonzero()[:, 0])

    def tokens(self, step: int) -> Tensor:
        """x[t+1+step] for each anchor. Beyond the end of its sequence the value is arbitrary, and never scored."""
        return self.batch.labels.roll(-step)[self.rows]

    def positions(self, step: int) -> Tensor:
        return self.batch.positions[self.rows] + step

    def prediction(self, states: Sequence[Tensor]) -> Prediction:
        """Line up each depth's states [anchors, width] with the row that they guess: the anchor's plus the depth."""
        batch, placed, masks = self.batch, [], []
        for depth, state in enumerate(states, start=1):
            placed.append(
                state.new_zeros(len(self.chosen), state.shape[1]).index_copy(0, self.rows, state).roll(depth, 0)
            )
            masks.append(batch.supervised & self.chosen.roll(depth) & (batch.positions >= depth))
        return Prediction(torch.stack(placed), torch.stack(masks))

    def attend(
        self,
        queries: Tensor,  # [anchors, n, heads, head size]
        context: tuple[Tensor, Tensor],  # keys and values, [rows, kv heads, head size]
        own: tuple[Tensor, Tensor],  # keys and values, [anchors, m, kv heads, head size]
    ) -> Tensor:
        """Each anchor's queries see its sequence up to the anchor, and all of its own keys.

        Masks are built for a few anchors at a time and again for backward, so memory is linear in the context.
        """
        starts, outputs = self.rows - self.batch.positions[self.rows], []
        size = max(1, _QUERIES_AT_ONCE // queries.shape[1])
        for at in range(0, len(queries), size):
            some = slice(at, at + size)
            first, last = starts[some], self.rows[some]
            seen = slice(int(first[0]), int(last[-1]) + 1)
            keys, values = ((shared[seen], private[some]) for shared, private in zip(context, own, strict=True))
            bounds = first - seen.start, last - seen.start
            outputs.append(checkpoint(_attend, queries[some], *keys, *values, *bounds, use_reentrant=False))
        return torch.cat(outputs)


def _attend(
    queries: Tensor, keys: Tensor, own_keys: Tensor, values: Tensor, own_values: Tensor, first: Tensor, last: Tensor
) -> Tensor:
    rows = torch.arange(len(keys), device=keys.device)
    itself = torch.eye(len(queries), dtype=torch.bool, device=keys.device).repeat_interleave(own_keys.shape[1], dim=1)
    visible = torch.cat([(first[:, None] <= rows) & (rows <= last[:, None]), itself], dim=1)
    keys, values = torch.cat([keys, own_keys.flatten(0, 1)]), torch.cat([values, own_values.flatten(0, 1)])
    query, key, value = (each.transpose(0, 1)[None] for each in (queries.flatten(0, 1), keys, values))
    mask = visible.repeat_interleave(queries.shape[1], dim=0)
    output = scaled_dot_product_attention(query, key, value, mask, enable_gqa=True)
    return output[0].transpose(0, 1).reshape(queries.shape)
