"""From a memory budget to the pages of the KV cache."""

import psutil
import torch

from draftsmith.decode.pairing import Pairing
from draftsmith.decode.scheduler import Budget
from draftsmith.decode.sequence import Request
from draftsmith.decode.settings import Sampling
from draftsmith.errors import DraftsmithError
from draftsmith.models.pages import PAGE, pages_for
from draftsmith.serve.settings import Serving

FIRST_REQUEST = Request([0], Sampling(max_new_tokens=1))
_UNLIMITED_CONTEXT = 32_768
_SHARE_OF_A_GPU, _SHARE_OF_MAIN_MEMORY = 0.7, 0.1  # of what is free


def plan_budget(pairing: Pairing, serving: Serving) -> tuple[Budget, int]:
    """The budget, and the most tokens that a request may have. What an entry takes is found by writing one."""
    probe = pairing.engine(slots=1)
    probe.run([FIRST_REQUEST])
    page_bytes = PAGE * sum(cache.bytes_per_entry for cache in probe.scheduler.caches)
    spare = probe.scheduler.draft_room + PAGE  # a page, for copying the end of a prefix

    own = pairing.target.context_length
    context = serving.max_model_len or own or _UNLIMITED_CONTEXT
    if own and context > own:
        raise DraftsmithError(f"The target's context holds {own:,} tokens. Lower --max-model-len.")
    free, share = _free_bytes(pairing)
    if serving.kv_cache_gb and serving.kv_cache_gb * 1e9 > free:
        raise DraftsmithError(f"Only {free / 1e9:.3g} GB are free beside the model. Lower --kv-cache-gb.")
    if serving.kv_cache_gb:
        pages = int(serving.kv_cache_gb * 1e9 / page_bytes)
    else:
        pages = min(serving.batch_size * pages_for(context + spare), int(share * free / page_bytes))
    needed = pages_for((serving.max_model_len or 2) + spare)
    if pages < needed:
        raise DraftsmithError(
            f"The KV cache needs at least {needed * page_bytes / 1e9:.3g} GB. Raise --kv-cache-gb"
            + (", or lower --max-model-len." if serving.max_model_len else ".")
        )
    return Budget(pages, serving.prefill_tokens), min(context, pages * PAGE - spare)


def _free_bytes(pairing: Pairing) -> tuple[int, float]:
    """And the share of them that the cache takes by default."""
    devices = {weight.device for weight in pairing.target.lm.parameters()}
    if all(device.type == "cuda" for device in devices):
        return len(devices) * min(torch.cuda.mem_get_info(device)[0] for device in devices), _SHARE_OF_A_GPU
    return psutil.virtual_memory().available, _SHARE_OF_MAIN_MEMORY
