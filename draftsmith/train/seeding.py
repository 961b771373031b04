"""Torch's global random state, which a run seeds for itself and then restores for its caller."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


def seed(number: int, device: torch.device) -> None:
    """Seed the CPU and this device. `torch.manual_seed` would reseed all the other devices too."""
    torch.default_generator.manual_seed(number)
    if device.type not in ("cpu", "meta"):
        torch.get_device_module(device).set_rng_state(torch.Generator(device).manual_seed(number).get_state(), device)


@contextmanager
def restoring_random_state(device: torch.device) -> Iterator[None]:
    on_cpu = device.type == "cpu"
    with torch.random.fork_rng([] if on_cpu else [device], device_type="cuda" if on_cpu else device.type):
        yield
