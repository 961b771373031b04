"""Common GPUs, by their makers' data sheets."""

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Card:
    name: str
    memory: float  # bytes
    bandwidth: float  # bytes a second
    flops: float  # a second, in dense bfloat16


_GIB = 2**30
# By words of the name that the driver reports. The first that matches counts.
CARDS = {
    "b200": Card("B200", 179 * _GIB, 8.0e12, 2250e12),
    "h200": Card("H200", 140 * _GIB, 4.8e12, 989e12),
    "h100-pcie": Card("H100 PCIe", 79 * _GIB, 2.0e12, 756e12),
    "h100": Card("H100", 79 * _GIB, 3.35e12, 989e12),
    "a100-40gb": Card("A100 40GB", 39 * _GIB, 1.555e12, 312e12),
    "a100": Card("A100 80GB", 79 * _GIB, 2.039e12, 312e12),
    "l40s": Card("L40S", 44 * _GIB, 0.864e12, 362e12),
    "l4": Card("L4", 22 * _GIB, 0.3e12, 121e12),
    "rtx-4090": Card("RTX 4090", 23 * _GIB, 1.008e12, 165e12),
}


def card_of(device: torch.device) -> Card | None:
    if device.type != "cuda":
        return None
    words = set(torch.cuda.get_device_name(device).lower().replace("-", " ").split())
    return next((card for key, card in CARDS.items() if words.issuperset(key.split("-"))), None)
