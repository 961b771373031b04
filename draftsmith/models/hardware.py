"""Common GPUs, by their makers' data sheets, and the hardware of a run."""

from dataclasses import dataclass, replace
from typing import Self

import psutil
import torch

from draftsmith.errors import DraftsmithError


@dataclass(frozen=True)
class Gpu:
    name: str
    memory: float  # bytes
    bandwidth: float  # bytes a second
    flops: float  # a second, in dense bfloat16
    capability: tuple[int, int] = (9, 0)  # CUDA's compute capability


_GIB = 2**30
# A key holds words of the name that the driver reports, and the first that matches counts.
GPUS = {
    "b200": Gpu("B200", 179 * _GIB, 8.0e12, 2250e12, (10, 0)),
    "h200": Gpu("H200", 140 * _GIB, 4.8e12, 989e12),
    "h100-pcie": Gpu("H100 PCIe", 79 * _GIB, 2.0e12, 756e12),
    "h100": Gpu("H100", 79 * _GIB, 3.35e12, 989e12),
    "a100-40gb": Gpu("A100 40GB", 39 * _GIB, 1.555e12, 312e12, (8, 0)),
    "a100": Gpu("A100 80GB", 79 * _GIB, 2.039e12, 312e12, (8, 0)),
    "l40s": Gpu("L40S", 44 * _GIB, 0.864e12, 362e12, (8, 9)),
    "l4": Gpu("L4", 22 * _GIB, 0.3e12, 121e12, (8, 9)),
    "rtx-4090": Gpu("RTX 4090", 23 * _GIB, 1.008e12, 165e12, (8, 9)),
}
GPUS_OF_A_MACHINE = 8
_UNLISTED = GPUS["l40s"]  # whose speed stands in for that of any other GPU


def compute_capability(device: torch.device) -> tuple[int, int]:
    """Return CUDA's compute capability, or (0, 0) for anything but an NVIDIA GPU."""
    return torch.cuda.get_device_capability(device) if device.type == "cuda" and torch.version.cuda else (0, 0)


def gpu_of(device: torch.device) -> Gpu | None:
    key = gpu_key(torch.cuda.get_device_name(device)) if device.type == "cuda" else None
    return GPUS[key] if key else None


def gpu_key(name: str) -> str | None:
    """Return the key in `GPUS` of the device that a driver reports by this name."""
    words = set(name.lower().replace("-", " ").split())
    return next((key for key in GPUS if words.issuperset(key.split("-"))), None)


@dataclass(frozen=True)
class Hardware:
    """What a run has to work with."""

    gpu: Gpu | None  # None where there is no CUDA
    devices: int  # GPUs, or else processes
    memory: float  # bytes of each device that the run may take
    nodes: int = 1  # The devices are spread over this many machines.

    @classmethod
    def named(cls, name: str, devices: int = 1) -> Self:
        if (gpu := GPUS.get(name.lower())) is None:
            raise DraftsmithError(f"There is no GPU {name!r}. The GPUs are: {', '.join(GPUS)}.")
        return cls(gpu, devices, gpu.memory)

    @classmethod
    def like(cls, device: torch.device, devices: int = 1) -> Self:
        """Describe devices like this one, as it is now. What this process holds on a GPU counts as the run's."""
        if device.type != "cuda":
            return cls(None, devices, psutil.virtual_memory().available / devices)
        free, total = torch.cuda.mem_get_info(device)
        name, capability = torch.cuda.get_device_name(device), compute_capability(device)
        gpu = gpu_of(device) or replace(_UNLISTED, name=name, memory=total, capability=capability)
        return cls(gpu, devices, free + torch.cuda.memory_reserved(device))
