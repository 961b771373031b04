"""The phases of a training run: plan, write data, choose a method, train, publish and measure."""

import gc
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from statistics import fmean
from typing import Any, TypeVar, cast

import torch

from draftsmith.data.chat.format import ChatFormat
from draftsmith.decode.model_pair import load_pair
from draftsmith.distill.generator import DataGenerator
from draftsmith.distill.heldout import HeldOut, invent_rows
from draftsmith.distill.store import Store, cache_home
from draftsmith.distill.students import CUT, StudentOptions
from draftsmith.distill.teacher import LocalTeacher
from draftsmith.errors import DraftsmithError
from draftsmith.evaluate.contexts import by_context
from draftsmith.evaluate.measure import Procedure, replayed_on
from draftsmith.evaluate.prediction.deployment import Serving
from draftsmith.evaluate.prediction.engine_costs import why_no_drafter_helps
from draftsmith.evaluate.results import Evaluation
from draftsmith.formats import USUAL_ENGINE
from draftsmith.formats.folder import DrafterFolder
from draftsmith.hub.upload import claim_repo
from draftsmith.models.loading.checkpoint import lineage
from draftsmith.models.loading.in_memory import LoadedModel
from draftsmith.models.loading.target import Target
from draftsmith.options.decoding import Speculation
from draftsmith.pipeline.evaluation import evaluation_sampling, measure, own_rows
from draftsmith.pipeline.export import check_base_model, export_loaded
from draftsmith.pipeline.planning.budget import TimeBudget
from draftsmith.pipeline.planning.defaults import choose_defaults, with_defaults
from draftsmith.pipeline.planning.plan import (
    Survey,
    caches_features,
    check_serving,
    check_sources,
    content_digest,
    expected_tokens,
    free_disk_bytes,
    size,
    survey_data,
)
from draftsmith.pipeline.planning.shapes import cached_feature_bytes
from draftsmith.pipeline.planning.timing import time_rates
from draftsmith.pipeline.run.choosing import candidates, compare, stand_in
from draftsmith.pipeline.run.fitting import paced, train_on_corpus
from draftsmith.pipeline.run.folder import RunFolder
from draftsmith.pipeline.run.longer import further_recipe, keep_a_copy, settle
from draftsmith.pipeline.run.targets import Targets, teaching_defaults
from draftsmith.pipeline.run.writing import CorpusWriter
from draftsmith.pipeline.teachers import check_teacher, teacher_for
from draftsmith.progress import log, warn
from draftsmith.timesheet import Timesheet, keeping, seconds_spent, spent_on
from draftsmith.train.batches.corpus import Corpus
from draftsmith.train.distributed.ranks import Ranks
from draftsmith.train.recipe import Recipe
from draftsmith.train.seeding import restoring_random_state
from draftsmith.train.tracking.callbacks import Callbacks
from draftsmith.train.tracking.curve import fresh_steps, growth
from draftsmith.train.tracking.metrics import METRICS, check_trackers, read_metrics
from draftsmith.train.trainee import Trainee

T = TypeVar("T")


def run(
    recipe: Recipe, ranks: Ranks, started: float, loaded_model: LoadedModel | None, callbacks: Callbacks
) -> Evaluation:
    """Carry out the run, or continue it.

    Only rank 0 reads the run's folder, the clock and the free memory, so that the ranks cannot disagree.
    """
    folder = RunFolder(recipe)
    earlier = ranks.on_main(folder.shorter_minutes)
    if loaded_model:
        check_teacher(recipe, loaded_model)
        _check_loaded_model(recipe, loaded_model)
    repo = ranks.on_main(lambda: _check_before_loading(recipe, folder, goes_on=earlier is not None))
    stored = ranks.on_main(folder.defaults if earlier is None else folder.stored_defaults)
    targets = Targets(
        recipe, ranks, loaded_model, ranks.on_main(lambda: teaching_defaults(recipe, loaded_model, stored))
    )
    with keeping(Timesheet(started)), restoring_random_state(targets.teaching().lm.device):
        if earlier is None:
            evaluation = _train_and_measure(folder, targets, ranks, started, callbacks)
        else:
            evaluation = _train_longer(folder, earlier, targets, ranks, started, callbacks)
        if repo:
            target = targets.measured()
            _leading(target, ranks, lambda: _push(target, folder, repo))
    return evaluation


