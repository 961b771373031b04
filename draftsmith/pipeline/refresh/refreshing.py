"""The entry point of refreshing."""

import os
import time
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from os import PathLike, fspath
from pathlib import Path
from typing import Any

from draftsmith.data.records.traffic import Traffic
from draftsmith.data.rows import Row
from draftsmith.data.source import Source
from draftsmith.decode.model_pair import drafter_name
from draftsmith.distill.endpoint import Unreachable
from draftsmith.errors import DraftsmithError, TeacherLost
from draftsmith.evaluate.comparison import AllSeen, compare, seen_by, taps_of
from draftsmith.evaluate.figures import FEWEST_PROMPTS
from draftsmith.evaluate.prediction.deployment import Serving
from draftsmith.files import exclusive, output_path, remove
from draftsmith.formats import USUAL_ENGINE
from draftsmith.formats.design import Design
from draftsmith.formats.folder import HELD_OUT, DrafterFolder
from draftsmith.heads import HEADS
from draftsmith.models.loading.checkpoint import lineage, load_tokenizer
from draftsmith.models.loading.identity import digest, files_digest
from draftsmith.models.loading.outline import outline_config
from draftsmith.models.loading.processor import processor_for
from draftsmith.pipeline.comparing import load_both
from draftsmith.pipeline.evaluation import evaluation_sampling, own_rows
from draftsmith.pipeline.export import export_drafter
from draftsmith.pipeline.planning.defaults import keys_from_logs
from draftsmith.pipeline.refresh.service import CURRENT, EXPORT, Generation, Plan, Service
from draftsmith.pipeline.refresh.traffic import (
    FEWEST_NEW_PROMPTS,
    MOST_HELD_OUT,
    NewTraffic,
    in_turns,
    remember,
    trained_rows,
    write_rows,
)
from draftsmith.pipeline.run.folder import RECIPE
from draftsmith.pipeline.teachers import load_for, teacher_for
from draftsmith.pipeline.training import run_recipe
from draftsmith.progress import log, warn, warning_once
from draftsmith.report.generations import write_generations_report
from draftsmith.train.recipe import Recipe

EARLIER_SHARE = 0.4  # of the rows
_TRAINING_SHARE = 0.8  # of the minutes. The rest is for the comparisons and the export.
_REMEMBERED, _TRAINING, _NEWEST = "remembered.jsonl", "training.jsonl", "newest.jsonl"
_INHERITED = {"loading", "teacher", "engine", "max_context"}
_OWN_KEYS = "target", "method", "minutes", "out", "init_from", "push", "data.sources", "data.test_source"


class _TooLittle(Exception):
    """The logs hold too little that is new. That is no mistake, and the message says what there is."""


@dataclass(frozen=True)
class Refresh:
    """What a refresh did."""

    current: Path  # the link to the drafter in service
    promoted: bool
    message: str
    generation: Generation | None = None  # It is None if there was nothing to train on.
    history: list[Generation] = field(default_factory=list, repr=False)


@warning_once()
def refresh_drafter(
    drafter: str | PathLike[str],
    *,
    data: str | PathLike[str] | Sequence[str | PathLike[str]],
    minutes: float,
    out: str | PathLike[str],
    target: str | PathLike[str] | None = None,
    engine: str | None = None,
    endpoint: str | Sequence[str] | None = None,
    recipe: Mapping[str, Any] | None = None,
) -> Refresh:
    """Train on from the drafter in service, and promote the result if it is better, as `draftsmith refresh` does.

    `drafter` is read only the first time. After that it is `out/current`. `recipe` has further dotted recipe keys.
    """
    started, service, keys = time.monotonic(), Service(output_path(out).absolute()), dict(recipe or {})
    if own := next((key for key in _OWN_KEYS if key in keys), None):
        raise DraftsmithError(f"A refresh sets {own} itself. Leave it out of --set.")
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise DraftsmithError("A refresh runs in one process. For a target that needs more, give it --endpoint.")
    flags = {"engine": engine, "teacher.endpoints": [endpoint] if isinstance(endpoint, str) else endpoint}
    keys |= {key: value for key, value in flags.items() if value}
    Recipe.load(None, {"target": "any", "minutes": minutes, "init_from": "any"} | keys).check_limits()
    sources = [Source.from_string(fspath(name)) for name in ([data] if isinstance(data, str | PathLike) else data)]
    named = None if target is None else fspath(target)

    service.check()
    with exclusive(service.path / ".lock", service.path):
        if not service.generations():
            _adopt(service, drafter_name(drafter), named, keys)
        for unfinished in [found for found in service.generations() if not found.is_settled]:
            _settle(service, unfinished, keys)
        parent, number = service.current(), service.generations()[-1].number + 1
        name = _resolved(named or parent.target)
        attempt = Generation(
            number=number, parent=parent.number, target=name, weights=_weights(name), engine=None, promoted=False
        )
        request = digest(parent.number, name, attempt.weights, minutes, repr(sources), repr(sorted(keys.items())))
        plan = service.plan(number)
        if not (plan and plan.request == request):
            try:
                traffic = _new_traffic(service, parent, attempt, sources)
                plan = _plan(service, parent, attempt, traffic, request, keys | {"minutes": _TRAINING_SHARE * minutes})
            except _TooLittle as reason:
                message = f"{reason} Generation {parent.number} stays in service."
                return Refresh(service.link, False, message, history=service.generations())
        run = Recipe.parse(plan.recipe, "recipe")
        try:
            run_recipe(run, started)
        except DraftsmithError as error:
            # Unless a server or the disk is to blame, the same data would fail again, so the next refresh reads anew.
            if not (isinstance(error, TeacherLost | Unreachable) or isinstance(error.__cause__, OSError)):
                remove(service.folder(number))
            raise
        decided = _judged(service, parent, replace(attempt, rows=plan.rows), run, started + 60 * minutes)
        service.record(decided)
        decided = _settle(service, decided, keys)
        return Refresh(service.link, decided.promoted, _outcome(decided, service), decided, service.generations())


