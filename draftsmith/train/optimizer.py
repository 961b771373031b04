"""AdamW, with Muon's update for the groups that ask for it (Jordan et al., 2024; scaled as in arXiv 2502.16982).

torch's own Muon orthogonalises in bfloat16, which most CPUs emulate several times slower than the step itself.
"""

from typing import Any

import torch

from draftsmith.train.orthogonal import orthogonalised
from draftsmith.train.ranks import Ranks, laid_out_like, whole

_MOMENTUM = 0.9
_ADAM_RMS = 0.2  # of a typical update, so that one learning rate serves both


class Optimizer(torch.optim.AdamW):
    def __init__(self, groups: list[dict[str, Any]], weight_decay: float, ranks: Ranks) -> None:
        super().__init__(groups, betas=(0.9, 0.95), weight_decay=weight_decay, fused=not ranks.sharded)

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for weight in group["params"] if group["muon"] else ():
                if weight.grad is not None:
                    momentum = self.state[weight].setdefault("momentum", torch.zeros_like(weight))
                    momentum.lerp_(weight.grad, 1 - _MOMENTUM)
                    update = laid_out_like(orthogonalised(whole(weight.grad.lerp(momentum, _MOMENTUM))), weight)
                    weight.mul_(1 - group["lr"] * group["weight_decay"])
                    weight.add_(update, alpha=-group["lr"] * _ADAM_RMS * max(weight.shape) ** 0.5)
                    weight.grad = None  # so that AdamW passes it over
        return super().step(closure)