def _train_and_measure(
    folder: RunFolder,
    targets: Targets,
    ranks: Ranks,
    started: float,
    callbacks: Callbacks,
    earlier: RunFolder | None = None,
) -> Evaluation:
    """Train the drafter and measure it. `earlier` is the run that this one continues, if any."""
    with ExitStack() as claim:
        trained = _train(folder, targets, ranks, started, callbacks, earlier, claim)
        if isinstance(trained, Evaluation):
            return trained
        target = targets.measured()
        return _leading(target, ranks, lambda: _measure(target, folder, *trained))


def _train(
    folder: RunFolder,
    targets: Targets,
    ranks: Ranks,
    started: float,
    callbacks: Callbacks,
    earlier: RunFolder | None,
    claim: ExitStack,
) -> Evaluation | tuple[Survey, TimeBudget | None]:
    """Train and publish the drafter, or return the stored evaluation if the run has already finished.

    After training, the folder stays claimed through `claim`, so that the caller can measure the drafter.
    """
    target = targets.teaching()
    stored, pinned = ranks.on_main(lambda: (folder.defaults(), folder.pinned(earlier)))
    rivals = _rivals(pinned, target, ranks)
    given = next((rival for rival in rivals if rival.method == (stored or {}).get("method")), stand_in(rivals))
    log(check_serving(given, target))
    if warning := why_no_drafter_helps(Serving(given.first_engine).costs(target.identity.fingerprint)):
        warn(warning)
    chosen = _leading(target, ranks, lambda: choose_defaults(given, target, ranks.size, stored)) | targets.defaults
    recipe = with_defaults(given, chosen)
    chat = target.chat(recipe.chat, recipe.data.max_length)
    survey = ranks.on_main(lambda: _survey(recipe, chat, target, folder, earlier))
    digests = {"target": target.identity.fingerprint, "data": survey.content}
    if earlier:
        ranks.on_main(lambda: earlier.check_content(digests))
    if evaluation := ranks.on_main(lambda: _earlier_result(folder, digests)):
        return evaluation

    with ExitStack() as teaching:
        generator, budget = _prepare(recipe, targets, survey, ranks, started, teaching)
        store = generator.store
        ranks.on_main(
            lambda: claim.enter_context(folder.claimed(digests, _as_stored(recipe, folder, chosen), survey.logs))
        )
        ranks.on_main(lambda: store.teacher.hold_to(folder.path, is_resumed=folder.has_checkpoint()))
        published, written = ranks.on_main(folder.progress)
        if not (published or written):
            held_out = survey.held_out or _leading(target, ranks, lambda: _invent_held_out(recipe, generator))
            known = ranks.on_main(lambda: earlier.rows() if earlier else 0) or 0
            CorpusWriter(recipe, generator, survey, held_out, folder, ranks, budget, known).write()
        if not published:
            _release_memory(target)
            if len(rivals) > 1 and "method" not in (stored or {}):
                recipe = _choose(rivals, chosen, store, folder, ranks, budget)
            recipe = paced(recipe, store, folder, ranks, budget)
            train_on_corpus(recipe, store, folder, ranks, budget.training_ends if budget else None, callbacks)
            _release_memory(target)
    return survey, budget


def _survey(recipe: Recipe, chat: ChatFormat, target: Target, folder: RunFolder, earlier: RunFolder | None) -> Survey:
    """Once a run on logs has its corpus, it never reads them again, since they may have been rotated away."""
    is_resumed = folder.defaults() is not None
    logs = folder.logs() if is_resumed else earlier.logs() if earlier else None
    if is_resumed and logs and folder.has_its_data():
        lengths = [0] if folder.finished else Corpus(folder.corpus).training.lengths
        return Survey(None, len(lengths), fmean(lengths), content_digest(recipe, logs), logs=tuple(logs))
    return survey_data(recipe, chat, target.lm.context_length, target.lm.vocab_size, logs)


