"""The faster arithmetic of writing and training on a CPU, against the plain one."""

import pytest
import torch

from draftsmith.heads.parts import masks
from draftsmith.models.attention import sdpa
from draftsmith.models.attention.interface import Attention
from draftsmith.models.attention.metadata import AttentionMetadata, AttentionOptions, Context
from draftsmith.models.attention.packing import Packing
from draftsmith.models.attention.pool import PAGE, CacheShapes, KVPool, Plane
from draftsmith.models.fast_paths import arithmetic
from draftsmith.models.output import OutputLayer

CPU = torch.device("cpu")


@pytest.mark.parametrize(("native", "width", "expected"), [(True, 2048, True), (False, 2048, False), (True, 32, False)])
def test_bfloat16_is_preferred_where_the_cpu_has_it_and_the_products_matter(native, width, expected, monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: native)
    assert arithmetic.prefers_bfloat16(CPU, width) == expected


def test_float32_products_through_onednn_equal_torchs_own(monkeypatch):
    monkeypatch.setattr(arithmetic, "_onednn_is_faster", lambda: True)
    routed, product = [], arithmetic.onednn_product
    monkeypatch.setattr(arithmetic, "onednn_product", lambda *given: routed.append(1) or product(*given))
    left, right, added = torch.randn(3, 256, 256, generator=torch.Generator().manual_seed(0))

    def products():
        weight = right.clone().requires_grad_()
        torch.nn.functional.linear(left, weight, added[0]).square().mean().backward()
        in_place = added.clone()
        in_place[:, 128:].addmm_(left.T, right[:, 128:], beta=0.5, alpha=-2)
        return left @ right, torch.addmm(added, left, right.T, beta=3, alpha=2), in_place, weight.grad

    expected = products()
    with arithmetic.fast_float32(CPU, 256):
        torch.testing.assert_close(products(), expected, atol=1e-3, rtol=1e-4)
    assert len(routed) == 5


@pytest.mark.parametrize(("heads", "kv_heads", "bias"), [(4, 4, 0), (6, 2, 0), (4, 4, 200)])
def test_single_queries_attend_to_their_own_pages_alone(heads, kv_heads, bias, monkeypatch):
    draws, lengths, table = torch.Generator().manual_seed(0), [0, 31, 32, 17, 5], [[9], [7, 2], [3, 8, 1], [7, 5], [4]]
    plane = Plane(kv_heads, 8, torch.bfloat16, CPU)
    (pool := KVPool(CacheShapes({0: (plane, plane)}))).grow(10)
    keys, values = (each.fill_(torch.nan) for each in pool.layers[0])
    entries = [
        [pages[at // PAGE] * PAGE + at % PAGE for at in range(n + 1)] for pages, n in zip(table, lengths, strict=True)
    ]
    for own in entries:
        for each in keys, values:
            each[:, :, own[:-1]] = torch.randn(1, kv_heads, len(own) - 1, 8, generator=draws).bfloat16()
    query, key, value = (torch.randn(1, n, 5, 8, generator=draws).bfloat16() for n in (heads, kv_heads, kv_heads))
    for each in keys, key:
        each[..., 0] += bias

    metadata = AttentionMetadata(Packing([1] * 5, CPU), Context.of(table, lengths, CPU))
    monkeypatch.setattr(sdpa, "scaled_dot_product_attention", lambda *_, **__: pytest.fail("the slow kernel ran"))
    found = Attention(metadata, pool)(0, query, key, value, AttentionOptions(scale=0.5))

    for row, own in enumerate(entries):
        given = (each.float() for each in (query[:, :, row : row + 1], keys[:, :, own], values[:, :, own]))
        expected = torch.nn.functional.scaled_dot_product_attention(*given, scale=0.5, enable_gqa=True)
        torch.testing.assert_close(found[0, row].float(), expected[0, :, 0], atol=0.03, rtol=0.02)


@pytest.mark.parametrize("trained", [False, True])
def test_an_output_matrix_is_cast_once_if_frozen_and_follows_its_updates_if_not(trained):
    layer, hidden = OutputLayer(torch.nn.Linear(8, 50, bias=False).requires_grad_(trained)), torch.randn(3, 8)
    expected = layer(hidden)
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(layer(hidden), expected, atol=0.05, rtol=0.02)
    layer.projection.weight.data.mul_(1 + trained)
    with torch.profiler.profile(record_shapes=True) as profiler, torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(layer(hidden), expected * (1 + trained), atol=0.05, rtol=0.02)
    casts = [each for each in profiler.events() if each.name == "aten::_to_copy" and each.input_shapes[0] == [50, 8]]
    assert len(casts) == trained


def test_a_heads_attention_by_products_is_torchs_own():
    draws = torch.Generator().manual_seed(0)
    given = [torch.randn(1, heads, rows, 8, generator=draws) for heads, rows in ((6, 5), (2, 9), (2, 9))]
    mask = torch.ones(5, 9, dtype=torch.bool).tril(2)
    torch.testing.assert_close(masks._by_products(*given, mask), sdpa.grouped_sdpa(*given, mask))
