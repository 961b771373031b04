"""How many pages of the KV pool a machine has room for."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import psutil
import torch

from draftsmith.models.attention.pool import KVPool

# The pools may take this share of the free memory. The rest is for activations, logits and graphs.
SHARE_OF_A_GPU, SHARE_OF_MAIN_MEMORY = 0.8, 0.5


@dataclass(frozen=True)
class KVBudget:
    """A server's fixed limits. Without them the pool grows as needed, and every prefill ends before the next round."""

    pages: int
    prefill_tokens: int  # the prompt tokens that are prefilled between two rounds


def page_bytes(pools: Sequence[KVPool]) -> Counter[torch.device]:
    """What one page of all the pools takes on each device."""
    sizes: Counter[torch.device] = Counter()
    for pool in pools:
        for plane, count in pool.planes.items():
            sizes[plane.device] += count * plane.page_bytes
    return sizes


def free_bytes(device: torch.device) -> int:
    if device.type != "cuda":
        return psutil.virtual_memory().available
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


def affordable_pages(pools: Sequence[KVPool]) -> int:
    """How many pages these pools could have if they were allocated now, in the memory that is still free."""
    shares = {device: SHARE_OF_A_GPU if device.type == "cuda" else SHARE_OF_MAIN_MEMORY for device in page_bytes(pools)}
    counts = (int(shares[device] * free_bytes(device)) // size for device, size in page_bytes(pools).items())
    return min(counts, default=2**31)
