"""Muon's orthogonalisation of an update."""

import torch
from torch import Tensor
from torch.nn.functional import pad

_NEWTON_SCHULZ = 3.4445, -4.7750, 2.0315


def orthogonalised(matrix: Tensor, block: int | None = None, bfloat16: bool = False) -> Tensor:
    """Return the matrix with its singular values moved close to 1.

    On a GPU, or if `bfloat16` is allowed, this uses Newton-Schulz iterations. With a `block`, each band of at most that
    many rows, counted along the shorter side, is orthogonalised separately. The work per weight then grows with the
    block and not with the layer's width.
    """
    rows, columns = matrix.shape
    if rows > columns:
        return orthogonalised(matrix.T, block, bfloat16).T
    count = band_count(rows, block)
    bands = (pad(matrix, (0, 0, 0, -rows % count)) if rows % count else matrix).reshape(count, -1, columns)
    bands = bands / (torch.linalg.vector_norm(bands, dim=(1, 2), keepdim=True) + 1e-30)
    return (exact if matrix.is_cpu and not bfloat16 else newton_schulz)(bands).flatten(0, 1)[:rows]


def band_count(rows: int, block: int | None) -> int:
    return -(-rows // (block or rows))


def exact(bands: Tensor) -> Tensor:  # [bands, rows, columns]
    """Return (M Mᵀ)^−½ M. This is faster than iterating if the arithmetic must be float32."""
    squares, basis = torch.linalg.eigh(bands @ bands.mT)
    scales = (squares.clamp_min(0) + 1e-6 * squares[:, -1:] + 1e-30).rsqrt()
    return (basis * scales[:, None]) @ basis.mT @ bands


def newton_schulz(bands: Tensor) -> Tensor:  # [bands, rows, columns]
    """Run five iterations in bfloat16 (Jordan et al., 2024). Each band's norm must be at most 1."""
    (a, b, c), bands = _NEWTON_SCHULZ, bands.bfloat16().contiguous()
    for _ in range(5):
        gram = bands @ bands.mT
        step = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        step.diagonal(dim1=1, dim2=2).add_(a)
        bands = step @ bands
    return bands