def _rivals(recipe: Recipe, target: Target, ranks: Ranks) -> list[Recipe]:
    return candidates(recipe, target, partial(check_layout, ranks=ranks)) if recipe.compares else [recipe]


def _as_stored(recipe: Recipe, folder: RunFolder, chosen: dict[str, Any]) -> dict[str, Any]:
    """Return the defaults to store. A comparison of methods also sets the number of validation prompts."""
    return chosen | ({"data.validation_prompts": recipe.data.validation_prompts} if folder.recipe.compares else {})


@spent_on("choosing the method")
def _choose(
    rivals: list[Recipe],
    first: dict[str, Any],
    store: Store,
    folder: RunFolder,
    ranks: Ranks,
    budget: TimeBudget | None,
) -> Recipe:
    """Compare the methods, and return the winner's recipe.

    Each method gets its own defaults, except for the data, which was already written with the defaults in `first`.
    """
    leading, data = (
        partial(_leading, store.target, ranks),
        {key: first[key] for key in first if key.startswith("data.")},
    )
    rivals = [rival.with_unset(data) for rival in rivals]
    defaults = {
        rival.method: leading(partial(choose_defaults, rival, store.target, ranks.size, None)) for rival in rivals
    }
    sized = {rival.method: with_defaults(rival, defaults[rival.method]) for rival in rivals}
    # A trial is too short to repay compiling.
    eager = [rival.with_unset({"train.compile": False}) for rival in sized.values()]
    standings = compare(eager, store, folder, ranks, budget, leading)
    winner = sized[standings[0]["method"]]
    ranks.on_main(lambda: folder.settle_method(standings, _as_stored(winner, folder, data | defaults[winner.method])))
    log(f"{winner.method} has the best predicted speedup, and gets the rest of the budget.")
    _release_memory(store.target)
    return winner


def _train_longer(
    folder: RunFolder, earlier: float, targets: Targets, ranks: Ranks, started: float, callbacks: Callbacks
) -> Evaluation:
    log(f"{folder.path} has had {earlier:g} minutes, and training goes on from its drafter.")
    with ExitStack() as claim:
        ranks.on_main(lambda: claim.enter_context(folder.held()))
        further = RunFolder(ranks.on_main(lambda: further_recipe(folder, earlier)))
        ranks.on_main(lambda: keep_a_copy(folder.path, earlier))
        _train_and_measure(further, targets, ranks, started, callbacks, folder)
        target = targets.measured()
        return _leading(target, ranks, lambda: settle(target, folder, further, earlier))


def check_layout(recipe: Recipe, ranks: Ranks) -> None:
    """Refuse what cannot be done with this teacher on these ranks, before anything is loaded."""
    check_teacher(recipe)
    if ranks.sharded and recipe.train.on_policy:
        raise DraftsmithError("train.on_policy needs the whole student on every rank. Set train.sharding=ddp.")
    if ranks.size > 1 and recipe.loading.device_map:
        raise DraftsmithError(
            f"loading.device_map spreads the target over the devices of one process, and {ranks.size} were started. "
            "Start one, or replace it by loading.tensor_parallel_size."
        )
    if ranks.replicas == ranks.size:
        return
    if recipe.target_adapter:
        raise DraftsmithError(
            "target_adapter trains the target's layers, which loading.tensor_parallel_size splits. Remove one of them."
        )
    options = None if recipe.compares else recipe.options
    if isinstance(options, StudentOptions) and options.student == CUT and not recipe.init_from:
        raise DraftsmithError(
            "A student cannot be cut from a target that loading.tensor_parallel_size splits. Set drafter.student to "
            "a small model of its family, or to fresh."
        )


