"""Attention for one new token of each sequence, in bfloat16 on a CPU. This is how a batch writes training data there.

torch's own kernel is tuned for blocks of queries. On single ones it takes longer than the layer's matrix products.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from draftsmith.models.attention.metadata import AttentionMetadata, AttentionOptions
from draftsmith.models.attention.pool import PAGE

_PADDED_TO = 2 * PAGE  # so that few shapes occur, since oneDNN generates code for each
# Up to this score, rounding it moves a weight by 13% at most. Keys with a large bias, such as Qwen2's, go far beyond.
_LARGEST_SCORE = 32
_BUCKET_BYTES = 4 << 20  # of gathered keys, which should stay in the cache until they are multiplied


def suits_single_queries(device: torch.device, dtype: torch.dtype) -> bool:
    return device.type == "cpu" and dtype == torch.bfloat16


def has_single_queries(metadata: AttentionMetadata, keys: Tensor) -> bool:
    is_eager = metadata.context is not None and metadata.context.host_lengths is not None
    is_single = metadata.packing.width == 1 and not metadata.earlier
    return is_eager and is_single and suits_single_queries(keys.device, keys.dtype)


def is_plain(options: AttentionOptions) -> bool:
    return options.reach is None and options.softcap is None and options.sinks is None


@dataclass(frozen=True)
class _Bucket:
    """Sequences of about one length."""

    rows: Tensor  # [sequences]: their places in the batch
    pages: Tensor  # [sequences * kv heads * pages]: among those of all the key heads
    entries: Tensor  # [sequences * heads, length]: likewise. Padding repeats the last, as it may hold NaN itself
    padding: Tensor  # [sequences, 1, 1, length]

    def scores(self, queries: Tensor, keys: Tensor, scale: float) -> Tensor:
        return (queries @ keys.mT).float().mul_(scale).masked_fill_(self.padding, -torch.inf)


class SingleQueries:
    """One pass. Layers of the same shape share its indices."""

    def __init__(self, metadata: AttentionMetadata) -> None:
        assert metadata.context is not None
        self.context = metadata.context
        self._buckets: dict[tuple[int, ...], list[_Bucket]] = {}

    def attend(
        self,
        query: Tensor,  # [1, heads, sequences, key size]
        keys: Tensor,  # [1, kv heads, entries, key size]
        values: Tensor,  # [1, kv heads, entries, value size]
        scale: float | None,
    ) -> Tensor:  # [1, sequences, heads, value size]
        (_, heads, sequences, size), kv_heads = query.shape, keys.shape[1]
        if (shape := (heads, *keys.shape)) not in self._buckets:
            self._buckets[shape] = list(self._sorted(heads, keys))
        queries, pages = query[0].transpose(0, 1), keys.view(-1, PAGE * size)
        output = values.new_empty(sequences, heads, values.shape[3])
        for bucket in self._buckets[shape]:
            count = len(bucket.rows)
            own_keys = pages.index_select(0, bucket.pages).view(count, kv_heads, -1, size)
            own_queries = queries.index_select(0, bucket.rows).view(count, kv_heads, -1, size)
            scores = bucket.scores(own_queries, own_keys, scale or size**-0.5)
            if scores.amax(dim=-1).abs().amax() > _LARGEST_SCORE:
                scores = bucket.scores(own_queries.float(), own_keys.float(), scale or size**-0.5)
            weights = scores.softmax(dim=-1)
            # A weighted sum of table rows, which reads the values where they lie.
            weights = weights.to(values.dtype).view(bucket.entries.shape)
            summed = embedding_bag(bucket.entries, values.flatten(0, 2), mode="sum", per_sample_weights=weights)
            output.index_copy_(0, bucket.rows, summed.view(count, heads, -1))
        return output[None]

    def _sorted(self, heads: int, keys: Tensor) -> Iterator[_Bucket]:
        (_, kv_heads, entries, size), context = keys.shape, self.context
        by_length = defaultdict(list)
        for row, committed in enumerate(context.host_lengths or ()):
            by_length[(committed // _PADDED_TO + 1) * _PADDED_TO].append(row)
        starts = torch.arange(kv_heads)[:, None] * entries
        for length, members in by_length.items():
            places = torch.arange(length)
            for rows in torch.tensor(members).split(max(1, _BUCKET_BYTES // (2 * kv_heads * length * size))):
                newest = context.lengths[rows, None]
                seen = places.minimum(newest)
                own = starts + (context.table[rows].gather(1, seen // PAGE) * PAGE + seen % PAGE)[:, None]
                yield _Bucket(
                    rows,
                    own[..., ::PAGE].flatten() // PAGE,
                    own.repeat_interleave(heads // kv_heads, dim=1).flatten(0, 1),
                    (places > newest)[:, None, None],
                )
