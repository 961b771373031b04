"""The entry point of evaluation."""

import os
import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

from torch import nn

from draftsmith.data.rows import Row
from draftsmith.data.source import Reader, Source, evenly_spaced, reader_of, skipped_in_reading
from draftsmith.decode.model_pair import ModelPair, drafter_name, load_pair, open_drafter
from draftsmith.distill.generator import DataGenerator
from draftsmith.distill.heldout import invent_rows
from draftsmith.distill.store import Store
from draftsmith.distill.teacher import LocalTeacher, Teacher
from draftsmith.errors import DraftsmithError
from draftsmith.evaluate.cases import Cases
from draftsmith.evaluate.contexts import by_context
from draftsmith.evaluate.counted import counted_by_the_engine
from draftsmith.evaluate.machine import device_name
from draftsmith.evaluate.measure import UNTIMED_BATCH_SIZE, Procedure, evaluation_of, replayed_on, run_trials
from draftsmith.evaluate.prediction.deployment import Serving, usual_hardware
from draftsmith.evaluate.prediction.engine_costs import DrafterShape, hardware_name
from draftsmith.evaluate.prediction.roofline import Roofline
from draftsmith.evaluate.replay import greedy_chain
from draftsmith.evaluate.results import RESULTS, Evaluation
from draftsmith.evaluate.served import Servers, Subject
from draftsmith.evaluate.trial import Trial
from draftsmith.files import output_path, writing
from draftsmith.formats import USUAL_ENGINE
from draftsmith.formats.design import Design
from draftsmith.formats.folder import HELD_OUT, DrafterFolder
from draftsmith.health.expectation import Expectation
from draftsmith.models.loading.checkpoint import lineage
from draftsmith.models.loading.in_memory import either, target_source
from draftsmith.options import Options
from draftsmith.options.decoding import LARGEST_BATCH, Sampling
from draftsmith.pipeline.measured_target import target_to_measure, teacher_at
from draftsmith.progress import log, warning_once
from draftsmith.report.outputs import BLIND_TEST, save_outputs
from draftsmith.report.page import REPORT
from draftsmith.report.tracking import send_results
from draftsmith.train.recipe import SHORTEST_CONTEXT
from draftsmith.train.tracking.metrics import check_trackers

# With no prompts and no limit given, the answer should come soon however large the target is.
_QUICK_PROMPTS, _QUICK_SECONDS = 8, 120
_UNRECORDED_NEW_TOKENS = 128