def _check_before_loading(recipe: Recipe, folder: RunFolder, goes_on: bool) -> str | None:
    """Run the checks that need no model. Return the repository to push to, if there is one."""
    if goes_on:
        Recipe(target=recipe.target, minutes=recipe.minutes).check_limits()
    else:
        folder.check({})
    check_trackers(recipe.train.trackers)
    check_sources(recipe)
    for candidate in candidates(recipe, None) if recipe.compares else [recipe]:
        check_serving(candidate, None)
    if not recipe.push:
        return None
    check_base_model(recipe.target, recipe.push.base_model, pushing=True)
    return claim_repo(recipe.push.repo, recipe.push.public, recipe.target, recipe.push.base_model)


def _check_loaded_model(recipe: Recipe, loaded_model: LoadedModel) -> None:
    """Refuse a loaded model that would otherwise cause a failure only after training."""
    if recipe.target_adapter and (loaded_model.is_quantized or loaded_model.is_spread):
        raise DraftsmithError("target_adapter needs the whole target on one device, not quantized.")
    if recipe.push:
        is_base = len(lineage(recipe.target)) == 1 and loaded_model.name == loaded_model.model.name_or_path
        if is_base and hasattr(loaded_model.model, "peft_config"):
            raise DraftsmithError(
                f"The pushed drafter would name {loaded_model.name}, without your adapter. Save it, and set `target`."
            )


def _earlier_result(folder: RunFolder, digests: Mapping[str, str | None]) -> Evaluation | None:
    folder.check(digests)
    if not folder.finished:
        return None
    log(f"{folder.path} already holds this run, finished.")
    if folder.logs():
        log("Its logs were not read again. `draftsmith refresh` trains on what is new in them.")
    return Evaluation.load(folder.path)


@spent_on("planning")
def _prepare(
    recipe: Recipe, targets: Targets, survey: Survey, ranks: Ranks, started: float, teaching: ExitStack
) -> tuple[DataGenerator, TimeBudget | None]:
    """Set up data generation and, if the run has a time limit, its budget.

    The drafter is built once without data, so that invalid options are refused early and its speed can be timed.
    The teacher stays open until `teaching` is closed.
    """
    target = targets.teaching()
    data, probe = recipe.data, Trainee(recipe, target)
    taps = probe.drafter.taps
    teacher = ranks.together(lambda: teaching.enter_context(closing(teacher_for(recipe, target, taps))))
    rates = (
        _leading(target, ranks, lambda: time_rates(probe, teacher=teacher, replicas=ranks.replicas))
        if recipe.minutes
        else None
    )
    ranks.on_main(lambda: teacher.cache_key(cache_home(data.cache_dir)))  # If it is new, the others then find it.
    store = Store(teacher, data.cache_dir, in_float8=data.feature_dtype == "float8")
    tokens = expected_tokens(recipe, survey, rates, ranks.replicas)
    needed = tokens and tokens * cached_feature_bytes(recipe, probe)
    store.keeps_features = ranks.on_main(lambda: caches_features(recipe, needed, free_disk_bytes(store.root)))
    features = f"up to {size(needed)} of features" if needed else "features"
    log(f"Caching answers and {features} in {store.root}." if store.keeps_features else "Computing features online.")

    longest = min(data.max_length, probe.drafter.context_length or data.max_length)
    chat = target.chat(recipe.chat, recipe.data.max_length, ranks.on_main(store.first_day))
    generator = DataGenerator(store, chat, recipe.answering, longest, taps, data.steer_prompts)
    if recipe.minutes and rates:
        # Each machine's monotonic clock has its own origin, so the ranks share the elapsed time instead.
        elapsed = ranks.on_main(lambda: time.monotonic() - started)
        started = time.monotonic() - elapsed
        return generator, TimeBudget.divide(started, recipe.minutes, rates, probe, targets.reloading_seconds)
    return generator, None


