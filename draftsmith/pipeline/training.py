"""The entry point of training. It turns a caller's arguments into a run, and leaves the process as it found it."""

import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import nn

from draftsmith.data.readers.in_memory import saved_copy
from draftsmith.errors import DraftsmithError
from draftsmith.evaluate.results import Evaluation
from draftsmith.files import default_cache
from draftsmith.models.loading.in_memory import LoadedModel, target_source
from draftsmith.pipeline.planning.plan import with_starting_method
from draftsmith.pipeline.planning.timing import on_idle_cores
from draftsmith.pipeline.run.phases import check_layout, run
from draftsmith.progress import quiet_unless, warning_once
from draftsmith.train.distributed.ranks import Ranks, own_sharding
from draftsmith.train.recipe import Recipe
from draftsmith.train.recipe_file import read_recipe, with_override
from draftsmith.train.seeding import restoring_random_state
from draftsmith.train.tracking.callbacks import Callbacks


def train_drafter(
    recipe: Recipe | Mapping[str, Any] | str | PathLike[str] | None = None,
    *,
    model: str | PathLike[str] | nn.Module | None = None,
    tokenizer: Any = None,
    dataset: Any = None,
    callbacks: Sequence[Any] | None = None,
) -> Evaluation | None:
    """Write data, train, and measure on held-out prompts, as `draftsmith train` does.

    `recipe` may also be a dict of its keys, dotted or nested, or the name of its file. A loaded transformers or peft
    `model` is used in place of the recipe's target, and is left as it is. A `datasets.Dataset` replaces `data.sources`.
    Each of the `callbacks` is a transformers `TrainerCallback`, or a function that takes a dict of metrics.

    The recipe's output folder is left usable as a drafter. Calling it again resumes. Under `accelerate launch` only
    rank 0 returns the evaluation, and the others return None.
    """
    started, values = time.monotonic(), _values(recipe)
    source = target_source(model, tokenizer, _trusts_remote_code(values), values.get("target"))
    if isinstance(source, str):
        values["target"] = source
    elif source:
        values.setdefault("target", source.name)
    checked = Recipe.parse(values, "recipe")
    if isinstance(dataset, str | PathLike):
        checked = checked.with_keys({"data.sources": str(dataset)})
    elif dataset is not None:
        copy = saved_copy(dataset, Path(checked.data.cache_dir or default_cache()))
        checked = checked.with_keys({"data.sources": [{"path": str(copy)}]})
    return run_recipe(checked, started, source if isinstance(source, LoadedModel) else None, callbacks or ())


@warning_once()
def run_recipe(
    recipe: Recipe, started: float, loaded_model: LoadedModel | None = None, callbacks: Sequence[Any] = ()
) -> Evaluation | None:
    """Run a parsed recipe. `started` is the time at which the user began to wait, on the monotonic clock."""
    recipe = with_starting_method(recipe)
    with ExitStack() as stack:
        stack.enter_context(restoring_random_state(torch.device("cpu")))
        ranks = Ranks(stack.enter_context(own_sharding(recipe.train.sharding)), recipe.loading.tensor_parallel_size)
        check_layout(recipe, ranks)
        stack.enter_context(quiet_unless(ranks.is_main))
        stack.enter_context(ranks.watchdog.watching())
        if recipe.minutes and ranks.size == 1 and recipe.loading.torch_device().type == "cpu":
            stack.enter_context(on_idle_cores())
        evaluation = run(recipe, ranks, started, loaded_model, Callbacks(callbacks, ranks.is_main))
    return evaluation if ranks.is_main else None


def _values(recipe: Any) -> dict[str, Any]:
    if isinstance(recipe, Recipe):
        return recipe.model_dump(exclude_unset=True)
    if isinstance(recipe, str | PathLike):
        return read_recipe(str(recipe))
    if not isinstance(recipe, Mapping | None):
        raise DraftsmithError(
            f"A recipe is a Recipe, a dict or a file, not {type(recipe).__name__}. A model goes in model=."
        )
    values: dict[str, Any] = {}
    for key, value in (recipe or {}).items():
        values = with_override(values, key, str(value) if isinstance(value, Path) else value)
    return values


def _trusts_remote_code(values: Mapping[str, Any]) -> bool:
    return isinstance(loading := values.get("loading"), Mapping) and loading.get("trust_remote_code") is True