@warning_once()
def evaluate_drafter(
    drafter: str | PathLike[str],
    *,
    target: str | PathLike[str] | nn.Module | None = None,
    model: str | PathLike[str] | nn.Module | None = None,
    tokenizer: Any = None,
    data: Any = None,
    dataset: Any = None,
    limit: int | None = None,
    out: str | PathLike[str] | None = None,
    batch_size: int | None = None,
    turns: int | None = None,
    acceptance_only: bool = False,
    endpoint: str | None = None,
    shared_dir: str | PathLike[str] | None = None,
    baseline_endpoint: str | None = None,
    concurrency: Sequence[int] = (),
    engine: str | None = None,
    hardware: str | None = None,
    max_context: int | None = None,
    wandb: bool = False,
    **options: Any,
) -> Evaluation:
    """Measure acceptance and speedup, as `draftsmith eval` does.

    `target`, `model`, `tokenizer` and `options` are those of `Decoder.from_pretrained` and `Decoder.generate`. `data`,
    or `dataset`, is a file, a folder, a Hub id or a `datasets.Dataset`. Without it, the prompts are the drafter's
    held-out ones, or else the target writes some. `endpoint` is a server that runs the drafter, or a teacher that
    writes hidden states to `shared_dir`. With `max_context`, the prompts are also asked after earlier turns of up to
    that many tokens.
    """
    name, given, folder = drafter_name(drafter), Options.of(options), None if out is None else output_path(out)
    if any(number is not None and number < 1 for number in (batch_size, limit, turns)):
        raise DraftsmithError("The batch size, the limit and the turns must be at least 1.")
    if batch_size and batch_size > LARGEST_BATCH:
        raise DraftsmithError(f"The batch size can be {LARGEST_BATCH:,} at most.")
    if data is not None and dataset is not None:
        raise DraftsmithError("data= and dataset= mean the same. Give one of them.")
    if folder and (taken := [folder / file for file in (RESULTS, REPORT, BLIND_TEST) if (folder / file).exists()]):
        raise DraftsmithError(f"{taken[0]} holds other results. Choose another --out, or remove the file.")
    if shared_dir is not None and endpoint is None:
        raise DraftsmithError("--shared-dir is where a teacher writes hidden states. Name the teacher with --endpoint.")
    serving, servers = Serving(engine, hardware), Servers.named(endpoint, baseline_endpoint, concurrency)
    check_trackers(["wandb"] if wandb else [])

    data = dataset if data is None else data
    reader = None if data is None else reader_of(data)
    rows = read_rows(reader, limit) if reader else own_rows(name, None, limit)
    source = target_source(either(target, model), tokenizer, given.loading.trust_remote_code)
    opened = open_drafter(name, given.loading)
    measured = target_to_measure(source, opened, given.loading, has_server=endpoint is not None)
    pair = load_pair(measured, opened or name, given.speculation, given.loading, given.pair_config)
    if endpoint is not None and (pair.target.contrast or pair.target.ranks > 1):
        raise DraftsmithError("--endpoint compares ordinary decoding in one process. Leave out the other options.")
    if max_context is not None and not (pair.drafter and max_context >= SHORTEST_CONTEXT and not pair.target.contrast):
        raise DraftsmithError(f"--max-context measures a drafter, at a context of {SHORTEST_CONTEXT} tokens or more.")
    if engine and pair.folder:
        Design.of(pair.folder, pair.target).require(engine)
    batch_size = batch_size or (UNTIMED_BATCH_SIZE if acceptance_only or endpoint else 1)
    skipped = skipped_in_reading([reader] if reader else [])
    procedure = Procedure(
        batch_size, not acceptance_only, turns, serving=serving, skipped=skipped, max_context=max_context
    )
    if expectation := Expectation.read(pair.folder.path if pair.folder else None):
        procedure = replace(procedure, recorded=expectation.recorded)
    if endpoint is not None and (teacher := teacher_at(endpoint, shared_dir, pair)):
        with closing(teacher):
            if baseline_endpoint is not None:
                raise DraftsmithError("--endpoint is a teacher, and timing needs a server that runs the drafter.")
            procedure = replace(procedure, serving=replace(serving, engine=engine or USUAL_ENGINE))
            pair, procedure = replayed_on(teacher, pair, procedure)
            return _evaluate(pair, name, rows, limit, given.sampling, procedure, None, folder, wandb)
    return pair.target.lm.lead(
        lambda: _evaluate(pair, name, rows, limit, given.sampling, procedure, servers, folder, wandb)
    )


