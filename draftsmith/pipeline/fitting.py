"""Training a drafter on a written corpus."""

from collections.abc import Callable
from itertools import islice
from pathlib import Path

from draftsmith.distill.store import Store
from draftsmith.pipeline.folder import RunFolder
from draftsmith.progress import log, warn
from draftsmith.train.callbacks import Callbacks
from draftsmith.train.corpus import Corpus
from draftsmith.train.loop import Loop
from draftsmith.train.priming import prime, refit_if_behind
from draftsmith.train.ranks import Ranks
from draftsmith.train.recipe import Recipe
from draftsmith.train.trainee import Trainee

_CALIBRATION_EXAMPLES = 8

Deadline = Callable[[], float | None]  # on the monotonic clock. It is asked when the first step is about to begin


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

    def publish() -> None:
        folder.publish(trained(), steps)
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
    """Returns what rebuilds the trained drafter on any one rank, and the number of steps."""
    examples = corpus.training
    counts = examples.token_counts(store.target.lm.vocab_size)

    def initial(final: bool = False) -> Trainee:
        return Trainee(recipe, store.target, counts, list(islice(examples, _CALIBRATION_EXAMPLES)), final)

    trainee = initial()
    if not any(folder.glob("checkpoints/step-*")):
        if recipe.init_from:
            refit_if_behind(trainee, corpus, store, ranks)
        else:
            prime(trainee, examples, store, ranks)
    ranks.gather(None)  # so that no rank's slow start counts against training's short limits
    with ranks.watchdog.training():
        loop = Loop(trainee, corpus, store, ranks, folder, callbacks)
        position, checkpoints = loop.run(deadline()), loop.checkpoints
    del loop, trainee

    def trained() -> Trainee:
        """From the checkpoint, which is whole even where the trained module is sharded."""
        best = position.best_step if recipe.train.publish == "best" else None
        checkpoints.load_weights(best or position.step, final := initial(final=True))
        return final

    return trained, position.steps
