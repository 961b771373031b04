"""The entry point of training."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from itertools import islice

from draftsmith.data.chat import ChatFormat
from draftsmith.decode.pairing import load_pairing
from draftsmith.decode.settings import Speculation
from draftsmith.distill.author import Author
from draftsmith.distill.heldout import HeldOut, invent_rows
from draftsmith.distill.store import Store
from draftsmith.errors import DraftsmithError
from draftsmith.evaluate.measure import Method
from draftsmith.evaluate.results import Evaluation
from draftsmith.evaluate.run import evaluation_sampling, measure, own_rows
from draftsmith.formats.folder import DrafterFolder
from draftsmith.hub.upload import claim_repo
from draftsmith.models.loading import Target, load_target
from draftsmith.pipeline.corpus import CorpusWriter
from draftsmith.pipeline.defaults import choose_defaults, with_defaults
from draftsmith.pipeline.export import check_base_model, export_loaded
from draftsmith.pipeline.folder import RunFolder
from draftsmith.pipeline.plan import (
    Survey,
    caches_features,
    check_serving,
    expected_tokens,
    feature_bytes,
    free_bytes,
    size,
    survey_data,
)
from draftsmith.pipeline.timing import Budget, time_rates
from draftsmith.progress import console, log, warn
from draftsmith.train.corpus import Corpus
from draftsmith.train.loop import Loop
from draftsmith.train.metrics import check_trackers
from draftsmith.train.priming import prime
from draftsmith.train.ranks import Ranks
from draftsmith.train.recipe import Recipe
from draftsmith.train.trainee import Trainee

_CALIBRATION_EXAMPLES = 8


def train_drafter(recipe: Recipe) -> Evaluation | None:
    """Write data, train, and measure on held-out prompts, as `draftsmith train` does.

    The recipe's output folder is left usable as a drafter. Calling it again resumes. Under `accelerate launch` only
    rank 0 measures, and the others return None.
    """
    return run_recipe(recipe, time.monotonic())


def run_recipe(recipe: Recipe, started: float) -> Evaluation | None:
    """`started` is when the user's wait began, on the monotonic clock."""
    folder, ranks = RunFolder(recipe), Ranks(recipe.train.sharding)
    if ranks.sharded and recipe.train.on_policy:
        raise DraftsmithError("train.on_policy needs the whole student on every rank. Set train.sharding=ddp.")
    with _quiet_unless(ranks.is_main):
        folder.check({})
        if ranks.is_main:
            check_trackers(recipe.train.trackers)
        check_serving(recipe, None)
        repo = None
        if ranks.is_main and recipe.push:
            check_base_model(recipe.target, recipe.push.base_model, pushing=True)
            repo = claim_repo(recipe.push.repo, recipe.push.public)
        loading = recipe.loading
        if ranks.size > 1 and loading.device == "auto":
            loading = loading.model_copy(update={"device": ranks.device})
        log(f"Loading {recipe.target}.")
        target = load_target(recipe.target, loading)
        log(check_serving(recipe, target))
        chosen = ranks.from_main(choose_defaults(recipe, target, ranks.size, folder.defaults()))
        recipe = with_defaults(recipe, chosen)
        survey = survey_data(recipe, ChatFormat(target.tokenizer, recipe.chat), target.lm.context_length)
        digests = {"target": target.identity.fingerprint, "data": survey.content}
        folder.check(digests)
        if folder.finished:
            log(f"{folder.path} already holds this run, finished.")
            return _pushed(Evaluation.load(folder.path), target, folder, repo) if ranks.is_main else None

        author, budget = _prepare(recipe, target, survey, ranks, started)
        with folder.claimed(digests, chosen) if ranks.is_main else nullcontext():
            published, written = ranks.from_main(folder.progress() if ranks.is_main else (False, False))
            if not (published or written):
                with ranks.main_first():
                    held_out = survey.held_out or _invent_held_out(recipe, author)
                CorpusWriter(recipe, author, survey, held_out, folder, ranks, budget).write()
            if not published:
                train_on_corpus(recipe, author.store, folder, ranks, budget.training_ends if budget else None)
            return _pushed(_measure(target, folder, budget), target, folder, repo) if ranks.is_main else None