@spent_on("writing data")
def _invent_held_out(recipe: Recipe, generator: DataGenerator) -> HeldOut:
    data = recipe.data
    wanted = data.validation_prompts + data.test_prompts
    log(f"The target writes its own prompts, and {wanted} of them are held out.")
    rows = invent_rows(generator, "held out", wanted, data.batch_size)
    cut = min(data.validation_prompts, len(rows) - 1)
    return HeldOut(rows[:cut], rows[cut:])


def _measure(target: Target, folder: RunFolder, survey: Survey, budget: TimeBudget | None) -> Evaluation:
    """Measure the saved drafter, loading it as any user would."""
    pair = load_pair(target, str(folder.path), Speculation(), target.loading)
    rows = own_rows(str(folder.path), None, None)
    sampling = evaluation_sampling(pair, {})
    recipe = folder.recipe.with_unset(folder.stored_defaults())
    # A served target cannot be timed here, so its speedup is always a prediction for the engine that serves it.
    engine = recipe.first_engine or (USUAL_ENGINE if recipe.teacher.endpoints else None)
    deadline, serving = budget.ends if budget else None, Serving(engine)
    procedure = Procedure(
        deadline=deadline, training=_account(folder, survey), serving=serving, skipped=folder.skipped()
    )
    with closing(teacher_for(recipe, target, pair.drafter.taps if pair.drafter else ())) as teacher:
        if teacher.is_remote:
            pair, procedure = replayed_on(teacher, pair, procedure)
        if recipe.max_context:
            until, cache = budget.contexts_end() if budget else None, recipe.data.cache_dir
            local = teacher if teacher.is_remote else LocalTeacher(pair.target)  # which has any adapter
            found = by_context(pair, local, rows, sampling, recipe.max_context, until, cache)
            procedure = replace(procedure, by_context=found)
        return measure(pair, str(folder.path), rows, sampling, procedure, folder.path, "wandb" in recipe.train.trackers)


def _account(folder: RunFolder, survey: Survey) -> dict[str, Any]:
    """Summarise the data and time that the run used, or report that its corpus or metrics have been deleted."""
    if not (folder.corpus.exists() and (metrics := folder.path / METRICS).exists()):
        return {"deleted": METRICS if folder.corpus.exists() else "corpus"}
    examples, steps = Corpus(folder.corpus).training, read_metrics(metrics)
    data = folder.recipe.data
    chosen, rows = folder.stored_defaults(), folder.rows() or 0
    own = rows - int(rows * chosen.get("data.self_written", data.self_written)) if data.sources else 0
    batch = chosen.get("train.batch_tokens", folder.recipe.train.batch_tokens)
    return {
        "rows": rows,
        "self_written_rows": rows - (min(own, survey.available or own) if own < rows else own),
        "available_rows": survey.available,
        "tokens": int(sum(examples.lengths)),
        "epochs": sum(step.get("supervised_tokens", 0) for step in steps) / max(1, int(sum(examples.supervised))),
        "sources": len(data.sources),
        "growth": growth(metrics, fresh_steps(examples.lengths, batch)),
        "seconds": seconds_spent(),
        "methods": folder.standings(),
    }


def _push(target: Target, folder: RunFolder, repo: str) -> None:
    if push := folder.recipe.push:
        done = export_loaded(DrafterFolder.open(str(folder.path)), target, push.format, None, repo, push.base_model)
        log(f"Pushed {repo}@{done.commit}. To run it:\n{done.command}")


def _leading(target: Target, ranks: Ranks, work: Callable[[], T]) -> T:
    """Run `work`, which uses the target, on rank 0, and give all ranks the result.

    The other ranks of rank 0's replica take part in the target's forward passes.
    """
    return cast(T, ranks.on_each(lambda: target.lm.lead(work) if ranks.replica == 0 else None)[0])


def _release_memory(target: Target) -> None:
    """Free device memory between phases, since each phase may fill the device."""
    if target.lm.device.type == "cuda" or target.ranks > 1:
        gc.collect()
        target.lm.lead(lambda: None)  # This tells the other ranks of the replica which KV pools are gone.
        torch.cuda.empty_cache()  # NCCL cannot allocate from torch's cache.
