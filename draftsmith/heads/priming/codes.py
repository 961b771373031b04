"""Codes: a few linear functions of an embedding or a state, each of unit variance, that tell tokens apart."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import normalize, rms_norm

from draftsmith.heads.base import Head
from draftsmith.heads.priming.moments import Moments
from draftsmith.heads.priming.sample import ROWS_AT_ONCE, Sample


def unit(states: Tensor) -> Tensor:
    return rms_norm(states, states.shape[-1:], eps=1e-6)


def spectrum(symmetric: Tensor) -> tuple[Tensor, Tensor]:
    """Its eigenvalues in ascending order, and their vectors as rows. Close ones need float64, which MPS lacks."""
    values, vectors = torch.linalg.eigh((symmetric.cpu() if symmetric.is_mps else symmetric).double())
    return values.to(symmetric), vectors.T.to(symmetric)


def mixed(code: Tensor, count: int, seed: int = 0) -> Tensor:
    """`count` random combinations of the code's rows, orthonormal as far as there are enough rows."""
    mixing = torch.nn.init.orthogonal_(torch.empty(count, len(code)), generator=torch.Generator().manual_seed(seed))
    return mixing.to(code) @ code


def principal_code(moments: Moments, size: int) -> Tensor:
    """[size, inputs]: the directions in which the inputs vary most."""
    whitening, directions = _whitening(moments, 1e-3)
    return mixed(_basis(directions[-size:]) @ whitening, size).float()


def low_rank(matrix: Tensor, rank: int) -> Tensor:
    """[rank at most, inputs]: orthonormal directions that keep the most of a linear map."""
    return _basis(spectrum(matrix.T @ matrix)[1][-rank:])


def token_code(head: Head, size: int) -> Tensor:
    """[size, width], on the normalised embeddings of the draft vocabulary."""
    moments = Moments.zeros(head.width, 0, head.device)
    for tokens in head.vocabulary.split(ROWS_AT_ONCE):
        moments.add(unit(head.embed(tokens)))
    return principal_code(moments, size)


class SharedCode:
    """Finds the code of a token x[t] that can best be read both from its embedding and from a state at t."""

    def __init__(self, head: Head, sample: Sample) -> None:
        counts = sample.token_counts.float()
        # Rows of common tokens count less, or those would take up the whole code. The weights' mean square is 1.
        self._weights = counts**-0.25 * (counts.sum() / counts.sqrt().sum()).sqrt()
        self._embed = head.embed
        self._tokens = Moments.zeros(head.width, 0, head.device)
        self._states = Moments.zeros(head.width, head.width, head.device)

    def add(self, tokens: Tensor, states: Tensor) -> None:
        """`tokens` [rows] and `states` [rows, width]."""
        weights = self._weights[tokens, None]
        embedded = unit(self._embed(tokens)) * weights
        self._tokens.add(embedded)
        self._states.add(states * weights, embedded)

    def solve(self, size: int, total: Callable[[Tensor], Tensor]) -> tuple[Tensor, Tensor]:
        """By canonical correlation. Returns weights [size, width] on the normalised embedding, and on the state."""
        tokens, states = self._tokens, self._states
        tokens.pool(total)
        states.pool(total)
        white = _whitening(tokens, 0.1)[0]
        fit = white @ states.ridge().to(white)
        explained = fit @ states.products()[:, states.inputs :] @ white.T
        best = _basis(spectrum(explained)[1][-size:])
        variances, directions = spectrum(tokens.mapped(best @ white).products())
        best = directions.T * (variances.clamp_min(0) + 1e-6).rsqrt() @ directions @ best
        return (best @ white).float(), (best @ fit).float()


def _whitening(moments: Moments, floor: float) -> tuple[Tensor, Tensor]:
    """A map that drops the mean's direction and scales the principal ones to unit variance; and those, widest last."""
    mean = normalize(moments.mean, dim=0)
    centring = torch.ones_like(mean).diag() - torch.outer(mean, mean)
    variances, directions = spectrum(moments.mapped(centring).products())
    scales = (variances.clamp_min(0) + floor * variances.mean() + 1e-12).rsqrt()
    return directions.T * scales @ directions @ centring, directions


def _basis(directions: Tensor) -> Tensor:
    """Orthonormal rows that depend only on the space which these span.

    Rounding decides the signs of eigenvectors, and how those of close eigenvalues are turned. So fixed random vectors
    are projected on the space, and orthonormalised in their order.
    """
    fixed = torch.randn(directions.T.shape, generator=torch.Generator().manual_seed(0))
    turn, triangle = torch.linalg.qr((directions @ fixed.to(directions)).cpu().double())
    return (turn * triangle.diagonal().sign()).T.to(directions) @ directions
