"""Priming a student that was cut from its target: each layer learns to stand in for those dropped after it.

As it is cut, a layer reads a residual stream that it has never seen. So, from the first layer on, each MLP's output
projection is moved by ridge regression until the stream is the one that the next kept layer reads in the target. The
idea is that of ReplaceMe (arXiv 2505.02819).
"""

from collections.abc import Callable, Sequence

from torch import Tensor

from draftsmith.heads.priming.moments import Moments
from draftsmith.models.anatomy import mlp_output_projections
from draftsmith.models.model import CausalLM

Sequences = Sequence[Sequence[int]]


def bridge_gaps(
    student: CausalLM,
    target: CausalLM,
    kept: Sequence[int],
    rows: Sequence[Sequences],
    total: Callable[[Tensor], Tensor],
) -> None:
    """`kept` are the target's layers that the student has, and `total` sums a tensor over the ranks."""
    ends = [*kept[1:], len(target.layers)]
    streams = [target.forward_full(row, ends).tapped.unflatten(1, (len(ends), -1)).cpu() for row in rows]
    captured: list[Tensor] = []
    for index, projection in enumerate(mlp_output_projections(student)):
        moments = Moments.zeros(projection.in_features, student.width, student.device)
        with projection.register_forward_pre_hook(lambda _, inputs: captured.append(inputs[0].flatten(end_dim=-2))):
            for row, stream in zip(rows, streams, strict=True):
                found = student.forward_full(row, [index + 1]).tapped
                wanted = stream[:, index].to(found)
                size = wanted.norm(dim=1, keepdim=True)  # or a few huge streams, such as a first token's, would decide
                moments.add(captured.pop() / size, (wanted - found) / size)
        moments.pool(total)
        projection.weight += moments.ridge()
