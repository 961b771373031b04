"""The exchanges between ranks that training relies on."""

from collections.abc import Callable

import torch
import torch.distributed as dist

from draftsmith.doctor.figures import Figure
from draftsmith.doctor.timing import fastest
from draftsmith.models.checks.outcome import Check
from draftsmith.train.distributed.ranks import Ranks

_NUMBERS = 1 << 16  # few enough for every sum below to be exact in float32


def check_collectives(ranks: Ranks, device: torch.device) -> list[Check]:
    """Every rank must call this."""
    ramp, size = torch.arange(_NUMBERS, device=device).remainder(251).float(), ranks.size
    own, total = ramp + ranks.rank, size * ramp + sum(range(size))

    def broadcast() -> bool:
        ranks.spread(own if ranks.rank == size - 1 else None, size - 1, received := torch.zeros_like(own))
        return received.equal(ramp + size - 1)

    def all_gather() -> bool:
        dist.all_gather(parts := [torch.zeros_like(own) for _ in range(size)], own)
        return all(part.equal(ramp + rank) for rank, part in enumerate(parts))

    def reduce_scatter() -> bool:
        dist.reduce_scatter_tensor(share := torch.zeros_like(own), torch.cat([own * (1 + to) for to in range(size)]))
        return share.equal(total * (1 + ranks.rank))

    exchanges: dict[str, Callable[[], bool]] = {
        "All-reduce": lambda: ranks.sum(own.clone()).equal(total),
        "Broadcast": broadcast,
        "All-gather": all_gather,
        "Reduce-scatter": reduce_scatter,
        "The exchange between hosts": lambda: ranks.gather(ranks.rank) == list(range(size)),
    }
    return [_check(name, arrives) for name, arrives in exchanges.items()]


def all_reduce_rate(ranks: Ranks, device: torch.device, buffer_bytes: int) -> Figure:
    buffer = torch.zeros(buffer_bytes // 16, device=device)
    rate = buffer.nbytes / fastest(lambda: ranks.sum(buffer), device) / 1e9
    return Figure(rate, str(dist.get_backend()), f"{buffer.nbytes / 1e6:.3g} MB over {ranks.size} ranks")


def _check(name: str, arrives: Callable[[], bool]) -> Check:
    return Check.of(name, lambda: None if arrives() else "delivers other numbers than were sent").indispensable()
