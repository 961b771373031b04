"""Priming block drafters.

In the first layer each head looks a fixed distance back, so a slot sees the anchor and the last features. The second
layer, if there is one, copies from the context. Any others add nothing yet.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from draftsmith.heads.batch import Batch
from draftsmith.heads.layers import Layer
from draftsmith.heads.priming.codes import EmbeddingSpace, mixed, unit
from draftsmith.heads.priming.context import OFFSETS, ContextCodes
from draftsmith.heads.priming.copying import CopyingHead, history_size
from draftsmith.heads.priming.induction import Readout, silence_mlp
from draftsmith.heads.priming.moments import Moments
from draftsmith.heads.priming.sample import ROWS_AT_ONCE, Sample

if TYPE_CHECKING:
    from draftsmith.heads.dflash import BlockHead

_SHARPNESS, _STREAM = 2.2, 4.0  # of the attention, and of its output beside the mask's embedding
_STORED = 2.0  # the spread of the second layer's query, in the stream
_BOOST = 45.0  # of a copied token's logit, before the last norm
_CAUTION = 0.6  # the last norm blows a vague guess up to a whole state, which the first steps would go to undoing


def prime_blocks(
    head: "BlockHead", sample: Sample, with_previous: bool = False, alone: bool = False
) -> tuple[Tensor, Tensor]:
    """`with_previous`, the token before each guess joins the fit.

    Returns the map from that token's unit embedding to a change of the state, and the mean state. With `alone` the
    first layer is fitted as if that change were not made.
    """
    sizes, width, gain = head.sizes, head.width, head.norm.weight.clone()
    layers = [layer for layer in head.layers if isinstance(layer, Layer)]
    for layer in layers:
        layer.self_attn.o_proj.weight.zero_()
        silence_mlp(layer, _STREAM / 2)
    space, key_size = EmbeddingSpace(head), history_size(sizes)
    token = space.code(max(1, min(sizes.kv_heads * sizes.head_size, width // 3)))
    readout = Readout.of(head, gain, token)
    codes = ContextCodes.fit(head, sample, space, token, key_size, reserved=readout.unread[key_size, None])
    _look_back(head, layers[0], codes)

    output = layers[0].self_attn.o_proj.weight
    attended, previous = output.shape[1], width * with_previous
    moments = Moments.zeros(attended + previous, width + key_size + 1, head.device)
    for found, tokens, state, key in sample.parts(partial(_attended, head, layers[0], codes.history)):
        moments.add(found, unit(head.embed(tokens))[:, :previous], state, key, torch.ones_like(key[:, :1]))
    moments.pool(sample.sum)
    own, change = moments.ridge()[:width].split([attended, previous], dim=1)
    state, query, one = moments.of_first(attended).ridge().split([width, key_size, 1])
    output.copy_(state if alone else own).mul_(_STREAM)

    if len(layers) > 1:
        query /= float(moments.mapped(query).mean_square() + 1e-12) ** 0.5
        stored = readout.store_code(output, _STORED * torch.cat([query, one]))
        stored = stored * float(moments.mapped(output).mean_square()) ** 0.5 / _STORED  # a norm divides the stream
        boost = _STREAM * _BOOST * readout.unembedding
        CopyingHead(stored[:-1], codes.history, stored[-1], token, boost).write_into(layers[1])
    head.norm.weight.mul_(_CAUTION)
    return gain[:, None] * change, head.norm.weight * moments.mean[moments.inputs :][:width].float()


def _look_back(head: "BlockHead", layer: Layer, codes: ContextCodes) -> None:
    """Keys and queries are constant on RoPE's fast frequencies, so their product depends only on the distance."""
    sizes, attention = head.sizes, layer.self_attn
    mask = unit(head.embed(torch.tensor([head.mask_token], device=head.device)))
    fast = (torch.arange(sizes.head_size, device=head.device) < sizes.head_size // 8 + 1).float()
    distances = head.first_slot + torch.arange(sizes.heads, device=head.device) % min(head.block_size, OFFSETS)
    attention.k_proj.weight.mul_(0.05).add_(fast.repeat(sizes.kv_heads)[:, None] * codes.constant)
    turned = head.rope.at(-distances)(fast.expand(sizes.heads, 1, -1))
    query = mask / sizes.width if head.first_slot else codes.constant  # the anchor's slot guesses too, and is no mask
    attention.q_proj.weight.mul_(0.1).add_(turned.reshape(-1, 1) * query)
    attention.q_norm.get_parameter("weight").fill_(_SHARPNESS)
    attention.k_norm.get_parameter("weight").fill_(_SHARPNESS)
    attention.v_proj.weight.copy_(mixed(codes.gathered, sizes.kv_heads * sizes.head_size))


def _attended(head: "BlockHead", layer: Layer, history: Tensor, batch: Batch) -> Iterator[tuple[Tensor, ...]]:
    """By slot: what attention finds, the token before its guess, the state wanted, and the guessed token's key."""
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
        guessed = (rows + 1) % len(batch.labels)
        if (within := batch.positions[guessed] == batch.positions[anchors, None] + ahead + 1).any():
            wanted = batch.features.hidden[rows[within]] / head.norm.weight
            yield (
                found.reshape(len(anchors), size, -1)[:, head.first_slot :][within],
                batch.labels[rows[within] - 1],
                wanted,
                unit(fused[guessed[within]] @ history.T),
            )
