"""What is measured of the machine itself: its description, its memory, and the cost of a pass."""

import platform
import sys
import time
from collections.abc import Sequence
from importlib.metadata import version
from statistics import median
from typing import Any

import psutil
import torch

from draftsmith.decode.engine import Engine
from draftsmith.decode.sampling import likeliest
from draftsmith.models.cache import KVCache
from draftsmith.models.layout import Segment
from draftsmith.models.loading import Target, dtype_name

LONGEST_CHAIN = 8
_FEWEST_REPEATS, _FEWEST_PASSES = 3, 18


def environment(target: Target) -> dict[str, Any]:
    device = target.lm.device
    processor = f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}"
    return {
        "device": str(device),
        "hardware": torch.cuda.get_device_name(device) if device.type == "cuda" else processor,
        "tensor_parallel_size": target.ranks,
        "threads": torch.get_num_threads(),
        "dtype": dtype_name(target.lm.dtype),
        "linear_kernels": target.lm.kernels,
        "python": platform.python_version(),
        **{package: version(package) for package in ("draftsmith", "torch", "transformers")},
    }


def peak_memory(target: Target) -> int:
    """Of the process so far, in bytes: on a GPU its tensors, and elsewhere all that was resident."""
    if target.lm.device.type == "cuda":
        return sum(map(torch.cuda.max_memory_allocated, range(torch.cuda.device_count())))
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


@torch.inference_mode()
def verify_seconds(
    target: Target, context: Sequence[int], sequences: int, sizes: Sequence[int] = range(1, LONGEST_CHAIN + 2)
) -> list[float]:
    """The time of a verifying pass over each of `sizes` tokens per sequence, after `context`."""
    lm, cache = target.lm, KVCache(sequences)
    context = context[: max(1, (lm.context_length or 2**31) - max(sizes))]
    lm.prefill([Segment(0, context)], cache)
    for slot in range(1, sequences):
        cache.share(0, slot, len(context))
        cache.separate(slot, cache.pages.borrowed(slot))

    def once(size: int) -> float:
        started = time.perf_counter()
        segments = [Segment(slot, [context[-1]] * size, range(-1, size - 1)) for slot in range(sequences)]
        likeliest(lm.output(lm(segments, cache).hidden))
        for slot in range(sequences):
            cache.commit(slot, [])
        return time.perf_counter() - started

    repeats = range(max(_FEWEST_REPEATS, _FEWEST_PASSES // len(sizes)))
    return list(map(median, zip(*([once(size) for size in sizes] for _ in repeats), strict=True)))


def drafting_seconds(engine: Engine) -> tuple[float, float]:
    """What a draft's first token has cost this engine, and each further one."""
    clock = engine.proposer.clock
    return (clock.seconds - clock.step_seconds) / max(1, clock.rounds), clock.step_seconds / max(1, clock.steps)
