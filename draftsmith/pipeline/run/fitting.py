"""Training a drafter on a written corpus."""

import time
from collections.abc import Callable
from itertools import islice
from pathlib import Path
from typing import Any

from draftsmith.distill.store import Store
from draftsmith.models.fast_paths.arithmetic import fast_float32
from draftsmith.pipeline.planning.budget import TimeBudget
from draftsmith.pipeline.planning.schedule import compile_seconds, expected_steps, for_steps
from draftsmith.pipeline.planning.timing import training_rate
from draftsmith.pipeline.run.folder import RunFolder
from draftsmith.progress import log, warn
from draftsmith.timesheet import spent_on
from draftsmith.train.batches.corpus import Corpus
from draftsmith.train.distributed.ranks import Ranks
from draftsmith.train.loop import Loop
from draftsmith.train.priming import prime, refit_if_behind
from draftsmith.train.recipe import Recipe
from draftsmith.train.tracking.callbacks import Callbacks
from draftsmith.train.trainee import Trainee
from draftsmith.train.trial import may_compile

_CALIBRATION_EXAMPLES = 8

# Returns when training must end, on the monotonic clock. It is called just before the first step.
Deadline = Callable[[], float | None]


def paced(recipe: Recipe, store: Store, folder: RunFolder, ranks: Ranks, budget: TimeBudget | None) -> Recipe:
    """Return the recipe with the settings that depend on the number of steps.

    That number is known only now, because it follows from the written data and the time that is left.
    """
    may_skip = recipe.train.compile == "auto" and may_compile(recipe, store.target.lm.device)
    if not (budget or may_skip):
        return recipe

    def choose() -> dict[str, Any]:
        trainee, lengths = Trainee(recipe, store.target), Corpus(folder.corpus).training.lengths
        rate = budget.rates.train * ranks.replicas if budget else training_rate(trainee) * ranks.size
        tokens = None
        if budget:
            is_online = not (store.keeps_features and recipe.data.answers == "target")
            seconds_per_token = 1 / rate + is_online / (budget.rates.prefill * ranks.replicas)
            tokens = (budget.training_ends - budget.set_up - time.monotonic()) / seconds_per_token
        steps, keys = expected_steps(recipe, lengths, tokens), {}
        if budget and not folder.has_checkpoint():
            keys = {key: value for key, value in for_steps(steps).items() if key not in folder.recipe.given()}
            folder.settle_defaults(keys)
        if may_skip and not compile_seconds(trainee, steps * recipe.train.batch_tokens / rate):
            log("This run is too short to repay compiling its step.")
            return keys | {"train.compile": False}
        return keys

    return recipe.with_keys(ranks.on_main(choose))


def train_on_corpus(
    recipe: Recipe,
    store: Store,
    folder: RunFolder,
    ranks: Ranks,
    deadline: float | None,
    callbacks: Callbacks | None = None,
) -> None:
    examples = (corpus := Corpus(folder.corpus)).training
    log(
        f"Training data: {len(examples):,} examples, {sum(examples.lengths):,} tokens, "
        f"{sum(examples.supervised):,} of them supervised."
    )
    trained, steps = fit(recipe, store, corpus, folder.path, ranks, lambda: deadline, callbacks)
    if recipe.target_adapter and steps <= recipe.target_adapter.heads_only_steps:
        warn("The run ended within target_adapter.heads_only_steps, so the adapter is untrained and changes nothing.")

    @spent_on("saving")
    def publish() -> None:
        folder.publish(trained(), steps, store.first_day())
        log(f"Saved the drafter in {folder.path}.")

    ranks.on_main(publish)


def fit(
    recipe: Recipe,
    store: Store,
    corpus: Corpus,
    folder: Path,
    ranks: Ranks,
    deadline: Deadline,
    callbacks: Callbacks | None = None,
) -> tuple[Callable[[], Trainee], int]:
    """Train the drafter. Return a function that rebuilds it on any one rank, and the number of steps taken."""
    examples = corpus.training
    counts = examples.token_counts(store.target.lm.vocab_size)

    def initial(final: bool = False) -> Trainee:
        return Trainee(recipe, store.target, counts, list(islice(examples, _CALIBRATION_EXAMPLES)), final)

    trainee = initial()
    if not any(folder.glob("checkpoints/step-*")):
        with spent_on("priming"), fast_float32(store.target.lm.device, store.target.lm.width):
            if recipe.init_from:
                refit_if_behind(trainee, corpus, store, ranks)
            else:
                prime(trainee, examples, store, ranks)
    # The ranks wait for each other here, so that a slow start does not count against the watchdog's limits for
    # training.
    ranks.gather(None)
    with ranks.watchdog.training():
        loop = Loop(trainee, corpus, store, ranks, folder, callbacks)
        position, checkpoints = loop.run(deadline()), loop.checkpoints
    del loop, trainee

    def trained() -> Trainee:
        """Rebuild it from the checkpoint, which holds whole tensors even if training sharded them."""
        best = position.best_step if recipe.train.publish == "best" else None
        checkpoints.load_weights(best or position.step, final := initial(final=True))
        return final

    return trained, position.steps