def _resolved(target: str) -> str:
    return str(Path(target).resolve()) if Path(target).is_dir() else target


def _weights(target: str) -> str:
    """A model that is fine-tuned again is often saved over the old one."""
    return files_digest([Path(target)]) if Path(target).is_dir() else ""


def _settings(drafter: Path, keys: Mapping[str, Any]) -> Recipe:
    """Return the settings that a refresh takes over from a drafter's own run, with the user's keys laid over them."""
    values: dict[str, Any] = {}
    if (drafter / RECIPE).is_file():
        earlier = Recipe.load(drafter / RECIPE)
        values = earlier.model_dump(mode="json", include=_INHERITED, exclude_defaults=True)
        values["data"] = earlier.data.model_dump(include={"cache_dir", "feature_dtype"}, exclude_defaults=True)
    return Recipe.parse(values | {"target": "any", "init_from": str(drafter)}, "recipe").with_keys(keys)


def _engine(folder: DrafterFolder, settings: Recipe) -> str | None:
    """Return the engine to export for. If none is named, a drafter that the usual one cannot serve gets no export."""
    design = Design.of(folder, None)
    if settings.first_engine:
        design.require(settings.first_engine)
    return settings.first_engine or (None if design.obstacle(USUAL_ENGINE) else USUAL_ENGINE)


def _adopt(service: Service, name: str, target: str | None, keys: Mapping[str, Any]) -> None:
    folder = DrafterFolder.open(name, bool(keys.get("loading.trust_remote_code")))
    if folder.path is None or folder.adapter:
        raise DraftsmithError(
            f"{name} cannot be refreshed. Name the folder of a drafter that leaves its target as it is, such as a run."
        )
    engine = _engine(folder, _settings(folder.path, keys))
    own = _resolved(folder.own_target() if folder.recorded_target or not target else target)
    remove(service.folder(0))
    service.adopt(folder.path)
    remember(service.folder(0) / _REMEMBERED, trained_rows(folder.path))
    service.record(Generation(number=0, target=own, weights=_weights(own), engine=engine, promoted=True))


def _new_traffic(service: Service, parent: Generation, attempt: Generation, sources: Sequence[Source]) -> NewTraffic:
    """Return the requests that no refresh has given to the drafter in service."""
    generations, model = service.generations(), (attempt.target, attempt.weights)
    alike = [found.number for found in generations if (found.target, found.weights) == model]
    learnt = service.requests([number for number in service.ancestry(parent) if number in alike])
    traffic = NewTraffic.read(sources, learnt)
    # What a generation that lost, or that was rolled back, was given is tried again only together with newer requests.
    if not set(traffic.digests) - service.requests(alike):
        raise _TooLittle("There is nothing new in the logs.")
    if traffic.prompts < FEWEST_NEW_PROMPTS:
        raise _TooLittle(f"There are {traffic.prompts} new prompts, and a refresh needs {FEWEST_NEW_PROMPTS}.")
    return traffic


