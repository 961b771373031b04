"""AdamW, with Muon's update for the groups that ask for it (Jordan et al., 2024; scaled as in arXiv 2502.16982).

torch's own Muon orthogonalises in bfloat16, which most CPUs emulate several times slower than the step itself.
"""

from typing import Any

import torch
from torch import Tensor

from draftsmith.train.ranks import laid_out_like, whole

_MOMENTUM = 0.9
_ADAM_RMS = 0.2  # of a typical update, so that one learning rate serves both
_NEWTON_SCHULZ = 3.4445, -4.7750, 2.0315


def orthogonalised(matrix: Tensor) -> Tensor:
    """The matrix with its singular values near 1: exactly on a CPU, and elsewhere by five cheap iterations."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalised(matrix.T).T
    matrix = matrix / (matrix.norm() + 1e-30)
    if matrix.device.type != "cpu":
        return newton_schulz(matrix.bfloat16()).float()
    squares, basis = torch.linalg.eigh(matrix @ matrix.T)
    return (basis * (squares.clamp_min(0) + 1e-6 * squares[-1] + 1e-30).rsqrt()) @ basis.T @ matrix


def newton_schulz(matrix: Tensor) -> Tensor:
    a, b, c = _NEWTON_SCHULZ
    for _ in range(5):
        gram = matrix @ matrix.T
        matrix = a * matrix + (b * gram + c * gram @ gram) @ matrix
    return matrix


class Optimizer(torch.optim.AdamW):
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
