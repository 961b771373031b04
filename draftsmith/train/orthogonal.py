"""Muon's orthogonalisation of an update."""

import torch
from torch import Tensor

_NEWTON_SCHULZ = 3.4445, -4.7750, 2.0315


def orthogonalised(matrix: Tensor) -> Tensor:
    """The matrix with its singular values near 1, in whichever way is faster on its device."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalised(matrix.T).T
    return (exact if matrix.is_cpu else newton_schulz)(matrix / (matrix.norm() + 1e-30))


def exact(matrix: Tensor) -> Tensor:
    """(M Mᵀ)^−½ M. In float32 it takes a third of the time of the iterations, and most CPUs have no faster type."""
    squares, basis = torch.linalg.eigh(matrix @ matrix.T)
    return (basis * (squares.clamp_min(0) + 1e-6 * squares[-1] + 1e-30).rsqrt()) @ basis.T @ matrix


def newton_schulz(matrix: Tensor) -> Tensor:
    """Five iterations in bfloat16 (Jordan et al., 2024). The matrix's norm must be at most 1."""
    (a, b, c), matrix = _NEWTON_SCHULZ, matrix.bfloat16()
    for _ in range(5):
        gram = matrix @ matrix.T
        matrix = torch.addmm(matrix, torch.addmm(gram, gram, gram, beta=b, alpha=c), matrix, beta=a)
    return matrix.float()
