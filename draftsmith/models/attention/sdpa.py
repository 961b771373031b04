"""The attention back end for any device, on torch's `scaled_dot_product_attention`. It also carries gradients.

A sequence whose pages are contiguous is read in place. Short ones, for which a call costs more than a copy, are
gathered and share one call. A long chain attends a block of queries at a time, so no mask is `[tokens, tokens]`.
"""

from collections.abc import Iterator
from functools import cached_property
from itertools import groupby

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import pad, scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from draftsmith.models.attention.metadata import AttentionMetadata, AttentionOptions
from draftsmith.models.attention.packing import Packing
from draftsmith.models.attention.pool import PAGE, pages_for
from draftsmith.models.attention.single_queries import SingleQueries, has_single_queries, is_plain

QUERY_BLOCK = 272  # holds the largest tree
# A layer's keys of one sequence are worth a call of their own from this many bytes. The second is an estimate.
_CPU_CALL_BYTES, _DEVICE_CALL_BYTES = 40_000, 4_000_000
# Not cuDNN's, which torch prefers on Hopper: it builds a plan for each new shape, and here few shapes come twice.
_DEVICE_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.OVERRIDEABLE, SDPBackend.MATH]


def grouped_sdpa(
    queries: Tensor,  # [sequences, heads, new tokens, key size]
    keys: Tensor,  # [sequences, kv heads, keys, key size]
    values: Tensor,
    mask: Tensor | None,
    scale: float | None = None,
    causal: bool = False,
) -> Tensor:
    if queries.is_cpu:
        return scaled_dot_product_attention(queries, keys, values, mask, is_causal=causal, scale=scale, enable_gqa=True)
    if mask is not None:  # the one fused kernel that takes a mask needs a key for every query head
        keys, values = (
            tensor.repeat_interleave(queries.shape[1] // tensor.shape[1], dim=1) for tensor in (keys, values)
        )
    with sdpa_kernel(_DEVICE_KERNELS):
        return scaled_dot_product_attention(queries, keys, values, mask, is_causal=causal, scale=scale, enable_gqa=True)


class SdpaBackend:
    def __init__(self, metadata: AttentionMetadata, keys: Tensor) -> None:
        self.metadata = metadata
        call_bytes = _CPU_CALL_BYTES if keys.is_cpu else _DEVICE_CALL_BYTES
        self.groups = list(_groups(metadata, call_bytes // (keys.shape[1] * keys.shape[3] * keys.element_size())))
        self.sizes = [sum(group.packing.counts) for group in self.groups]
        self.single = SingleQueries(metadata) if has_single_queries(metadata, keys) else None

    def store(self, cache: tuple[Tensor, Tensor], key: Tensor, value: Tensor) -> None:
        cache[0].index_copy_(2, self.metadata.entries, key)
        cache[1].index_copy_(2, self.metadata.entries, value)

    def attend(self, query: Tensor, keys: Tensor, values: Tensor, options: AttentionOptions) -> Tensor:
        if self.single and is_plain(options):
            return self.single.attend(query, keys, values, options.scale)
        if len(self.groups) == 1:
            return self.groups[0].attend(query, keys, values, options).transpose(1, 2)
        parts = zip(self.groups, query.split_with_sizes(self.sizes, 2), strict=True)
        return torch.cat([group.attend(part, keys, values, options) for group, part in parts], dim=2).transpose(1, 2)


def _groups(metadata: AttentionMetadata, short: int) -> Iterator["_Group"]:
    counts, context, start = metadata.packing.counts, metadata.context, 0
    if context is None:
        for row, count in enumerate(counts):
            yield _Group(metadata, slice(row, row + 1), start, count, first=start)
            start += count
        return
    if context.host_table is None or context.host_lengths is None:
        yield _Group(metadata, slice(0, len(counts)), 0, context.table.shape[1] * PAGE, first=None)
        return
    totals = [length + metadata.earlier + count for length, count in zip(context.host_lengths, counts, strict=True)]
    for _, members in groupby(range(len(counts)), key=lambda row: -1 if totals[row] < short else row):
        row, *others = members
        rows, pages = slice(row, row + 1 + len(others)), list(context.host_table[row][: pages_for(totals[row])])
        in_place = not others and pages == list(range(pages[0], pages[0] + len(pages)))
        yield _Group(metadata, rows, start, max(totals[rows]), pages[0] * PAGE if in_place else None)
        start += sum(counts[rows])


class _Group:
    """Neighbouring sequences that attend in one call, padded to `length` keys. `first` is their place if contiguous."""

    def __init__(self, metadata: AttentionMetadata, rows: slice, start: int, length: int, first: int | None) -> None:
        self.metadata, self.rows, self.start, self.length, self.first = metadata, rows, start, length, first
        self.packing = Packing(metadata.packing.counts[rows], metadata.packing.device)
        self.size, self.count = len(self.packing.counts), self.packing.width
        # A lone sequence of a known length may need no mask: as one newest token, or as a whole causal text.
        exact = self.size == 1 and (metadata.context is None or metadata.context.host_lengths is not None)
        self.committed = length - self.count if exact and metadata.visible is None else None
        self.sees_all = exact and self.count == 1 and not metadata.earlier
        context = metadata.context
        self._earlier_keys = context.host_lengths[rows][0] if exact and context and context.host_lengths else 0
        self._masks: dict[object, Tensor] = {}

    def attend(
        self,
        query: Tensor,  # [1, heads, the group's tokens, key size]
        keys: Tensor,  # [1, kv heads, entries, key size]
        values: Tensor,  # [1, kv heads, entries, value size]
        options: AttentionOptions,
    ) -> Tensor:  # [1, heads, the group's tokens, value size]
        skipped = self._skipped(options)
        if self.first is not None:
            keys, values = (plane.narrow(2, self.first + skipped, self.length - skipped) for plane in (keys, values))
        else:
            keys, values = self._gathered(keys, skipped), self._gathered(values, skipped)
        if self.size > 1:
            queries = self.packing.unpack(query[0].transpose(0, 1)).transpose(1, 2)
            return self.packing.pack(self._attend(queries, keys, values, options).transpose(1, 2)).transpose(0, 1)[None]
        return self._attend(query, keys, values, options)

    def _skipped(self, options: AttentionOptions) -> int:
        """Return how many of a lone sequence's first keys lie before every window, and so are not read."""
        return max(0, self._earlier_keys + 1 - options.window) if options.window else 0

    def _attend(self, queries: Tensor, keys: Tensor, values: Tensor, options: AttentionOptions) -> Tensor:
        if queries.dtype != values.dtype:  # under autocast RoPE leaves queries and keys in float32, which flash refuses
            queries, keys = queries.to(values.dtype), keys.to(values.dtype)
        visible = range(self._skipped(options), self.length)
        unlimited = options.reach is None or len(visible) <= options.reach
        if self.sees_all and unlimited:
            return _attention(queries, keys, values, None, options)
        is_causal = self.metadata.ahead is None
        if self.committed == 0 and unlimited and is_causal and _has_flash_kernel(queries, values, options):
            return grouped_sdpa(queries, keys, values, None, options.scale, causal=True)
        if self.count <= QUERY_BLOCK:
            if (kind := (options.window, options.chunk, queries.dtype)) not in self._masks:
                self._masks[kind] = self._mask(range(self.count), visible, options, queries.dtype)
            return _attention(queries, keys, values, self._masks[kind], options)

        def block(start: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
            new, seen = range(start, min(start + QUERY_BLOCK, self.count)), visible
            if self.committed is not None:
                earliest = self.committed + start + 1 - (options.reach or self.length)
                seen = range(max(0, earliest), self.committed + new.stop if is_causal else self.length)
            keys, values = (tensor.narrow(2, seen.start - visible.start, len(seen)) for tensor in (keys, values))
            mask = self._mask(new, seen, options, queries.dtype)
            return _attention(queries.narrow(2, start, len(new)), keys, values, mask, options)

        # The backward pass builds each block's mask and scores again, instead of keeping them all.
        tensors, starts = (queries, keys, values), range(0, self.count, QUERY_BLOCK)
        if any(tensor.requires_grad for tensor in tensors):
            return torch.cat([checkpoint(block, start, *tensors, use_reentrant=False) for start in starts], dim=2)
        return torch.cat([block(start, *tensors) for start in starts], dim=2)

    def _gathered(self, plane: Tensor, skipped: int) -> Tensor:
        entries = self._entries[skipped:] if skipped else self._entries
        return plane[0].index_select(1, entries).unflatten(1, (self.size, -1)).transpose(0, 1)

    @cached_property
    def _entries(self) -> Tensor:
        """[sequences * length]. Padding repeats a sequence's last key: a mask would not hide another's NaN."""
        context, device = self.metadata.context, self.packing.device
        assert context is not None
        last = context.lengths[self.rows] + self.packing.starts.diff() + (self.metadata.earlier - 1)
        keys = torch.arange(self.length, device=device).minimum(last[:, None])
        return torch.add(keys % PAGE, context.table[self.rows].gather(1, keys // PAGE), alpha=PAGE).flatten()

    def _own(self, values: Tensor, new: range) -> Tensor:
        """[sequences, new tokens, 1]: this group's part of `values` [tokens]."""
        return self.packing.unpack(values.narrow(0, self.start, sum(self.packing.counts)))[
            :, new.start : new.stop, None
        ]

    def _mask(self, new: range, seen: range, options: AttentionOptions, dtype: torch.dtype) -> Tensor:
        """The additive mask [sequences, 1, new tokens, keys]."""
        metadata, device = self.metadata, self.packing.device
        keys = positions = torch.arange(seen.start, seen.stop, device=device)[None, None]
        tentative = keys - metadata.context.lengths[self.rows, None, None] if metadata.context else keys
        if metadata.visible is None:
            latest = torch.arange(new.start, new.stop, device=device)[:, None]
            visible = tentative <= (latest if metadata.ahead is None else latest + self._own(metadata.ahead, new))
        else:
            # One more column on each side stands for all the committed keys, and for all the padding.
            tree = pad(pad(metadata.visible[self.rows, : self.count], (1, 0), value=True), (0, 1))
            visible = tree.gather(2, (tentative + 1).clamp(0, tree.shape[2] - 1).expand(-1, self.count, -1))
        if (earliest := metadata.earliest(options)) is not None:
            if metadata.depths is not None:
                depths = metadata.depths[self.rows, None].gather(2, tentative.clamp(0, metadata.depths.shape[1] - 1))
                positions = torch.where(tentative < 0, keys, keys - tentative + depths)
            visible = visible & (positions >= self._own(earliest, new))
        return torch.full(visible.shape, -torch.inf, dtype=dtype, device=device).masked_fill_(visible, 0)[:, None]


def _has_flash_kernel(queries: Tensor, values: Tensor, options: AttentionOptions) -> bool:
    """Otherwise torch computes all the scores at once."""
    fits_device = queries.is_cpu or (not queries.is_mps and queries.element_size() == 2 and queries.shape[3] <= 256)
    return fits_device and queries.shape[3] == values.shape[3] and options.softcap is None and options.sinks is None


def _attention(
    queries: Tensor,  # [sequences, heads, new tokens, key size]
    keys: Tensor,  # [sequences, kv heads, keys, key size]
    values: Tensor,  # [sequences, kv heads, keys, value size]
    mask: Tensor | None,
    options: AttentionOptions,
) -> Tensor:
    if options.softcap is None and options.sinks is None:
        return grouped_sdpa(queries, keys, values, mask, options.scale)
    # The heads that share a key become further queries of one head, so the keys are not repeated for them.
    size, heads, count, width = queries.shape
    scores = queries.reshape(size, keys.shape[1], -1, width) @ keys.mT * (options.scale or width**-0.5)
    scores = scores.view(size, heads, count, -1)
    if options.softcap is not None:
        scores = torch.tanh(scores / options.softcap) * options.softcap
    if mask is not None:
        scores = scores + mask
    if options.sinks is not None:  # one more logit in the softmax, which has no value
        scores = torch.cat([scores, options.sinks.view(heads, 1, 1).expand(size, -1, count, -1)], dim=-1)
    weights = scores.float().softmax(dim=-1)[..., : keys.shape[2]].to(values.dtype)
    return (weights.reshape(size, keys.shape[1], -1, keys.shape[2]) @ values).view(size, heads, count, -1)
