"""What the device holds of every running sequence, in tensors that keep their addresses."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from draftsmith.decode.sampling import Sampler, SamplingMode, SamplingTensors
from draftsmith.decode.sequence import Generation
from draftsmith.models.attention.metadata import Context
from draftsmith.models.attention.pool import NULL_PAGE


@dataclass(frozen=True, slots=True)
class Rows:
    """The sequences of one round. Each tensor is [batch]."""

    slots: Tensor
    context: Context  # the target's; it holds every token but the newest
    fed: Tensor  # positions that the drafter has taken in, which is at least one fewer
    roots: Tensor  # the newest token
    room: Tensor  # tokens that the answer may still gain
    sampler: Sampler
    generations: Sequence[Generation] | None  # None in a captured round, which must not depend on the host


class DeviceState:
    """A row for each slot, and one more, `idle`, for the rows of a captured batch that no sequence fills.

    The backlog is a ring of what the target accepted and the drafter has yet to take in. A drafter is fed only when it
    is asked to draft or the ring is full, so one that rests costs next to nothing.
    """

    def __init__(self, slots: int, vocab_size: int, ring: int, device: torch.device) -> None:
        self.idle, self.ring, self.device = slots, ring, device
        # By slot: the committed length, the positions fed, the newest token, and the position of the last one allowed.
        self.progress = torch.tensor([[1], [0], [0], [1]], device=device).repeat(1, slots + 1)
        self.table = torch.full([slots + 1, 0], NULL_PAGE, device=device)
        self.sampling = SamplingTensors(slots + 1, vocab_size, device)
        self.backlog_tokens = torch.zeros((slots + 1) * ring, dtype=torch.long, device=device)  # x[j+1] at position j
        self.backlog_inputs = torch.zeros(0, device=device)  # [(slots + 1) * ring, width], from the first prefill on

    def rows(self, slots: Tensor, mode: SamplingMode, generations: Sequence[Generation] | None) -> Rows:
        lengths, fed, roots, ends = self.progress.index_select(1, slots).unbind()
        known = generations and ([each.pages for each in generations], [len(each.tokens) - 1 for each in generations])
        pages, host_lengths = known or (None, None)
        context = Context(self.table.index_select(0, slots), lengths, pages, host_lengths, slots)
        return Rows(slots, context, fed, roots, ends - lengths, Sampler(self.sampling, mode, slots), generations)

    def advance(self, rows: Rows, count: Tensor | int, fed: Tensor, roots: Tensor) -> None:
        self.progress[:3].index_copy_(1, rows.slots, torch.stack([rows.context.lengths + count, fed, roots]))

    def places(self, slots: Tensor, positions: Tensor) -> Tensor:
        """Where in the backlog these positions [batch, n] lie."""
        return torch.add(positions % self.ring, slots[:, None], alpha=self.ring)

    def remember(
        self,
        slots: Tensor,  # [batch]
        positions: Tensor,  # [batch, n]
        tokens: Tensor,  # [batch, n]
        inputs: Tensor,  # [batch * n, width]
    ) -> None:
        """Add to the backlog. These three kernels are nearly all that a resting drafter adds to a step."""
        if self.backlog_inputs.ndim == 1:
            self.backlog_inputs = inputs.new_zeros(len(self.backlog_tokens), inputs.shape[-1])
        places, rings = (slots[:, None], positions % self.ring), (self.idle + 1, self.ring)
        self.backlog_tokens.unflatten(0, rings)[places] = tokens
        self.backlog_inputs.unflatten(0, rings)[places] = inputs.unflatten(0, tokens.shape)

    def start(self, generations: Sequence[Generation]) -> None:
        """Enter sequences whose prefill has ended."""
        values = [(len(each.tokens) - 1, each.fed, each.tokens[-1], each.end - 1) for each in generations]
        self.progress[:, self.slots_of(generations)] = torch.tensor(values, device=self.device).T

    def widen_table(self, pages: int) -> None:
        self.table = torch.nn.functional.pad(self.table, (0, pages - self.table.shape[1]), value=NULL_PAGE)

    def set_pages(self, generations: Sequence[Generation]) -> None:
        table = np.full((len(generations), self.table.shape[1]), NULL_PAGE)
        for row, each in zip(table, generations, strict=True):
            row[: len(each.pages)] = each.pages
        self.table[self.slots_of(generations)] = torch.as_tensor(table, device=self.device)

    def slots_of(self, generations: Sequence[Generation]) -> Tensor:
        return torch.tensor([each.slot for each in generations], device=self.device)
