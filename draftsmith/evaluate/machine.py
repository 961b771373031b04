"""What is measured of the machine itself: its description and its memory."""

import platform
import sys
from importlib.metadata import version
from typing import Any

import psutil
import torch

from draftsmith.models.loading.target import Target
from draftsmith.options.loading import dtype_name
from draftsmith.version import __version__


def device_name(device: torch.device) -> str:
    processor = f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}"
    return torch.cuda.get_device_name(device) if device.type == "cuda" else processor


def environment(target: Target, execution: str) -> dict[str, Any]:
    device = target.lm.device
    return {
        "device": str(device),
        "hardware": device_name(device),
        "tensor_parallel_size": target.ranks,
        "threads": torch.get_num_threads(),
        "dtype": dtype_name(target.lm.dtype),
        "linear_kernels": target.lm.kernels,
        "attention": "triton" if target.lm.triton else "sdpa",
        "execution": execution,
        "python": platform.python_version(),
        "draftsmith": __version__,
        **{package: version(package) for package in ("torch", "transformers")},
    }


def peak_memory(target: Target) -> int:
    """Return the process's peak so far, in bytes. On a GPU it counts tensors, and elsewhere all that was resident."""
    if target.lm.device.type == "cuda":
        return sum(map(torch.cuda.max_memory_allocated, range(torch.cuda.device_count())))
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
