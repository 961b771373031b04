"""AdamW, with Muon's update for the groups that ask for it (Jordan et al., 2024; scaled as in arXiv 2502.16982).

torch's own Muon orthogonalises every matrix whole, on every rank, and in bfloat16 even where that is emulated.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from draftsmith.train.distributed.ranks import Ranks, gather_full
from draftsmith.train.orthogonal import band_count, orthogonalised

_MOMENTUM = 0.9
_ADAM_RMS = 0.2  # Muon's update is scaled to the RMS of a typical AdamW update, so that one learning rate serves both.


class Optimizer(torch.optim.AdamW):
    def __init__(
        self,
        groups: list[dict[str, Any]],
        weight_decay: float,
        ranks: Ranks,
        block: int | None = None,
        bfloat16: bool = False,
    ) -> None:
        # The fused kernel keeps its step counts on the device, and never reads them.
        super().__init__(groups, betas=(0.9, 0.95), weight_decay=weight_decay, fused=True)
        self.ranks, self.block, self.bfloat16 = ranks, block, bfloat16

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        matrices = [
            (weight, group)
            for group in self.param_groups
            for weight in group["params"]
            if group["muon"] and weight.grad is not None
        ]
        # Each gradient turns into its update in place.
        for weight, _ in matrices:
            if not (state := self.state[weight]):
                state["momentum"] = torch.zeros_like(weight)
            # This is Nesterov momentum.
            weight.grad.lerp_(state["momentum"].lerp_(weight.grad, 1 - _MOMENTUM), _MOMENTUM)
        self._orthogonalise([weight.grad for weight, _ in matrices])
        for weight, group in matrices:
            if group["weight_decay"]:
                weight.mul_(1 - group["lr"] * group["weight_decay"])
            weight.add_(weight.grad, alpha=-group["lr"] * _ADAM_RMS * max(weight.shape) ** 0.5)
            weight.grad = None  # AdamW skips a weight that has no gradient.
        return super().step(closure)

    def _orthogonalise(self, updates: Sequence[Tensor]) -> None:
        """Orthogonalise each matrix on one rank only, and send the result to the others.

        Gathering, computing and sending are separate loops. In one loop, the ranks would take turns at computing.
        """
        ranks = self.ranks
        owners = ranks.owners([_cost(update.shape, self.block) for update in updates])
        own = {at: matrix for at, matrix in enumerate(map(gather_full, updates)) if owners[at] == ranks.rank}
        for matrix in own.values():
            matrix.copy_(orthogonalised(matrix, self.block, self.bfloat16))
        for at, update in enumerate(updates):
            ranks.spread(own.pop(at, None), owners[at], into=update)


def _cost(shape: Sequence[int], block: int | None) -> int:
    """Count the multiplications of a Newton-Schulz iteration.

    It computes the Gram matrix, the square of that, and the product of their sum with the matrix.
    """
    short, long = sorted(shape)
    band = short // band_count(short, block)
    return short * band * (2 * long + band)