def _plan(
    service: Service, parent: Generation, attempt: Generation, traffic: NewTraffic, request: str, keys: dict[str, Any]
) -> Plan:
    """Copy the run's data into the generation's folder, where logs that grow or rotate cannot disturb it."""
    folder, start = service.folder(attempt.number), service.drafter(parent.number)
    opened = DrafterFolder.open(str(start), bool(keys.get("loading.trust_remote_code")))
    trusted = _settings(start, keys).loading.trust_remote_code
    processor = processor_for(attempt.target, outline_config(lineage(attempt.target)[0]), trusted)
    training, newest = traffic.split(seen_by(opened, load_tokenizer(attempt.target, trusted), processor))
    if len(newest) < FEWEST_PROMPTS:
        raise _TooLittle(f"There is nothing new to compare on: all but {len(newest)} of the prompts were trained on.")
    wanted = round(len(training) * EARLIER_SHARE / (1 - EARLIER_SHARE))
    earlier = in_turns((service.folder(number) / _REMEMBERED for number in service.ancestry(parent)), wanted)

    own = {"target": attempt.target, "method": opened.method, "out": str(service.drafter(attempt.number))}
    recipe = _settings(start, keys).with_keys(
        own | {"data.sources": [{"path": str(folder / _TRAINING)}], "data.test_source": {"path": str(folder / _NEWEST)}}
    )
    chosen: dict[str, Any] = {"engine": _engine(opened, recipe), "data.test_prompts": len(newest)}
    if not earlier:
        log("The drafter's training data is not at hand, so prompts that the target writes stand in for it.")
        chosen["data.self_written"] = EARLIER_SHARE
    if opened.method in HEADS and (attempt.target, attempt.weights) == (parent.target, parent.weights):
        chosen["drafter.prime"] = False
    if config := opened.config:
        chosen |= {f"chat.{key}": value for key, value in config.chat.model_dump(exclude_defaults=True).items()}
        answers = config.answers.model_dump(exclude_none=True) if config.answers else {}
        chosen |= {f"data.{key}": value for key, value in answers.items()}
    recipe = keys_from_logs(recipe, Traffic.of(row.logged for row in traffic.rows)).with_unset(chosen)

    remove(folder)
    write_rows(folder / _TRAINING, _mixed(training, earlier))
    write_rows(folder / _NEWEST, newest)
    remember(folder / _REMEMBERED, training)
    log(f"There are {len(training):,} new requests and {len(earlier):,} earlier ones, and {len(newest)} held out.")
    plan = Plan(request, recipe.model_dump(mode="json", exclude_unset=True), len(traffic.rows))
    service.save_plan(attempt.number, plan, traffic.digests)
    return plan


def _mixed(new: Sequence[Row], earlier: Sequence[Row]) -> list[Row]:
    """Put the newest first and spread the earlier rows among them, since a run may have time for only some."""
    places = [(at / len(rows), row) for rows in (new[::-1], earlier) for at, row in enumerate(rows)]
    return [row for _, row in sorted(places, key=lambda place: place[0])]


def _judged(service: Service, parent: Generation, attempt: Generation, recipe: Recipe, end: float) -> Generation:
    """Compare the new drafter with the one in service: on the newest requests, which decide, and on earlier traffic."""
    folders = [DrafterFolder.open(str(service.drafter(number))) for number in (parent.number, attempt.number)]
    pairs = load_both(load_for(recipe, recipe.loading), folders, recipe.loading)
    sampling, serving = evaluation_sampling(pairs[1], {}), Serving(recipe.first_engine) if recipe.engine else None
    older = in_turns((service.drafter(number) / HELD_OUT for number in service.ancestry(parent)), MOST_HELD_OUT)
    with closing(teacher_for(recipe, pairs[0].target, taps_of(pairs))) as teacher:

        def on(rows: Sequence[Row], deadline: float | None) -> dict[str, Any] | None:
            try:
                return compare(pairs, teacher, rows, sampling, serving, deadline=deadline).to_dict() if rows else None
            except AllSeen:
                return None

        on_newest = on(own_rows(folders[1].name, None, None), None)
        on_earlier = on(older, end) if time.monotonic() < end else None
    promoted = bool(on_newest and on_newest["better"] == "b")
    decided = replace(attempt, engine=recipe.first_engine, time=time.time(), promoted=promoted)
    return replace(decided, on_newest=on_newest, on_earlier=on_earlier)


def _settle(service: Service, generation: Generation, keys: Mapping[str, Any]) -> Generation:
    drafter, command = service.drafter(generation.number), None
    if generation.promoted and generation.engine:
        remove(drafter / EXPORT)
        loading = _settings(drafter, keys).loading.model_dump(exclude_defaults=True)
        try:
            flags = {"format": generation.engine, "out": drafter / EXPORT, "target": generation.target, **loading}
            command = export_drafter(drafter, **flags).command.replace(str(drafter), str(service.path / CURRENT))
        except DraftsmithError as reason:
            if generation.number:
                raise
            warn(f"The first drafter is kept without an export. {reason}")  # Its target may have been replaced.
    for copied in _TRAINING, _NEWEST, *[_REMEMBERED] * (not generation.promoted):
        remove(service.folder(generation.number) / copied)
    settled = service.settle(generation, command)
    write_generations_report(service.path, [vars(found) for found in service.generations()], service.current().number)
    return settled


def _outcome(generation: Generation, service: Service) -> str:
    if generation.promoted:
        return f"Generation {generation.number} is better, and {service.link} now points to it."
    return f"Generation {generation.number} is not clearly better, so generation {generation.parent} stays in service."
