"""Muon's orthogonalisation of an update."""

import torch
from torch import Tensor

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
