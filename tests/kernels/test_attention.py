from itertools import accumulate

import pytest
import torch

pytest.importorskip("triton")

from draftsmith.kernels import attention
from draftsmith.kernels.attention import paged_attention, store_keys_and_values
from tests.kernels.tensors import DEVICE, HALVES, assert_matches, strided

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture(params=[1, 3], ids=["unsplit", "split"])
def splits(request, monkeypatch):
    monkeypatch.setattr(attention, "choose_splits", lambda *_: request.param)


def random_tree(nodes):
    ancestors = torch.eye(nodes, dtype=torch.bool)
    for node in range(1, nodes):
        ancestors[node] |= ancestors[torch.randint(max(0, node - 8), node, ())]
    return ancestors


def problem(
    lengths,
    counts,
    *,
    heads=4,
    kv_heads=2,
    sizes=(16, 16),
    tree=None,
    same_tree=False,
    window=None,
    softcap=None,
    sinks=False,
    page=16,
    paged=True,
    dtype=torch.float32,
):
    """The operator's arguments, and its answer from each sequence's keys in order under a dense mask, in float64."""
    batch, starts = len(counts), [0, *accumulate(counts)]
    rows, nodes = tree or (0, 0)
    totals = [length + nodes - rows + count for length, count in zip(lengths, counts, strict=True)]
    pages = max(totals) // page + 1
    table = torch.randperm(batch * pages).view(batch, pages)
    keys, values = (strided(batch * pages * page, kv_heads, size, dtype=dtype).fill_(torch.nan) for size in sizes)
    queries = strided(heads, starts[-1], sizes[0], dtype=dtype).transpose(0, 1)
    sink_logits = (strided(heads, dtype=dtype) + 3) if sinks else None
    scale = 1.5 * sizes[0] ** -0.5
    visible = depths = None
    if tree:
        ancestors = torch.stack([random_tree(nodes) for _ in range(1 if same_tree else batch)]).to(DEVICE)
        visible = ancestors.mT.contiguous().mT[:, nodes - rows :].expand(batch, -1, -1)
        depths = (ancestors.sum(-1) - 1).expand(batch, -1)

    answers, earliest = [], []
    for sequence, (length, count, total) in enumerate(zip(lengths, counts, totals, strict=True)):
        own_keys, own_values = (torch.randn(total, kv_heads, size).to(dtype) for size in sizes)
        entries = torch.arange(total) + starts[sequence]
        if paged:
            entries = torch.arange(len(keys)).view(-1, page)[table[sequence]].flatten()[:total]
        keys[entries], values[entries] = own_keys.to(DEVICE), own_values.to(DEVICE)

        positions, mask = torch.arange(total), torch.ones(total, total, dtype=torch.bool).tril()[-count:]
        if tree:
            positions[length:] = length + depths[sequence, : total - length].cpu()
            mask[:, length:] = visible[sequence, :count, : total - length].cpu()
        if window:
            earliest.append(positions[-count:] - window + 1)
            mask &= positions >= earliest[-1][:, None]

        own_keys, own_values = (own.double().repeat_interleave(heads // kv_heads, 1) for own in (own_keys, own_values))
        own_queries = queries[starts[sequence] : starts[sequence + 1]].double().cpu()
        logits = torch.einsum("qhd,khd->hqk", own_queries, own_keys) * scale
        if softcap:
            logits = (logits / softcap).tanh() * softcap
        logits = logits.masked_fill(~mask, -torch.inf)
        if sinks:
            logits = torch.cat([logits, sink_logits.double().cpu()[:, None, None].expand(-1, count, 1)], -1)
        answers.append(torch.einsum("hqk,khd->qhd", logits.softmax(-1)[..., :total], own_values))

    arguments = {
        "queries": queries,
        "keys": keys.transpose(0, 1),
        "values": values.transpose(0, 1),
        "table": table.to(DEVICE) if paged else None,
        "lengths": torch.tensor(lengths, device=DEVICE),
        "starts": torch.tensor(starts, device=DEVICE),
        "most": max(counts),
        "visible": visible,
        "depths": depths,
        "earliest": torch.cat(earliest).to(DEVICE) if window else None,
        "scale": scale,
        "softcap": softcap,
        "sinks": sink_logits,
        "page": page,
    }
    return arguments, torch.cat(answers)


CASES = {
    "one query": {"lengths": [0, 63, 64, 200], "counts": [1, 1, 1, 1]},
    "ragged prefill": {"lengths": [70, 0, 5], "counts": [75, 33, 1], "heads": 3, "kv_heads": 1},
    "long prefill": {"lengths": [3], "counts": [150], "heads": 7, "kv_heads": 1, "sizes": (8, 8)},
    "windowed prefill": {"lengths": [210, 0], "counts": [40, 9], "heads": 2, "kv_heads": 1, "window": 100},
    "no table": {"lengths": [0, 0, 0], "counts": [5, 90, 2], "heads": 2, "paged": False},
    "tree": {"lengths": [130, 0], "counts": [9, 4], "tree": (11, 11)},
    "one tree for all": {"lengths": [7, 60], "counts": [6, 6], "tree": (6, 14), "same_tree": True, "window": 9},
    "large tree": {"lengths": [70], "counts": [70], "tree": (70, 260), "heads": 1, "kv_heads": 1},
    "window within a tree": {
        "lengths": [150, 1],
        "counts": [20, 13],
        "tree": (20, 90),
        "window": 3,
        "kv_heads": 1,
        "heads": 2,
    },
    "soft cap": {"lengths": [80], "counts": [5], "softcap": 2.0},
    "sinks": {"lengths": [190, 0], "counts": [3, 2], "tree": (3, 3), "sinks": True, "window": 150},
    "odd sizes": {"lengths": [37], "counts": [4], "heads": 14, "sizes": (12, 80), "page": 5},
    "mla": {"lengths": [37], "counts": [4], "heads": 2, "sizes": (192, 128)},
    "wide heads": {"lengths": [37], "counts": [9], "heads": 2, "kv_heads": 1, "sizes": (512, 512)},
}


@pytest.mark.parametrize("case", CASES)
def test_attention_equals_a_dense_reference(case, splits):
    arguments, expected = problem(**CASES[case])
    assert_matches(paged_attention(**arguments), expected)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("tree", [None, (33, 33)], ids=["causal", "tree"])
def test_attention_equals_a_dense_reference_in_half_precision(dtype, tree):
    arguments, expected = problem([300], [33], kv_heads=1, sizes=(128, 128), tree=tree, dtype=dtype)
    assert_matches(paged_attention(**arguments), expected, dtype)


def test_tentative_keys_may_come_in_any_order(splits):
    arguments, expected = problem([20], [70], heads=2, kv_heads=1, tree=(70, 70), window=6)
    entries = (arguments["table"][0, :, None] * 16 + torch.arange(16, device=DEVICE)).flatten()[20:90]
    for pool in (arguments["keys"], arguments["values"]):
        pool[:, entries] = pool[:, entries.flip(0)]
    arguments |= {"visible": arguments["visible"].flip(-1), "depths": arguments["depths"].flip(-1)}
    assert_matches(paged_attention(**arguments), expected)


def test_keys_before_every_window_are_never_read(splits):
    arguments, expected = problem([400], [3], window=83)
    arguments["values"][:, (arguments["table"][0, :19, None] * 16 + torch.arange(16, device=DEVICE))] = torch.nan
    assert_matches(paged_attention(**arguments), expected)


def test_attention_takes_any_last_stride():
    arguments, expected = problem([20, 3], [2, 4])
    arguments |= {name: arguments[name].mT.contiguous().mT for name in ("queries", "keys", "values", "table")}
    assert_matches(paged_attention(**arguments), expected)


def test_keys_are_split_only_where_programs_are_few():
    assert attention.choose_splits(programs=8, key_blocks=512) == 32
    assert attention.choose_splits(programs=8, key_blocks=2) == 2
    assert attention.choose_splits(programs=256 * 8, key_blocks=512) == 1


@pytest.mark.parametrize("kv_heads, sizes", [(3, (12, 80)), (5, (192, 128))])
def test_storing_changes_the_named_entries_and_no_others(kv_heads, sizes):
    caches = [strided(kv_heads, 20, sizes[0]), strided(sizes[1], 20, kv_heads).permute(2, 1, 0)]
    entries = torch.randperm(20).to(DEVICE)[:12:2]
    new = [strided(6, kv_heads, size) for size in sizes]
    expected = [cache.index_copy(1, entries, rows.transpose(0, 1)) for cache, rows in zip(caches, new, strict=True)]
    store_keys_and_values(*caches, entries, *new)
    torch.testing.assert_close(caches, expected, atol=0, rtol=0)


@pytest.mark.parametrize("heads_first", [True, False])
def test_a_pool_may_hold_more_than_two_billion_numbers(heads_first):
    """Every stride fits 32 bits and the offsets do not. On a CPU, only the pages that are written take memory."""
    size = 3 * 2**24
    pool = torch.empty(size * 3 * 16, dtype=torch.float16, device=DEVICE)
    pool = pool.view(3, size, 16) if heads_first else pool.view(size, 3, 16).transpose(0, 1)
    key_cache, value_cache = pool[..., :8], pool[..., 8:]
    queries, keys, values = (strided(4, 3, 8, dtype=torch.float16) for _ in range(3))
    store_keys_and_values(key_cache, value_cache, torch.arange(size - 16, size - 12, device=DEVICE), keys, values)
    assert torch.equal(key_cache[:, -16:-12], keys.transpose(0, 1))

    table, lengths, starts = (torch.tensor(data, device=DEVICE) for data in ([[size // 16 - 1]], [0], [0, 4]))
    actual = paged_attention(queries, key_cache, value_cache, table, lengths, starts, 4, *[None] * 3, 1.0, None, None)
    dense = (tensor.double().cpu().transpose(0, 1) for tensor in (queries, keys, values))
    expected = torch.nn.functional.scaled_dot_product_attention(*dense, is_causal=True, scale=1.0)
    assert_matches(actual, expected.transpose(0, 1), torch.float16)
