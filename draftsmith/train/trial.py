"""Two trial passes before training: whether the compiled step can be trusted, and how much arithmetic a token takes."""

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

_TOLERANCE = 0.1  # of the gradient, relative. bfloat16's rounding is a few percent
_PROBE_TOKENS = 256
_LATE = 2**31  # a step at which everything trains


def may_compile(recipe: Recipe, device: torch.device) -> bool:
    return recipe.train.compile is True or (recipe.train.compile == "auto" and device.type == "cuda")


def compiles(trainee: Trainee, feed: Feed) -> bool:
    """Whether a padded, compiled pass gives the gradient of the plain one. If not, that is said. All ranks call it."""
    log("Compiling the training step.")
    failed = [check for check in feed.ranks.gather(check_compiled(trainee, feed)) if not check.passed]
    if failed:
        warn(f"{failed[0].problem}. Training runs uncompiled instead, more slowly.")
    return not failed


def check_compiled(trainee: Trainee, feed: Feed) -> Check:
    lengths = feed.packer.lengths
    # A long example, where masks have whole tiles, and a short one. They need not be a row that training will see.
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
    """The FLOPs of a token's matrix products. Attention, padding and the optimiser count as none."""

    training: float
    features: float  # where they are not cached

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
