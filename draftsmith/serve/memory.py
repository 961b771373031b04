"""Sizing the server's KV pool from its flags and the free memory."""

from collections import Counter

import torch

from draftsmith.decode.batching.memory import KVBudget, free_bytes, page_bytes
from draftsmith.decode.model_pair import ModelPair
from draftsmith.errors import DraftsmithError
from draftsmith.models.attention.pool import PAGE, pages_for
from draftsmith.options.server import ServerSettings

_UNLIMITED_CONTEXT = 32_768
_SHARE_OF_A_GPU, _SHARE_OF_MAIN_MEMORY = 0.7, 0.1  # By default the pool takes at most this share of the free memory.


def plan_budget(pair: ModelPair, serving: ServerSettings) -> tuple[KVBudget, int]:
    """The budget, and the most tokens that a request may have."""
    probe = pair.engine(slots=1)
    sizes, lookahead = page_bytes(probe.pools), probe.scheduler.lookahead
    states = Counter[torch.device]()
    for shape in (shape for pool in probe.pools for shape in pool.states.shapes.values()):
        states[shape.device] += (serving.batch_size + 1) * shape.bytes
    if any(taken >= free_bytes(device) for device, taken in states.items()):
        raise DraftsmithError(
            f"The recurrent states of {serving.batch_size} sequences take {states.total() / 1e9:.3g} GB, which is more "
            "than is free. Lower --batch-size."
        )
    # A page has a part on every device, so the device that can hold the fewest parts limits the pool.
    size = sizes.total()
    free = size * min((free_bytes(device) - states[device]) // part for device, part in sizes.items())
    share = _SHARE_OF_A_GPU if all(device.type == "cuda" for device in sizes) else _SHARE_OF_MAIN_MEMORY

    own = pair.target.context_length
    context = serving.max_model_len or own or _UNLIMITED_CONTEXT
    if own and context > own:
        raise DraftsmithError(f"The target's context holds {own:,} tokens. Lower --max-model-len.")
    if serving.kv_cache_gb and serving.kv_cache_gb * 1e9 > free:
        raise DraftsmithError(f"Only {free / 1e9:.3g} GB are free beside the model. Lower --kv-cache-gb.")
    if serving.kv_cache_gb:
        pages = int(serving.kv_cache_gb * 1e9 / size)
    else:
        pages = min(serving.batch_size * pages_for(context + lookahead), int(share * free / size))
    needed = pages_for((serving.max_model_len or 2) + lookahead)
    if pages < needed:
        raise DraftsmithError(
            f"The KV cache needs at least {needed * size / 1e9:.3g} GB. Raise --kv-cache-gb"
            + (", or lower --max-model-len." if serving.max_model_len else ".")
        )
    return KVBudget(pages, serving.prefill_tokens), min(context, pages * PAGE - lookahead)