def _evaluate(
    pair: ModelPair,
    name: str,
    rows: list[Row],
    limit: int | None,
    options: dict[str, Any],
    procedure: Procedure,
    servers: Servers | None,
    folder: Path | None,
    wandb: bool,
) -> Evaluation:
    if folder:
        with writing(folder):
            folder.mkdir(parents=True, exist_ok=True)

    quick = not rows and limit is None
    rows = rows or self_written(pair, limit or _QUICK_PROMPTS, procedure.teacher)
    sampling = evaluation_sampling(pair, options)
    if procedure.max_context:
        teacher = procedure.teacher or LocalTeacher(pair.target)
        procedure = replace(procedure, by_context=by_context(pair, teacher, rows, sampling, procedure.max_context))
    if servers:
        # Ours then drafts as the engine did, for comparison.
        cases = Cases(pair.target, pair.chat, rows, sampling, 1)
        requests = [case.request for case in cases.pending]
        adapted = len(lineage(pair.target.identity.pinned)) > 1
        served = servers.measure(requests, adapted, _subject(pair, procedure.serving.hardware), pair.target.processor)
        length = served["num_speculative_tokens"]
        length = min(length, pair.drafter.max_depth or length) if pair.drafter else length
        pair = replace(pair, speculation=greedy_chain(length, lookup=not pair.drafter))
        if not pair.target.lm.has_layers:
            evaluation = counted_by_the_engine(pair, name, cases, served, procedure.skipped or {})
            return _published(
                replace(evaluation, recorded=procedure.recorded, by_context=procedure.by_context), None, folder, wandb
            )
        procedure = replace(procedure, timed=False, turns=1, served=served)
    elif quick:
        procedure = replace(procedure, deadline=time.monotonic() + _QUICK_SECONDS)
    return measure(pair, name, rows, sampling, procedure, folder, wandb)


def _subject(pair: ModelPair, hardware: str | None) -> Subject | None:
    if not (pair.folder and pair.drafter):
        return None
    target, device = pair.target, pair.target.lm.device
    cores = f" with {os.cpu_count()} CPUs" if device.type == "cpu" else ""
    local = usual_hardware(None, device, 1) or device_name(device) + cores
    roofline = Roofline.of(pair.folder, target.loaded_model or target.identity.pinned, target.loading.trust_remote_code)
    shape = DrafterShape.of(pair.folder.method, roofline)
    return Subject(target.identity.fingerprint, shape, hardware and hardware_name(hardware), local)


def measure(
    pair: ModelPair,
    name: str,
    rows: list[Row],
    sampling: Sampling,
    procedure: Procedure,
    folder: Path | None,
    wandb: bool,
) -> Evaluation:
    measured = run_trials(pair, rows, sampling, procedure)
    return _published(evaluation_of(measured, pair, name), measured.trial, folder, wandb)


def _published(evaluation: Evaluation, trial: Trial | None, folder: Path | None, wandb: bool) -> Evaluation:
    if folder:
        save_outputs(folder, evaluation, trial)
    if wandb:
        send_results("eval", dict(evaluation.settings), [evaluation.to_dict()], folder)
    return evaluation


def own_rows(drafter: str, data: Any, limit: int | None) -> list[Row]:
    """The given prompts, or else the drafter's held-out ones if it has any."""
    if data is not None:
        return read_rows(reader_of(data), limit)
    held_out = Path(drafter) / HELD_OUT
    return read_rows(Reader(Source(path=str(held_out))), limit) if held_out.is_file() else []


def read_rows(reader: Reader, limit: int | None) -> list[Row]:
    rows = evenly_spaced(reader, limit)
    reader.report()
    return rows


def recorded_sampling(folder: DrafterFolder | None) -> dict[str, Any]:
    """Greedy, unless the drafter's record of its traffic says otherwise."""
    defaults: dict[str, Any] = {"temperature": 0.0, "seed": 0, "max_new_tokens": _UNRECORDED_NEW_TOKENS}
    answers = folder.config.answers if folder and folder.config else None
    return defaults | (answers.model_dump(exclude_none=True) if answers else {})


def evaluation_sampling(pair: ModelPair, given: dict[str, Any]) -> Sampling:
    return Sampling.resolve(recorded_sampling(pair.folder) | given, pair.target.generation_config)


def self_written(pair: ModelPair, count: int, teacher: Teacher | None = None) -> list[Row]:
    if not (teacher or pair.target.lm.has_layers):
        raise DraftsmithError("The drafter has no held-out prompts. Give some with --data.")
    log(f"No --data was given, so the target writes {count} prompts.")
    target = pair.original()  # whose cache it is
    generator = DataGenerator(
        Store(teacher or LocalTeacher(target)), pair.chat, Sampling(seed=0), target.context_length or 2048
    )
    return invent_rows(generator, "evaluation", count, batch_size=count)
