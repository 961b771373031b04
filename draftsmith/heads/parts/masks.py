"""Attention within a packed row: one mask function, run by FlexAttention on CUDA and densely elsewhere.

The keys are the row's, followed by those that the drafts make for themselves. A query sees a stretch of its own
sequence, and all the keys of its own draft.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention
from torch.nn.functional import pad
from torch.utils.checkpoint import checkpoint

from draftsmith.heads.batch import Batch
from draftsmith.models.attention.packing import upload
from draftsmith.models.attention.sdpa import grouped_sdpa

TILE = 128  # FlexAttention's, in queries and in keys. A padded row's tokens and anchors are multiples of it
_SMALLEST_FLEX_HEAD = 16
_CPU_QUERIES, _DEVICE_QUERIES = 128, 256  # that attend at once under a dense mask
_MOST_KEYS_KEPT = 1024  # a wider dense mask is built again for the backward pass, so memory is linear in the context

MaskFunction = Callable[[Tensor, Tensor], Tensor]  # from the indices of queries and keys to whether they see them


class Mask(Protocol):
    def attend(
        self,
        queries: Tensor,  # [queries, heads, head size]
        keys: Tensor,  # [rows + own keys, kv heads, head size]
        values: Tensor,
    ) -> Tensor: ...  # [queries, heads, head size]


def uses_flex(batch: Batch) -> bool:
    """It is fast only when compiled, and has no backward pass on a CPU."""
    return batch.is_padded and batch.labels.is_cuda


def causal_mask(batch: Batch, window: int | None) -> Mask:
    """Each row is a query, and sees its sequence up to itself."""
    return _mask(batch, np.arange(len(batch.labels)), range(1), 0, window)


def draft_mask(batch: Batch, ahead: range, own_keys: int, window: int | None, causal: bool = False) -> Mask:
    """Each anchor has a query at every position `ahead` of it. They see its sequence up to it, and its `own_keys`.

    If `causal`, there is one of those for each query, which sees none after its own.
    """
    return _mask(batch, batch.host.anchors, ahead, own_keys, window, causal)


@dataclass(frozen=True, slots=True)
class _Layout:
    rows: int
    queries: int  # of each draft
    own_keys: int  # of each draft

    def own(self, start: int | Tensor, stop: int | Tensor) -> tuple[int | Tensor, int | Tensor]:
        """Where the own keys of the queries from `start` to `stop` begin and end."""
        first, last = start // self.queries, (stop - 1) // self.queries
        return self.rows + first * self.own_keys, self.rows + (last + 1) * self.own_keys


def _mask(
    batch: Batch, anchors: np.ndarray, ahead: range, own_keys: int, window: int | None, causal: bool = False
) -> Mask:
    last = anchors.repeat(len(ahead))
    first = last - batch.host.positions[last]
    if window:
        first = np.maximum(first, last + np.tile(ahead, len(anchors)) - (window - 1))
    layout = _Layout(len(batch.labels), len(ahead), own_keys)
    earliest, latest = (upload(tensor, batch.labels.device) for tensor in (first, last))

    def sees(query: Tensor, key: Tensor) -> Tensor:
        start, stop = layout.own(query, query + 1)
        stop = layout.rows + query + 1 if causal else stop
        return ((earliest[query] <= key) & (key <= latest[query])) | ((start <= key) & (key < stop))

    if uses_flex(batch):
        return _FlexMask(_block_mask(sees, earliest, latest, layout))
    size = max(1, (_CPU_QUERIES if batch.labels.is_cpu else _DEVICE_QUERIES) // len(ahead)) * len(ahead)
    if batch.is_padded:  # nothing that differs between rows may reach a compiled graph
        return _DenseMask(sees, layout, size, ((0, layout.rows),) * -(-len(last) // size))
    starts = range(0, len(last), size)
    stretches = zip(
        np.minimum.reduceat(first, starts).tolist(), (np.maximum.reduceat(last, starts) + 1).tolist(), strict=True
    )
    return _DenseMask(sees, layout, size, tuple(stretches))


@dataclass(frozen=True)
class _FlexMask:
    blocks: BlockMask

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        # Repeated for each query head, since the kernel's backward pass is reported to be far slower on grouped ones.
        keys, values = (
            tensor.repeat_interleave(queries.shape[1] // tensor.shape[1], dim=1) for tensor in (keys, values)
        )
        query, key, value = (_widened(tensor).transpose(0, 1)[None] for tensor in (queries, keys, values))
        output = flex_attention(query, key, value, block_mask=self.blocks, scale=queries.shape[2] ** -0.5)
        assert isinstance(output, Tensor)
        return output[0, ..., : values.shape[2]].transpose(0, 1)


def _widened(heads: Tensor) -> Tensor:
    """FlexAttention's CUDA kernel refuses small heads. Zeros at their end change no score."""
    missing = _SMALLEST_FLEX_HEAD - heads.shape[2]
    return pad(heads, (0, missing)) if missing > 0 else heads


