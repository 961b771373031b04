"""Two trial passes before training. One checks the compiled step, and the other counts the FLOPs per token."""

from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from draftsmith.data.rows import Example
from draftsmith.heads.batch import Batch
from draftsmith.models.checks.outcome import Check
from draftsmith.models.footprint import active_weights
from draftsmith.models.model import Features
from draftsmith.progress import log, warn
from draftsmith.train.batches.feed import Feed, PackedRow
from draftsmith.train.recipe import Recipe
from draftsmith.train.trainee import Trainee

COMPILED = "The compiled training step"

_TOLERANCE = 0.1  # This bounds the gradient's relative error. Rounding in bfloat16 causes a few percent.
_PROBE_TOKENS = 256
_LATE = 2**31  # At this step, every part of the trainee is being trained.


def may_compile(recipe: Recipe, device: torch.device) -> bool:
    return recipe.train.compile is True or (recipe.train.compile == "auto" and device.type == "cuda")


def compiles(trainee: Trainee, feed: Feed) -> bool:
    """Return whether a padded, compiled pass gives the eager gradient, and warn if not. All ranks call this."""
    log("Compiling the training step.")
    failed = [check for check in feed.ranks.gather(check_compiled(trainee, feed)) if not check.passed]
    if failed:
        warn(f"{failed[0].problem}. Training runs uncompiled instead, more slowly.")
    return not failed


def check_compiled(trainee: Trainee, feed: Feed) -> Check:
    lengths = feed.packer.lengths
    # The row has a long example, whose masks contain whole tiles, and a short one. Training need not ever see this row.
    row = PackedRow([feed.examples[index] for index in feed.packer.rows([lengths.index(max(lengths)), 0], 1)[0]])
    batch = feed.batch(row)
    features = batch.features[: sum(map(len, batch.sequences))]
    expected = _gradient(trainee, Batch.pack(row.examples, features, feed.anchor_share))

    def problem() -> str | None:
        errors = [(ours - theirs).norm() for ours, theirs in zip(_gradient(trainee, batch), expected, strict=True)]
        agrees = torch.stack(errors).norm() <= _TOLERANCE * torch.nn.utils.get_total_norm(expected)
        return None if agrees else "gives another gradient than the plain one"

    return Check.of(COMPILED, problem)


def _gradient(trainee: Trainee, batch: Batch) -> tuple[Tensor, ...]:
    with trainee.autocast():
        loss = trainee(batch, _LATE)
    return torch.autograd.grad(loss, list(trainee.trained().values()), materialize_grads=True)


@dataclass(frozen=True)
class Arithmetic:
    """The FLOPs of the matrix products for one token. Attention, padding and the optimiser are not counted."""

    training: float
    features: float  # The target's forward pass costs this much if the features are not cached.

    @classmethod
    def of(cls, trainee: Trainee, supervised_share: float) -> Self:
        lm, drafter = trainee.target.lm, trainee.drafter
        length = min(_PROBE_TOKENS, lm.context_length or _PROBE_TOKENS, drafter.context_length or _PROBE_TOKENS)
        example = Example((0,) * length, tuple(at >= (1 - supervised_share) * length for at in range(length)))
        hidden = torch.zeros(length - 1, lm.width, dtype=lm.dtype, device=lm.device)
        batch = Batch.pack([example], Features(hidden, hidden.repeat(1, len(drafter.taps))), drafter.anchor_share)
        with _Products() as products:
            _gradient(trainee, batch)
        return cls(products.flops / length, 2 * active_weights(lm))


class _Products(TorchDispatchMode):
    flops = 0

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operator(*args, **(kwargs or {}))
        if operator.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.addmm):
            self.flops += 2 * result.numel() * len(args[-1])
        return result
