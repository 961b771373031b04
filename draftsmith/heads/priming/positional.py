"""Priming block drafters. Each head looks a fixed distance back, so a slot sees the anchor and the last features."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from draftsmith.heads.batch import Batch
from draftsmith.heads.parts.layers import Layer
from draftsmith.heads.priming.codes import principal_code, unit
from draftsmith.heads.priming.induction import silence_mlp
from draftsmith.heads.priming.moments import Moments
from draftsmith.heads.priming.sample import ROWS_AT_ONCE, Sample, Transitions

if TYPE_CHECKING:
    from draftsmith.heads.methods.dflash import BlockHead

_SHARPNESS, _STREAM = 2.2, 4.0  # of the attention, and of its output beside the mask's embedding


def prime_blocks(
    head: "BlockHead", sample: Sample, with_previous: bool = False, alone: bool = False
) -> tuple[Tensor, Tensor]:
    """The first layer does it all, and the others add nothing yet.

    `with_previous`, the token before each guess joins the fit. Returns the map from its unit embedding to a change of
    the state, and the mean state. With `alone` the layer is fitted as if that change were not made.
    """
    sizes, layer = head.sizes, head.layers[0]
    assert isinstance(layer, Layer)
    for block in head.layers:
        block.get_parameter("self_attn.o_proj.weight").zero_()
        block.get_parameter("mlp.down_proj.weight").zero_()
    silence_mlp(layer, _STREAM / 2)
    mask = unit(head.embed(torch.tensor([head.mask_token], device=head.device)))
    attention, inputs = layer.self_attn, _fit_context(head, sample, mask)

    # Keys and queries are constant on RoPE's fast frequencies, so their product depends only on the distance.
    constant = inputs.with_constant_output().ridge()
    fast = (torch.arange(sizes.head_size, device=head.device) < sizes.head_size // 8 + 1).float()
    distances = head.first_slot + torch.arange(sizes.heads, device=head.device) % min(head.block_size, 3)
    attention.k_proj.weight.mul_(0.1).add_(fast.repeat(sizes.kv_heads)[:, None] * constant)
    turned = head.rope.at(-distances)(fast.expand(sizes.heads, 1, -1))
    query = mask / sizes.width if head.first_slot else constant  # the anchor's slot guesses too, and is no mask
    attention.q_proj.weight.mul_(0.1).add_(turned.reshape(-1, 1) * query)
    attention.q_norm.get_parameter("weight").fill_(_SHARPNESS)
    attention.k_norm.get_parameter("weight").fill_(_SHARPNESS)
    attention.v_proj.weight.copy_(principal_code(inputs, sizes.kv_heads * sizes.head_size))

    attended, previous = attention.o_proj.in_features, head.width * with_previous
    moments = Moments.zeros(attended + previous, head.width, head.device)
    for found, tokens, wanted in sample.parts(partial(_attended, head, layer)):
        moments.add(found, unit(head.embed(tokens))[:, :previous], wanted)
    moments.pool(sample.sum)
    own, change = moments.ridge().split([attended, previous], dim=1)
    attention.o_proj.weight.copy_(moments.of_first(attended).ridge() if alone else own).mul_(_STREAM)
    return head.norm.weight[:, None] * change, head.norm.weight * moments.mean[moments.inputs :].float()


def _fit_context(head: "BlockHead", sample: Sample, mask: Tensor) -> Moments:
    """Make `fc` guess the next state. Returns the moments of what keys are made from: that guess, tokens and masks."""
    taps = Moments.zeros(head.fc.in_features, head.width, head.device)
    inputs, masks = (Moments.zeros(head.width, 0, head.device) for _ in range(2))
    for rows in sample.parts(Transitions.of):
        taps.add(rows.tapped, rows.next_hidden)
        inputs.add(unit(head.embed(rows.next_token)))
    taps.pool(sample.sum)
    inputs.pool(sample.sum)
    head.fc.weight.copy_(taps.ridge())
    inputs.merge(taps.mapped(head.fc.weight).normalised())  # nearly `hidden_norm`, without another pass
    masks.add(mask)
    inputs.merge(replace(masks, count=taps.count // 8 + 1))
    return inputs


def _attended(head: "BlockHead", layer: Layer, batch: Batch) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """For the slots that guess within their sequence: what attention finds, the token before, and the state wanted."""
    attention, host, size = layer.self_attn, batch.host, head.block_size
    fused = torch.cat([head.fused(part) for part in batch.features.tapped.split(ROWS_AT_ONCE)])
    row_keys, row_values = attention.keys_and_values(fused, head.rope.at(batch.positions))
    ahead, at_once = torch.arange(1, 1 + size - head.first_slot, device=head.device), max(1, ROWS_AT_ONCE // size)
    for start in range(0, host.real_anchors, at_once):
        part = slice(start, start + at_once)
        anchors = batch.anchors[part]
        mask, *_ = head.masks(replace(batch, anchors=anchors, host=replace(host, anchors=host.anchors[part])))
        stream, at = head.slots(batch.labels[anchors], batch.positions[anchors] + 1)
        normed = layer.input_layernorm(stream)
        keys, values = attention.keys_and_values(normed, at)
        queries = at(attention.q_norm(attention.q_proj(normed).unflatten(-1, (-1, attention.head_size))))
        found = mask.attend(queries, torch.cat([row_keys, keys]), torch.cat([row_values, values]))
        rows = (anchors[:, None] + ahead) % len(batch.labels)
        if (within := batch.positions[rows] == batch.positions[anchors, None] + ahead).any():
            wanted = batch.features.hidden[rows[within]] / head.norm.weight
            yield (
                found.reshape(len(anchors), size, -1)[:, head.first_slot :][within],
                batch.labels[rows[within] - 1],
                wanted,
            )