def _block_mask(sees: MaskFunction, first: Tensor, last: Tensor, layout: _Layout) -> BlockMask:
    """From each tile's bounds. torch's own `create_block_mask` would evaluate every pair of a query and a key."""
    length, device = layout.rows + len(first) // layout.queries * layout.own_keys, first.device
    queries, keys = (
        torch.arange(0, len(first), TILE, device=device)[:, None],
        torch.arange(0, length, TILE, device=device),
    )
    (least_first, most_first), (least_last, most_last) = (
        tensor.view(-1, TILE).aminmax(dim=1, keepdim=True) for tensor in (first, last)
    )
    own_start, own_stop = layout.own(queries, queries + TILE)
    some = ((least_first < keys + TILE) & (keys <= most_last)) | ((own_start < keys + TILE) & (keys < own_stop))
    whole = (most_first <= keys) & (keys + TILE - 1 <= least_last)  # where the mask function need not run

    def listed(tiles: Tensor) -> tuple[Tensor, Tensor]:
        tiles = tiles.int()[None, None]
        return tiles.sum(dim=-1).int(), tiles.argsort(dim=-1, descending=True, stable=True).int()

    return BlockMask.from_kv_blocks(
        *listed(some & ~whole), *listed(whole), TILE, lambda _, __, query, key: sees(query, key)
    )


@dataclass(frozen=True)
class _DenseMask:
    """The reference. It takes `size` queries at a time, each group with the stretch of the row that it can see."""

    sees: MaskFunction
    layout: _Layout
    size: int
    stretches: tuple[tuple[int, int], ...]

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        outputs = []
        for index, (part, (start, stop)) in enumerate(zip(queries.split(self.size), self.stretches, strict=True)):
            given = index * self.size, start, stop, part, keys, values
            wide = stop - start > _MOST_KEYS_KEPT
            outputs.append(checkpoint(self._group, *given, use_reentrant=False) if wide else self._group(*given))
        return torch.cat(outputs)

    def _group(self, at: int, start: int, stop: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        indices, (own_start, own_stop) = (
            torch.arange(len(keys), device=keys.device),
            self.layout.own(at, at + len(queries)),
        )
        keys, values, indices = (
            torch.cat([tensor[start:stop], tensor[own_start:own_stop]]) for tensor in (keys, values, indices)
        )
        mask = self.sees(torch.arange(at, at + len(queries), device=keys.device)[:, None], indices)
        query, key, value = (tensor.transpose(0, 1)[None] for tensor in (queries, keys, values))
        attention = _by_products if query.is_cpu and query.dtype == torch.bfloat16 else grouped_sdpa
        return attention(query, key, value, mask)[0].transpose(0, 1)


def _by_products(query: Tensor, key: Tensor, value: Tensor, mask: Tensor) -> Tensor:
    """As `grouped_sdpa`. With its backward pass, it takes half the time of torch's CPU kernel for bfloat16."""
    (_, heads, count, size), kv_heads = query.shape, key.shape[1]
    scores = ((query * size**-0.5).reshape(kv_heads, -1, size) @ key[0].mT).view(heads, count, -1)
    weights = (scores + torch.where(mask, 0, -torch.inf).to(scores.dtype)).softmax(dim=-1)
    return (weights.view(kv_heads, -1, key.shape[2]) @ value[0]).view(1, heads, count, -1)