def _prepare(
    recipe: Recipe, target: Target, survey: Survey, ranks: Ranks, started: float
) -> tuple[Author, Budget | None]:
    """Build the drafter once without data, so that a wrong one is refused now, and time it if there is a clock."""
    data, probe = recipe.data, Trainee(recipe, target)
    rates = time_rates(probe) if recipe.minutes else None
    store, taps = Store(target, data.cache_dir), probe.drafter.taps
    tokens = expected_tokens(recipe, survey, rates, ranks.size)
    needed = tokens and tokens * feature_bytes(probe)
    store.keeps_features = ranks.from_main(caches_features(recipe, needed, free_bytes(store.root)))
    features = f"up to {size(needed)} of features" if needed else "features"
    log(f"Caching answers and {features} in {store.root}." if store.keeps_features else "Computing features online.")

    longest = min(data.max_length, probe.drafter.context_length or data.max_length)
    chat = ChatFormat(target.tokenizer, recipe.chat)
    author = Author(store, chat, recipe.answering, longest, taps, data.steer_prompts)
    if recipe.minutes and rates:
        return author, Budget.divide(started, recipe.minutes, rates, data.test_prompts * data.max_new_tokens)
    return author, None


def _invent_held_out(recipe: Recipe, author: Author) -> HeldOut:
    data = recipe.data
    wanted = data.validation_prompts + data.test_prompts
    log(f"The target writes its own prompts, and {wanted} of them are held out.")
    rows = invent_rows(author, "held out", wanted, data.batch_size)
    cut = min(data.validation_prompts, len(rows) - 1)
    return HeldOut(rows[:cut], rows[cut:])


def train_on_corpus(recipe: Recipe, store: Store, folder: RunFolder, ranks: Ranks, deadline: float | None) -> None:
    corpus = Corpus(folder.corpus)
    examples = corpus.training
    log(
        f"Training data: {len(examples):,} examples, {sum(examples.lengths):,} tokens, "
        f"{sum(examples.supervised):,} of them supervised."
    )

    counts = examples.token_counts(store.target.lm.vocab_size)

    def initial(final: bool = False) -> Trainee:
        return Trainee(recipe, store.target, counts, list(islice(examples, _CALIBRATION_EXAMPLES)), final)

    trainee = initial()
    if not any(folder.path.glob("checkpoints/step-*")):
        prime(trainee, examples, store, ranks)
    loop = Loop(trainee, corpus, store, ranks, folder.path)
    position, checkpoints = loop.run(deadline), loop.checkpoints
    del loop, trainee
    if recipe.target_adapter and position.steps <= recipe.target_adapter.heads_only_steps:
        warn("The run ended within target_adapter.heads_only_steps, so the adapter is untrained and changes nothing.")
    if ranks.is_main:
        # Rebuilt from the checkpoint, which is whole even where the trained module is sharded.
        trainee = initial(final=True)
        best = position.best_step if recipe.train.publish == "best" else None
        checkpoints.load_weights(best or position.step, trainee)
        folder.publish(trainee, position.steps)
        log(f"Saved the drafter in {folder.path}.")


def _measure(target: Target, folder: RunFolder, budget: Budget | None) -> Evaluation:
    """Measures what was saved, loaded as any user would load it."""
    pairing = load_pairing(target, str(folder.path), Speculation(), target.loading)
    rows = own_rows(str(folder.path), None, None)
    sampling = evaluation_sampling(pairing, {})
    if budget:
        sampling = sampling.model_copy(update={"max_new_tokens": min(sampling.max_new_tokens, budget.answer_tokens())})
    method, wandb = Method(deadline=budget.ends if budget else None), "wandb" in folder.recipe.train.trackers
    return measure(pairing, str(folder.path), rows, sampling, method, folder.path, wandb)


def _pushed(evaluation: Evaluation, target: Target, folder: RunFolder, repo: str | None) -> Evaluation:
    if repo and (push := folder.recipe.push):
        done = export_loaded(DrafterFolder.open(str(folder.path)), target, push.format, None, repo, push.base_model)
        log(f"Pushed {repo}@{done.commit}. To run it:\n{done.command}")
    return evaluation


@contextmanager
def _quiet_unless(speaks: bool) -> Iterator[None]:
    before = console.quiet
    console.quiet = before or not speaks
    try:
        yield
    finally:
        console.quiet = before
