"""The size of a step, its learning rate and its optimiser's work. One rule serves CPUs and GPUs."""

import math
from collections.abc import Sequence
from typing import Any

from draftsmith.train.batches.order import steps_for
from draftsmith.train.recipe import Recipe, Train
from draftsmith.train.trainee import Trainee
from draftsmith.train.trial import may_compile

WANTED_STEPS = 2000
_LARGEST_BATCH = 131_072
_TUNED_WIDTH, _TUNED_BATCH = 576, 1024  # at which the methods' learning rates were found
_NOISY_BATCH = 16_384  # Beyond it the rate is held. At a width of 4,096 it is then about the 1e-3 that peers use.
# A row of a Muon block costs 20 FLOPs for each weight, and a token of the batch about 14.
_TOKENS_FOR_EACH_ROW, _SMALLEST_BLOCK = 16, 128
_WARMUP_SHARE, _LONGEST_WARMUP, _VALIDATIONS = 20, 100, 10
_TIMED_EPOCHS = 8
# On an H100, compiling took 45 to 90 s, and made a step 1.3 to 1.6 times as fast.
_COMPILE_SECONDS, _COMPILED_TIME = 60.0, 0.75


def wanted_batch(width: int, trained_tokens: float | None) -> int:
    """Large enough that the work on the weights is small beside that on the tokens, and larger if steps abound."""
    return round(min(_LARGEST_BATCH, max(_TUNED_BATCH, width, (trained_tokens or 0) / WANTED_STEPS)))


def with_step_rules(recipe: Recipe, width: int, tuned_rate: float) -> Recipe:
    """Set what follows from the batch and the drafter's width.

    The rate follows the root of the batch, as the gradient's noise does. It falls with the width, because an update's
    entries have one size at any width, and so move a wider layer's output further.
    """
    batch, keys = recipe.train.batch_tokens, dict[str, Any]()
    if (gain := math.sqrt(min(batch, _NOISY_BATCH) / _TUNED_BATCH) * _TUNED_WIDTH / max(width, _TUNED_WIDTH)) < 1:
        keys["train.learning_rate"] = float(f"{tuned_rate * gain:.3g}")
    if (block := 2 ** int(math.log2(max(_SMALLEST_BLOCK, batch / _TOKENS_FOR_EACH_ROW)))) < width:
        keys["train.muon_block"] = block
    if recipe.minutes:  # a few more passes are better than ending early
        keys["train.epochs"] = _TIMED_EPOCHS
    return recipe.with_unset(keys)


def for_steps(steps: float) -> dict[str, int]:
    """The keys that follow the length of a run."""
    return {
        "train.warmup_steps": min(_LONGEST_WARMUP, math.ceil(steps / _WARMUP_SHARE)),
        "train.validate_every": max(Train().validate_every, int(round(steps / _VALIDATIONS, -2))),
    }


def expected_steps(recipe: Recipe, lengths: Sequence[int], tokens: float | None) -> float:
    """On examples of these `lengths`, if there is time to train on that many `tokens`."""
    train = recipe.train
    if train.steps is not None:
        return train.steps
    steps = steps_for(1, lengths, train.batch_tokens, recipe.seed)
    return steps * min(train.epochs, math.inf if tokens is None else max(0, tokens) / sum(map(int, lengths)))


def compile_seconds(trainee: Trainee, eager_seconds: float) -> float:
    """What compiling will take in a run whose steps would take so long without it. 0 where it would not repay."""
    repays = trainee.recipe.train.compile is True or eager_seconds * (1 - _COMPILED_TIME) > _COMPILE_SECONDS
    return _COMPILE_SECONDS * (repays and may_compile(trainee.recipe, trainee.target.lm.device))
