"""The sufficient statistics of a linear fit, and ridge regression from them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor
from torch.linalg import cholesky, solve_triangular
from torch.nn.functional import pad

from draftsmith.errors import DraftsmithError

_SHRINKAGE = 0.4  # of a fit with as many rows as inputs
_BLOCK = 512  # rows of a matrix that are worked on at once


@dataclass
class Moments:
    """The count, the mean and the scatter matrix of rows z = [inputs, outputs].

    They are kept about their mean, which in a transformer can dwarf the spread. With that, and with the ridge to bound
    the condition number, fp32 is enough. Those of one block take float64, which at that size costs nothing.
    """

    count: int
    mean: Tensor  # [inputs + outputs]
    scatter: Tensor  # [inputs, inputs + outputs]: the sum of (z − mean)(z − mean)ᵀ, without the outputs' rows

    @classmethod
    def zeros(cls, inputs: int, outputs: int, device: torch.device) -> Self:
        free = inputs <= _BLOCK and device.type != "mps"
        mean = torch.zeros(inputs + outputs, device=device, dtype=torch.float64 if free else torch.float32)
        return cls(0, mean, mean.new_zeros(inputs, len(mean)))

    @property
    def inputs(self) -> int:
        return len(self.scatter)

    def add(self, *columns: Tensor) -> None:
        """Take in some rows, given as parts [rows, any width] that side by side make z."""
        rows = torch.cat(columns, dim=1).to(self.mean)
        mean = rows.mean(dim=0)
        rows -= mean
        for start, stop in _blocks(self.inputs):  # only the upper triangle, which halves the work
            self.scatter[start:stop, start:].addmm_(rows[:, start:stop].T, rows[:, start:])
        self._join(len(rows), mean)

    def merge(self, other: Self) -> None:
        self.scatter += other.scatter
        self._join(other.count, other.mean)

    def pool(self, total: Callable[[Tensor], Tensor]) -> None:
        """Combine the moments of all ranks. `total` sums a tensor over the ranks."""
        count = int(total(torch.tensor([self.count], device=self.mean.device)))
        mean = total(self.mean * (self.count / max(1, count)))
        if not mean.isfinite().all():
            raise DraftsmithError(
                "The target's hidden states are not finite, so the head cannot be primed. Load the target in "
                "bfloat16 or float32, and use a new --out."
            )
        self._spread(self.mean - mean, self.count)
        self.count, self.mean, self.scatter = count, mean, total(self.scatter)

    def mapped(self, inputs: Tensor, outputs: Tensor | None = None) -> Self:
        """Return the moments after the maps `inputs` [any, the first inputs] and `outputs` [any, inputs + outputs]."""
        inputs, read = inputs.to(self.mean), inputs.shape[1]
        left = inputs @ self._symmetric()[:read, : read if outputs is None else None]
        means, products = [inputs @ self.mean[:read]], [left[:, :read] @ inputs.T]
        if outputs is not None:
            means.append(outputs.to(left) @ self.mean)
            products.append(left @ outputs.to(left).T)
        return type(self)(self.count, torch.cat(means), torch.cat(products, dim=1))

    def of_first(self, inputs: int) -> Self:
        """Return the moments of only the first `inputs` inputs, with all the outputs."""
        columns = [slice(inputs), slice(self.inputs, None)]
        scatter = torch.cat([self.scatter[:inputs, part] for part in columns], dim=1)
        return type(self)(self.count, torch.cat([self.mean[part] for part in columns]), scatter)

    def normalised(self) -> Self:
        """Scaled so that the inputs' mean square is 1: an RMS norm, if all rows were equally long."""
        scale = (self.mean_square() + 1e-12).rsqrt()
        return replace(self, mean=self.mean * scale, scatter=self.scatter * scale**2)

    def with_constant_output(self) -> Self:
        """With one more output, which is always 1."""
        return replace(self, mean=pad(self.mean, (0, 1), value=1.0), scatter=pad(self.scatter, (0, 1)))

    def products(self) -> Tensor:
        """[inputs, inputs + outputs]: the mean of z zᵀ."""
        return (self._symmetric() / self.count).addr_(self.mean[: self.inputs], self.mean)

    def variances(self) -> Tensor:
        """[inputs]."""
        return self.scatter.diagonal() / max(1, self.count)

    def mean_square(self) -> Tensor:
        """Return the mean square of all the inputs together."""
        return (self.variances() + self.mean[: self.inputs].square()).mean()

    def ridge(self) -> Tensor:
        """The weight [outputs, inputs] that maps the one to the other best, shrunk the more the fewer rows there are.

        It has no bias, so the mean is fitted too: as one more row of weight `count`, by the Sherman-Morrison formula.
        """
        inputs, count = self.inputs, max(1, self.count)
        shrinkage = min(1.0, _SHRINKAGE * (inputs / count) ** 0.5)
        penalty = count * (shrinkage * self.variances() + 1e-6 * self.mean_square()) + 1e-12
        mean, wanted = self.mean[:inputs], self.mean[inputs:]
        solved = torch.cat([self.scatter[:, inputs:], mean[:, None]], dim=1)
        _solve(self.scatter[:, :inputs], penalty, solved)
        weight, along = solved[:, :-1].T, solved[:, -1]
        return weight.addr_(wanted - weight @ mean, along / (1 / count + mean @ along)).float()

    def _join(self, count: int, mean: Tensor) -> None:
        """Two sets of rows also scatter by the distance between their means (Chan, Golub and LeVeque's update)."""
        share, step = count / max(1, self.count + count), mean - self.mean
        self._spread(step, self.count * share)
        self.count, self.mean = self.count + count, self.mean + share * step

    def _spread(self, step: Tensor, weight: float) -> None:
        self.scatter.addr_(step[: self.inputs], step, alpha=weight)

    def _symmetric(self) -> Tensor:
        """The blocks below the diagonal are scratch space, until this fills them in."""
        for start, stop in _blocks(self.inputs):
            self.scatter[stop:, start:stop] = self.scatter[start:stop, stop : self.inputs].T
        return self.scatter


def _blocks(size: int) -> list[tuple[int, int]]:
    return [(start, min(size, start + _BLOCK)) for start in range(0, size, _BLOCK)]


def _solve(
    gram: Tensor,  # [size, size], of which the blocks on and above the diagonal are read, and kept
    penalty: Tensor,  # [size]
    sides: Tensor,  # [size, any]
) -> None:
    """Replace `sides` by (gram + diag(penalty))⁻¹ sides.

    A blocked Cholesky factorisation L Lᵀ, which writes L below the diagonal. torch's own would copy the matrix twice,
    and for five taps of a 70B target that is 7 GB each time.
    """
    corners = []
    for start, stop in _blocks(len(gram)):
        done, size = gram[start:, :start], stop - start
        column = torch.addmm(gram[start:stop, start:].T, done, done[:size].T, alpha=-1)
        corners.append(corner := cholesky(column[:size] + penalty[start:stop].diag()))
        gram[stop:, start:stop] = solve_triangular(corner.T, column[size:], upper=True, left=False)
        sides[start:stop] = solve_triangular(corner, sides[start:stop] - done[:size] @ sides[:start], upper=False)
    for start, stop in reversed(_blocks(len(gram))):
        rest = sides[start:stop] - gram[stop:, start:stop].T @ sides[stop:]
        sides[start:stop] = solve_triangular(corners.pop().T, rest, upper=True)
