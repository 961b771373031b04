"""Tree attention for stock transformers models, as a registered attention function.

The model runs without a cache or a mask of its own. The function is handed each layer's new keys and values, and
the `Layout` that travels as an extra keyword tells it where to store them and what each token may see.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from draftsmith.models.layout import Layout

IMPLEMENTATION = "draftsmith"


def tree_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    layout: Layout,
    **options: Any,
) -> tuple[Tensor, None]:
    window = options["sliding_window"] if "sliding_window" in options else configured_window(module)
    scaling, softcap, sinks = (options.get(name) for name in ("scaling", "softcap", "s_aux"))
    return attend_through(layout, query, key, value, window, scaling, softcap, sinks), None


def attend_through(
    layout: Layout,
    query: Tensor,  # [1, heads, tokens, head size]
    key: Tensor,  # [1, kv heads, tokens, head size]
    value: Tensor,  # [1, kv heads, tokens, head size]
    window: int | None = None,
    scaling: float | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,  # [heads]
) -> Tensor:  # [1, tokens, heads, head size]
    heads, kv_heads = query.shape[1], key.shape[1]
    # Layers are told apart by the order of their calls, which also suits those that attend twice.
    layer = layout.layers_done
    layout.layers_done += 1
    if layout.cache is not None:
        layout.cache.write(layer, layout.where, key, value)

    outputs = []
    for group in layout.groups:
        size, queries = len(group.members), group.unpack(query)
        if layout.cache is not None:
            keys, values = layout.cache.read(layer, group.where, group.length, size)
        else:
            keys, values = group.unpack(key), group.unpack(value)

        stock_softmax = softcap is None and sinks is None
        if stock_softmax and group.is_plainly_causal(window):
            output = scaled_dot_product_attention(queries, keys, values, is_causal=True, scale=scaling, enable_gqa=True)
        elif stock_softmax and size == 1 and query.is_cpu:  # this kernel shares keys itself, and each head is a task
            mask = group.mask(window, 1, query)
            output = scaled_dot_product_attention(queries, keys, values, mask, scale=scaling, enable_gqa=True)
        else:
            # The heads that share a key become extra queries of one head, so the cache is not repeated for them.
            queries = queries.reshape(size, kv_heads, -1, query.shape[-1])
            mask = group.mask(window, heads // kv_heads, query)
            if stock_softmax:
                output = scaled_dot_product_attention(queries, keys, values, mask, scale=scaling)
            else:
                output = _explicit_attention(queries, keys, values, mask, scaling, softcap, sinks)
            output = output.reshape(size, heads, group.count, -1)
        outputs.append(group.pack(output))
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=1)


def configured_window(module: Any) -> int | None:
    """The window of the families that leave it to their mask, instead of passing it on."""
    config = getattr(module, "config", None)
    if layer_types := getattr(config, "layer_types", None):
        return module.config.sliding_window if layer_types[module.layer_idx] == "sliding_attention" else None
    return getattr(config, "sliding_window", None)


def _explicit_attention(
    queries: Tensor,  # [sequences, kv heads, queries, head size]
    keys: Tensor,  # [sequences, kv heads, keys, head size]
    values: Tensor,
    mask: Tensor | None,
    scaling: float | None,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    scores = queries @ keys.mT * (scaling or queries.shape[-1] ** -0.5)
    if softcap is not None:
        scores = torch.tanh(scores / softcap) * softcap
    if mask is not None:
        scores = scores + mask
    if sinks is not None:
        sinks = sinks.view(keys.shape[1], -1)
        sinks = sinks.repeat_interleave(scores.shape[2] // sinks.shape[1], dim=1)
        scores = torch.cat([scores, sinks[..., None].expand(len(scores), -1, -1, -1)], dim=-1)
    return scores.float().softmax(dim=-1)[..., : keys.shape[2]].to(values.dtype) @ values


AttentionInterface.register(IMPLEMENTATION, tree_attention)
