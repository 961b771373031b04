"""Priming a block drafter's `fc`, through which all that it knows of the context must pass.

The features at position s become three codes, in directions of their own: of the token x[s], of a guess at the next
state, and of the tokens before s. The first lies where an embedding has it, so one matrix reads it from both.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Self

import torch
from torch import Tensor

from draftsmith.heads.batch import Batch
from draftsmith.heads.priming.codes import EmbeddingSpace, principal_code, unit
from draftsmith.heads.priming.moments import Moments
from draftsmith.heads.priming.sample import Sample, Transitions

if TYPE_CHECKING:
    from draftsmith.heads.dflash import BlockHead

OFFSETS = 3  # the number of positions that the first layer gathers for each slot
_HISTORY = 1.0, 0.7, 0.5  # the weights of x[s-1], x[s-2] and x[s-3] in the code of the tokens before s
_LOUDER = 2.0  # the guess and the history, beside what an embedding has in their directions
# The spread of `fc`'s output, beside that of the widest tap. A norm follows, so this decides only how far an update
# moves it. The taps have no norm, and at the regression's own scale a few steps would undo the fit.
_SPREAD = 0.7


@dataclass(frozen=True)
class ContextCodes:
    """Each matrix reads a code of about unit variance from the fused features."""

    token: Tensor  # [size, width]: of x[s]. It reads the same from a normalised embedding
    history: Tensor  # [size, width]: of the tokens before s
    gathered: Tensor  # [size, width]: as much of the token's code and of the guess as the first layer can carry
    constant: Tensor  # [1, width]: about 1 for the fused features, for any embedding and for the mask

    @classmethod
    def fit(
        cls,
        head: "BlockHead",
        sample: Sample,
        space: EmbeddingSpace,
        token: Tensor,  # [size, width]
        history_size: int,
        reserved: Tensor,  # [1, width]: a direction that the fused features leave empty
    ) -> Self:
        """Sets `fc` and the norm after it."""
        sizes, width = head.sizes, head.width
        carried = min(sizes.kv_heads, max(1, sizes.heads // OFFSETS)) * sizes.head_size
        guess_size = max(1, min(carried // 2, width // 3))
        carried_token = token[: carried - guess_size]
        earlier = carried_token[: 2 * sizes.head_size]
        outputs = [width, len(token), len(_HISTORY) * len(earlier), 1]

        taps = Moments.zeros(head.fc.in_features, sum(outputs), head.device)
        inputs = Moments.zeros(width, 0, head.device)
        for rows, history in sample.parts(partial(_with_history, head, earlier)):
            embedded = unit(head.embed(rows.token))
            taps.add(rows.tapped, rows.next_hidden, embedded @ token.T, history, torch.ones_like(history[:, :1]))
            inputs.add(embedded)
        taps.pool(sample.sum)
        inputs.pool(sample.sum)
        to_guess, to_token, to_history, to_one = taps.ridge().split(outputs)

        guess, history = space.least_used(guess_size, history_size)
        entry = head.fc.weight.copy_(torch.linalg.pinv(token) @ to_token).addr_(space.mean, to_one[0])
        for directions, fit in (guess, to_guess), (history, to_history):
            entry.addmm_(directions.T, principal_code(taps.mapped(fit), len(directions)) @ fit, alpha=_LOUDER)
        entry -= reserved.T @ (reserved @ entry)
        fused = taps.mapped(entry)  # nearly what `hidden_norm` gives, without another pass
        norm = float(fused.mean_square() + 1e-12) ** 0.5
        head.hidden_norm.weight.fill_(norm)
        entry *= _SPREAD * float(taps.variances().view(len(head.taps), -1).mean(dim=1).max() + 1e-6) ** 0.5 / norm

        inputs.merge(fused)
        masks = Moments.zeros(width, 0, head.device)
        masks.add(unit(head.embed(torch.tensor([head.mask_token], device=head.device))))
        inputs.merge(replace(masks, count=taps.count // 8 + 1))
        gathered = torch.cat([carried_token, guess / _LOUDER])
        return cls(token, history / _LOUDER, gathered, inputs.with_constant_output().ridge())


def _with_history(head: "BlockHead", code: Tensor, batch: Batch) -> Iterator[tuple[Transitions, Tensor]]:
    """With the codes of the tokens before each row's. Near a sequence's start, its first label is repeated."""
    for rows in Transitions.of(batch):
        history = []
        for back, weight in enumerate(_HISTORY, start=2):
            tokens = batch.labels[rows.indices - batch.positions[rows.indices].clamp_max(back)]
            history.append(weight * unit(head.embed(tokens)) @ code.T)
        yield rows, torch.cat(history, dim=1)
