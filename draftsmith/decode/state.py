"""The state of every running sequence on the device, in tensors that keep their addresses for captured graphs."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto

import numpy as np
import torch
from torch import Tensor

from draftsmith.decode.sampling import Sampler, SamplingMode, SamplingTensors
from draftsmith.decode.sequence import Generation
from draftsmith.models.attention.metadata import Context
from draftsmith.models.attention.pool import NULL_PAGE


class RoundMode(Enum):
    EAGER = auto()  # The round may read lengths and settings on the host, and its shapes may be ragged.
    CAPTURED = auto()  # The round will be replayed, so its shapes are fixed and it reads nothing on the host.


@dataclass(frozen=True, slots=True)
class RoundBatch:
    """The sequences of one round."""

    mode: RoundMode
    generations: Sequence[Generation]  # empty in a captured round
    slots: Tensor  # [batch]
    context: Context  # the target's KV cache, which holds every token but the newest
    draft_cache_lengths: Tensor  # [batch]: the positions that the drafter has read
    roots: Tensor  # [batch]: the newest token, from which the draft grows
    remaining: Tensor  # [batch]: the tokens that the answer may still gain
    sampler: Sampler


class DeviceState:
    """Each tensor has a row for each slot. One more row, `idle`, pads a captured batch to the size of its graph.

    The backlog is a ring buffer of the positions that the target has accepted and the drafter has not yet read. The
    drafter reads them only when it is asked to draft or the ring is full, so a paused drafter costs almost nothing.
    """

    def __init__(self, slots: int, vocab_size: int, ring_size: int, device: torch.device) -> None:
        self.idle, self.ring_size, self.device = slots, ring_size, device
        # [4, slots + 1]: the committed length, the draft cache's length, the newest token and the final position.
        self.progress = torch.tensor([[1], [0], [0], [1]], device=device).repeat(1, slots + 1)
        self.table = torch.full([slots + 1, 0], NULL_PAGE, device=device)
        self.draft_table = self.table  # It is filled only for a windowed drafter.
        self.sampling = SamplingTensors(slots + 1, vocab_size, device)
        # Position j of the backlog holds token j + 1, and the target's features at j.
        self.backlog_tokens = torch.zeros((slots + 1) * ring_size, dtype=torch.long, device=device)
        self.backlog_inputs = torch.zeros(0, device=device)  # [(slots + 1) * ring size, width] after the first prefill

    def eager_batch(self, generations: Sequence[Generation], sampling: SamplingMode) -> RoundBatch:
        return self._batch(RoundMode.EAGER, generations, self.slots_of(generations), sampling)

    def captured_batch(self, slots: Tensor, sampling: SamplingMode) -> RoundBatch:
        """Each replay works on the sequences whose slots have been written into `slots` [batch]."""
        return self._batch(RoundMode.CAPTURED, (), slots, sampling)

    def _batch(
        self, mode: RoundMode, generations: Sequence[Generation], slots: Tensor, sampling: SamplingMode
    ) -> RoundBatch:
        lengths, draft_cache_lengths, roots, ends = self.progress.index_select(1, slots).unbind()
        host_table, host_lengths = None, None
        if mode is RoundMode.EAGER:
            host_table = [generation.pages for generation in generations]
            host_lengths = [len(generation.tokens) - 1 for generation in generations]
        context = Context(self.table.index_select(0, slots), lengths, host_table, host_lengths, slots)
        sampler = Sampler(self.sampling, sampling, slots)
        return RoundBatch(mode, generations, slots, context, draft_cache_lengths, roots, ends - lengths, sampler)

    def advance(
        self,
        batch: RoundBatch,
        counts: Tensor | int,  # [batch]: the tokens that each sequence gained
        draft_cache_lengths: Tensor,  # [batch]
        roots: Tensor,  # [batch]
    ) -> None:
        progress = torch.stack([batch.context.lengths + counts, draft_cache_lengths, roots])
        self.progress[:3].index_copy_(1, batch.slots, progress)

    def backlog_indices(self, slots: Tensor, positions: Tensor) -> Tensor:
        """Where the backlog keeps these `positions` [batch, n] of the sequences in `slots` [batch]."""
        return torch.add(positions % self.ring_size, slots[:, None], alpha=self.ring_size)

    def add_to_backlog(
        self,
        slots: Tensor,  # [batch]
        positions: Tensor,  # [batch, n]
        tokens: Tensor,  # [batch, n]
        inputs: Tensor,  # [batch * n, width]
    ) -> None:
        """These three kernels are nearly all that a paused drafter adds to a step."""
        if self.backlog_inputs.ndim == 1:
            self.backlog_inputs = inputs.new_zeros(len(self.backlog_tokens), inputs.shape[-1])
        indices, rings = (slots[:, None], positions % self.ring_size), (self.idle + 1, self.ring_size)
        self.backlog_tokens.unflatten(0, rings)[indices] = tokens
        self.backlog_inputs.unflatten(0, rings)[indices] = inputs.unflatten(0, tokens.shape)

    def start(self, generations: Sequence[Generation]) -> None:
        """Write the progress of sequences whose prefill has just ended."""
        values = [
            (len(generation.tokens) - 1, generation.draft_cache_length, generation.tokens[-1], generation.end - 1)
            for generation in generations
        ]
        self.progress[:, self.slots_of(generations)] = torch.tensor(values, device=self.device).T

    def widen_table(self, pages: int) -> None:
        self.table, self.draft_table = (
            torch.nn.functional.pad(table, (0, pages - table.shape[1]), value=NULL_PAGE)
            for table in (self.table, self.draft_table)
        )

    def set_pages(self, generations: Sequence[Generation]) -> None:
        slots = self.slots_of(generations)
        self.table[slots] = self._rows([generation.pages for generation in generations])
        if generations[0].draft_pages:
            self.draft_table[slots] = self._rows([generation.draft_pages for generation in generations])

    def _rows(self, tables: Sequence[Sequence[int]]) -> Tensor:
        rows = np.full((len(tables), self.table.shape[1]), NULL_PAGE)
        for row, pages in zip(rows, tables, strict=True):
            row[: len(pages)] = pages
        return torch.as_tensor(rows, device=self.device)

    def slots_of(self, generations: Sequence[Generation]) -> Tensor:
        return torch.tensor([generation.slot for generation in generations], device=self.device)
