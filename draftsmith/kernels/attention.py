"""Attention over a paged KV cache, for prefill, plain decoding and trees, and the write that fills the cache.

A program takes a block of rows, each a pair of a token and a query head, that share a sequence and a kv head, so a key
is read once for all the heads that use it. It walks over the keys with a running softmax (FlashAttention-2, Dao 2023).
Where such blocks are too few to fill a GPU, the keys are split among programs too, and a second kernel merges their
results by log-sum-exp (Flash-Decoding, Dao et al. 2023). Logits are kept in base 2, as the hardware's exponential is.
"""

import math
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from draftsmith.kernels.layout import dense_rows, heads_per_program

PAGE = 16
# About two programs for each multiprocessor of an A100 (108) or an H100 (132).
TARGET_PROGRAMS = 256
MAX_SPLITS = 64

LOG2_E = tl.constexpr(math.log2(math.e))
# The running maximum starts finite, or a row that sees no key of a block would compute -inf - -inf.
LOWEST_LOGIT = tl.constexpr(-1e30)


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    """From an exponential that cannot overflow. The interpreter has no libdevice."""
    decay = tl.exp(-2 * tl.abs(x))
    return tl.where(x < 0, decay - 1, 1 - decay) / (1 + decay)


# Triton compiles a variant for each integer that is 1 or a multiple of 16, and each pointer that is aligned. That pays
# for the strides of queries, keys and values, whose loads it widens, and not for what changes from call to call.
@triton.jit(
    do_not_specialize=[
        "table_stride",
        "visible_batch_stride",
        "visible_query_stride",
        "visible_key_stride",
        "depths_batch_stride",
        "depths_key_stride",
        "earlier_nodes",
        "splits",
    ],
    do_not_specialize_on_alignment=["table", "lengths", "starts", "visible", "depths", "earliest", "sinks"],
)
def _attend(
    queries: tl.tensor,  # [tokens, heads, key size]
    keys: tl.tensor,  # [kv heads, entries, key size]
    values: tl.tensor,  # [kv heads, entries, value size]
    table: tl.tensor,  # [batch, pages] or None
    lengths: tl.tensor,  # [batch]
    starts: tl.tensor,  # [batch + 1]
    visible: tl.tensor,  # [batch, N, M] or None
    depths: tl.tensor,  # [batch, M] or None
    earliest: tl.tensor,  # [tokens] or None
    sinks: tl.tensor,  # [heads] or None
    output: tl.tensor,  # [tokens, heads, splits, value size]
    log_sums: tl.tensor,  # [tokens, heads, splits], or None for one split
    scale: tl.tensor,
    softcap: tl.tensor,
    query_token_stride: tl.tensor,
    query_head_stride: tl.tensor,
    key_head_stride: tl.tensor,
    key_entry_stride: tl.tensor,
    value_head_stride: tl.tensor,
    value_entry_stride: tl.tensor,
    table_stride: tl.tensor,
    visible_batch_stride: tl.tensor,
    visible_query_stride: tl.tensor,
    visible_key_stride: tl.tensor,
    depths_batch_stride: tl.tensor,
    depths_key_stride: tl.tensor,
    earlier_nodes: tl.tensor,  # M − N: tentative keys that earlier passes wrote
    splits: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,  # query heads for each kv head
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    MASKED_KEYS: tl.constexpr,
    PADDED_KEY_SIZE: tl.constexpr,
    PADDED_VALUE_SIZE: tl.constexpr,
) -> None:
    # Indices within a sequence are 32 bits wide. Whatever multiplies a stride is 64, since a pool outgrows 2^31.
    sequence = tl.program_id(2).to(tl.int64)
    kv_head = (tl.program_id(1) % KV_HEADS).to(tl.int64)
    split = tl.program_id(1) // KV_HEADS
    start = tl.load(starts + sequence)
    count = (tl.load(starts + sequence + 1) - start).to(tl.int32)
    committed = tl.load(lengths + sequence).to(tl.int32)

    # The last rows of a causal pass have the most keys, so they are launched first.
    first_row = (tl.num_programs(0) - 1 - tl.program_id(0)) * BLOCK_ROWS
    if first_row >= count * GROUP:
        return
    # Rows past the end repeat the last one, so that only the final store has to mask them.
    rows = first_row + tl.arange(0, BLOCK_ROWS)
    real_rows = rows < count * GROUP
    rows = tl.minimum(rows, count * GROUP - 1)
    query_index = rows // GROUP
    token = start + query_index
    head = kv_head * GROUP + rows % GROUP

    key_dims = tl.arange(0, PADDED_KEY_SIZE)[None, :]
    value_dims = tl.arange(0, PADDED_VALUE_SIZE)[None, :]
    query_offsets = token * query_token_stride + head * query_head_stride
    query_block = tl.load(queries + query_offsets[:, None] + key_dims, key_dims < KEY_SIZE, 0.0)
    head_keys = keys + kv_head * key_head_stride + key_dims
    head_values = values + kv_head * value_head_stride + value_dims

    # Some row needs the keys in [begin, end). Every row sees those before common_end, its window allowing.
    if visible is None:
        common_end = committed + first_row // GROUP + 1
        end = committed + tl.minimum((first_row + BLOCK_ROWS - 1) // GROUP + 1, count)
    else:
        common_end = committed
        end = committed + earlier_nodes + count
    begin = 0
    if earliest is not None:
        window_start = tl.maximum(tl.load(earliest + token), 0).to(tl.int32)
        # A tentative key's index is not its position, so a window can skip only common keys.
        begin = tl.minimum(tl.min(window_start, 0), common_end)

    # This split's share, in whole blocks. A short context leaves the last splits with nothing.
    share = tl.cdiv(end - begin, splits * BLOCK_KEYS) * BLOCK_KEYS
    begin += split * share
    end = tl.minimum(end, begin + share)
    edge = begin + tl.maximum(tl.minimum(common_end, end) - begin, 0) // BLOCK_KEYS * BLOCK_KEYS

    peak = tl.full([BLOCK_ROWS], LOWEST_LOGIT, tl.float32)
    total = tl.zeros([BLOCK_ROWS], tl.float32)
    weighted = tl.zeros([BLOCK_ROWS, PADDED_VALUE_SIZE], tl.float32)
    if sinks is not None:
        # A sink is a key whose value is zero. The first split alone counts it.
        sink = tl.where(split == 0, tl.load(sinks + head).to(tl.float32) * LOG2_E, -float("inf"))
        peak = tl.maximum(peak, sink)
        total = tl.exp2(sink - peak)

    # The loop is compiled twice: pipelined and without masks for the whole blocks of common keys before the edge,
    # then with masks for the few blocks that hold the diagonal or the tree.
    for masked in tl.static_range(2):
        for first_key in tl.range(
            edge if masked else begin,
            end if masked else edge,
            MASKED_KEYS if masked else BLOCK_KEYS,
            num_stages=1 if masked else None,
        ):
            key_index = first_key + tl.arange(0, MASKED_KEYS if masked else BLOCK_KEYS)
            if masked:
                # Keys past the end repeat the last one: an unused entry may hold NaN, which a weight of 0 would keep.
                real_keys = key_index < end
                key_index = tl.minimum(key_index, end - 1)
            if table is None:
                entry = start + key_index
            else:
                page = tl.load(table + sequence * table_stride + key_index // PAGE_SIZE)
                entry = page.to(tl.int64) * PAGE_SIZE + key_index % PAGE_SIZE
            key_block = tl.load(head_keys + entry[:, None] * key_entry_stride, key_dims < KEY_SIZE, 0.0)
            value_block = tl.load(head_values + entry[:, None] * value_entry_stride, value_dims < VALUE_SIZE, 0.0)

            logits = tl.dot(query_block, tl.trans(key_block), input_precision="ieee")
            if softcap is None:
                logits *= scale * LOG2_E
            else:
                logits = _tanh(logits * (scale / softcap)) * (softcap * LOG2_E)

            position = key_index
            if masked:
                node = key_index - committed
                if visible is None:
                    seen = node[None, :] <= query_index[:, None]
                else:
                    tentative = node >= 0
                    flags = visible + sequence * visible_batch_stride + query_index[:, None] * visible_query_stride
                    seen = tl.load(flags + node[None, :] * visible_key_stride, tentative[None, :], 1) != 0
                    if earliest is not None:
                        depth = tl.load(depths + sequence * depths_batch_stride + node * depths_key_stride, tentative)
                        position = tl.where(tentative, committed + depth.to(tl.int32), key_index)
                logits = tl.where(seen & real_keys[None, :], logits, -float("inf"))
            if earliest is not None:
                logits = tl.where(position[None, :] >= window_start[:, None], logits, -float("inf"))

            # Both sums are relative to the largest logit so far, and shrink when a larger one appears.
            new_peak = tl.maximum(peak, tl.max(logits, 1))
            weights = tl.exp2(logits - new_peak[:, None])
            shrink = tl.exp2(peak - new_peak)
            total = total * shrink + tl.sum(weights, 1)
            weighted *= shrink[:, None]
            weighted = tl.dot(weights.to(value_block.dtype), value_block, weighted, input_precision="ieee")
            peak = new_peak

    # A row that saw nothing in this split says so with a log-sum of -inf, and writes no values.
    saw_keys = total != 0
    total = tl.where(saw_keys, total, 1.0)
    output_row = (token * (KV_HEADS * GROUP) + head) * splits + split
    if log_sums is not None:
        tl.store(log_sums + output_row, tl.where(saw_keys, peak + tl.log2(total), -float("inf")), real_rows)
        real_rows &= saw_keys
    tl.store(
        output + output_row[:, None] * VALUE_SIZE + value_dims,
        weighted / total[:, None],
        real_rows[:, None] & (value_dims < VALUE_SIZE),
    )


@triton.jit(do_not_specialize=["row_count", "splits"])
def _merge_splits(
    parts: tl.tensor,  # [rows, splits, value size]
    log_sums: tl.tensor,  # [rows, splits]
    output: tl.tensor,  # [rows, value size]
    row_count: tl.tensor,
    splits: tl.tensor,
    VALUE_SIZE: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    PADDED_SPLITS: tl.constexpr,
    PADDED_VALUE_SIZE: tl.constexpr,
) -> None:
    """Averages the splits' outputs, each weighted by its share of the softmax's denominator."""
    rows = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    split = tl.arange(0, PADDED_SPLITS)[None, :]
    dims = tl.arange(0, PADDED_VALUE_SIZE)
    part = tl.minimum(rows, row_count - 1)[:, None] * splits + split
    log_sum = tl.load(log_sums + part, split < splits, -float("inf"))
    written = (log_sum != -float("inf"))[:, :, None] & (dims < VALUE_SIZE)[None, None, :]
    outputs = tl.load(parts + part[:, :, None] * VALUE_SIZE + dims[None, None, :], written, 0.0)
    weights = tl.exp2(log_sum - tl.max(log_sum, 1)[:, None])
    merged = tl.sum(outputs * weights[:, :, None], 1) / tl.sum(weights, 1)[:, None]
    inside = (rows < row_count)[:, None] & (dims < VALUE_SIZE)[None, :]
    tl.store(output + rows[:, None] * VALUE_SIZE + dims[None, :], merged, inside)


@dataclass(frozen=True)
class Tiling:
    """What one program holds at a time, and how deeply its loads are pipelined."""

    rows: int
    keys: int
    masked_keys: int
    warps: int
    stages: int


def choose_tiling(rows: int, padded_size: int, itemsize: int, *, paged: bool, tree: bool) -> Tiling:
    """Fits a block of queries, and two each of keys and values, in the 99 KB of shared memory that a consumer GPU has.

    `rows` is the most that a sequence has for one kv head. Only a prefill has enough for blocks of 128 to fill a GPU.
    """
    # Products of float32 run without tensor cores and hold their operands in registers, so they get half the block.
    head_bytes = padded_size * (8 if itemsize == 4 else itemsize)
    most_rows = min(128 if rows > 1024 and not tree else 64, 32 * 1024 // head_bytes)
    block_rows = max(16, min(most_rows, triton.next_power_of_2(rows)))
    block_keys = max(16, min(64, 16 * 1024 // head_bytes))
    warps = 8 if block_rows * padded_size >= 128 * 128 else 4
    # Each flag of a tree's mask has its own address, and more than eight for a thread spill out of its registers.
    masked_keys = min(block_keys, 8 * 32 * warps // block_rows) if tree else block_keys
    # How many blocks of keys are loaded ahead. An H100 multiplies 64 rows or more straight from shared memory, and
    # then keeps one block besides. A page number has to arrive before its keys, which doubles the stages.
    ahead = 0 if head_bytes > 1024 else 2 if block_rows < 64 else 1
    return Tiling(block_rows, block_keys, masked_keys, warps, stages=1 + ahead * (2 if paged else 1))


def choose_splits(programs: int, key_blocks: int) -> int:
    """Enough splits to fill a GPU, and no more than the longest possible sequence has blocks of keys."""
    return max(1, min(TARGET_PROGRAMS // programs, key_blocks, MAX_SPLITS))


def _padded(size: int) -> int:
    """A block's sides are powers of two, and those of tl.dot at least 16."""
    return max(16, triton.next_power_of_2(size))


@torch.library.custom_op("draftsmith::paged_attention", mutates_args=())
def paged_attention(
    queries: Tensor,  # [tokens, heads, key size]: every sequence's new tokens, one sequence after another
    keys: Tensor,  # [kv heads, entries, key size]
    values: Tensor,  # [kv heads, entries, value size]
    table: Tensor | None,  # [batch, pages]
    lengths: Tensor,  # [batch]: committed keys
    starts: Tensor,  # [batch + 1]: cumulative counts of new tokens
    most: int,  # the largest count
    visible: Tensor | None,  # [batch, N, M], bool, with most <= N <= M
    depths: Tensor | None,  # [batch, M]
    earliest: Tensor | None,  # [tokens]
    scale: float,
    softcap: float | None,
    sinks: Tensor | None,  # [heads]
    page: int = PAGE,
) -> Tensor:  # [tokens, heads, value size]
    """Attends from the new tokens to their sequences' keys, among which their own are already stored.

    Key j of sequence b is entry `table[b, j // page] * page + j % page`, or `starts[b] + j` without a table.

    Without `visible`, query i has position `lengths[b] + i` and sees the keys up to it. With it, M − N + count
    tentative keys follow the committed ones. Query i sees every committed key, and tentative key m, whose position is
    `lengths[b] + depths[b, m]`, if `visible[b, i, m]`. Either way it sees no position before `earliest[token]`.

    `softcap` turns a scaled logit s into `tanh(s / softcap) * softcap`. A sink is one more logit in a head's softmax.
    """
    queries, keys, values = dense_rows(queries), dense_rows(keys), dense_rows(values)
    tokens, heads, key_size = queries.shape
    kv_heads, _, value_size = values.shape
    batch, group = lengths.shape[0], heads // kv_heads
    if table is not None:
        table = dense_rows(table)

    size = _padded(max(key_size, value_size))
    tiling = choose_tiling(
        most * group, size, queries.element_size(), paged=table is not None, tree=visible is not None
    )
    row_blocks = triton.cdiv(most * group, tiling.rows)
    longest = most if table is None else table.shape[1] * page
    splits = choose_splits(batch * kv_heads * row_blocks, triton.cdiv(longest, tiling.keys))

    output = queries.new_empty(tokens, heads, value_size)
    parts, log_sums = output, None
    if splits > 1:
        parts = queries.new_empty(tokens, heads, splits, value_size, dtype=torch.float32)
        log_sums = queries.new_empty(tokens, heads, splits, dtype=torch.float32)

    with torch.cuda.device_of(queries):
        _attend[row_blocks, splits * kv_heads, batch](
            queries,
            keys,
            values,
            table,
            lengths.contiguous(),
            starts.contiguous(),
            visible,
            depths,
            None if earliest is None else earliest.contiguous(),
            None if sinks is None else sinks.contiguous(),
            parts,
            log_sums,
            scale,
            softcap,
            *queries.stride()[:2],
            *keys.stride()[:2],
            *values.stride()[:2],
            0 if table is None else table.stride(0),
            *((0, 0, 0) if visible is None else visible.stride()),
            *((0, 0) if depths is None else depths.stride()),
            0 if visible is None else visible.shape[2] - visible.shape[1],
            splits,
            KV_HEADS=kv_heads,
            GROUP=group,
            KEY_SIZE=key_size,
            VALUE_SIZE=value_size,
            PAGE_SIZE=page,
            BLOCK_ROWS=tiling.rows,
            BLOCK_KEYS=tiling.keys,
            MASKED_KEYS=tiling.masked_keys,
            PADDED_KEY_SIZE=_padded(key_size),
            PADDED_VALUE_SIZE=_padded(value_size),
            num_warps=tiling.warps,
            num_stages=tiling.stages,
        )
        if splits > 1:
            padded_splits = triton.next_power_of_2(splits)
            block_rows = max(1, 4096 // (padded_splits * _padded(value_size)))
            _merge_splits[(triton.cdiv(tokens * heads, block_rows),)](
                parts,
                log_sums,
                output,
                tokens * heads,
                splits,
                VALUE_SIZE=value_size,
                BLOCK_ROWS=block_rows,
                PADDED_SPLITS=padded_splits,
                PADDED_VALUE_SIZE=_padded(value_size),
            )
    return output


@paged_attention.register_fake
def _paged_attention_shape(queries: Tensor, keys: Tensor, values: Tensor, *_: object, **__: object) -> Tensor:
    return queries.new_empty(*queries.shape[:2], values.shape[2])


@triton.jit(do_not_specialize=["entries_stride"], do_not_specialize_on_alignment=["entries"])
def _store(
    key_cache: tl.tensor,  # [kv heads, entries, key size]
    value_cache: tl.tensor,  # [kv heads, entries, value size]
    entries: tl.tensor,  # [tokens]
    keys: tl.tensor,  # [tokens, kv heads, key size]
    values: tl.tensor,  # [tokens, kv heads, value size]
    key_cache_head_stride: tl.tensor,
    key_cache_entry_stride: tl.tensor,
    key_cache_dim_stride: tl.tensor,
    value_cache_head_stride: tl.tensor,
    value_cache_entry_stride: tl.tensor,
    value_cache_dim_stride: tl.tensor,
    entries_stride: tl.tensor,
    key_token_stride: tl.tensor,
    key_head_stride: tl.tensor,
    key_dim_stride: tl.tensor,
    value_token_stride: tl.tensor,
    value_head_stride: tl.tensor,
    value_dim_stride: tl.tensor,
    KV_HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    PADDED_SIZE: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1).to(tl.int64) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    dims = tl.arange(0, PADDED_SIZE)[None, :]
    in_key = (head < KV_HEADS) & (dims < KEY_SIZE)
    in_value = (head < KV_HEADS) & (dims < VALUE_SIZE)
    dims = dims.to(tl.int64)
    entry = tl.load(entries + token * entries_stride).to(tl.int64)
    key = tl.load(keys + token * key_token_stride + head * key_head_stride + dims * key_dim_stride, in_key)
    value = tl.load(values + token * value_token_stride + head * value_head_stride + dims * value_dim_stride, in_value)
    key_offsets = head * key_cache_head_stride + entry * key_cache_entry_stride + dims * key_cache_dim_stride
    value_offsets = head * value_cache_head_stride + entry * value_cache_entry_stride + dims * value_cache_dim_stride
    tl.store(key_cache + key_offsets, key, in_key)
    tl.store(value_cache + value_offsets, value, in_value)


@torch.library.custom_op("draftsmith::store_keys_and_values", mutates_args=("key_cache", "value_cache"))
def store_keys_and_values(
    key_cache: Tensor,  # [kv heads, entries, key size]
    value_cache: Tensor,  # [kv heads, entries, value size]
    entries: Tensor,  # [tokens]
    keys: Tensor,  # [tokens, kv heads, key size]
    values: Tensor,  # [tokens, kv heads, value size]
) -> None:
    """Writes each token's key and value to its entry. An entry that is named twice may get a mixture of the two."""
    tokens, kv_heads, key_size = keys.shape
    size = max(key_size, values.shape[2])
    block_heads = heads_per_program(kv_heads, size)
    with torch.cuda.device_of(key_cache):
        # A copy of a cache would lose the write, so every stride is passed. Triton compiles a stride of 1 away.
        _store[tokens, triton.cdiv(kv_heads, block_heads)](
            key_cache,
            value_cache,
            entries,
            keys,
            values,
            *key_cache.stride(),
            *value_cache.stride(),
            entries.stride(0),
            *keys.stride(),
            *values.stride(),
            KV_HEADS=kv_heads,
            KEY_SIZE=key_size,
            VALUE_SIZE=values.shape[2],
            BLOCK_HEADS=block_heads,
            PADDED_SIZE=triton.next_power_of_2(size),
        )


@store_keys_and_values.register_fake
def _store_keys_and_values_shape(*_: Tensor) -> None:
    return None
