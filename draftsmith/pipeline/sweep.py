"""The entry point of a sweep: many settings on the same prompts."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from os import PathLike, fspath
from pathlib import Path
from typing import Any

from draftsmith.data.rows import Row
from draftsmith.data.source import reader_of, skipped_in_reading
from draftsmith.decode.engine import Engine
from draftsmith.decode.model_pair import NGRAM, NONE, ModelPair, drafter_name, load_pair
from draftsmith.decode.sequence import Generation
from draftsmith.decode.stats import Stats
from draftsmith.decode.stopwatch import Stopwatch
from draftsmith.distill.teacher import LocalTeacher
from draftsmith.errors import DraftsmithError
from draftsmith.evaluate.cases import Cases
from draftsmith.evaluate.figures import counts, figures
from draftsmith.evaluate.grid import Cell, Sweep, cell_of, cells, measured_cells
from draftsmith.evaluate.machine import environment
from draftsmith.evaluate.measure import UNTIMED_BATCH_SIZE
from draftsmith.evaluate.paired import counts_of, paired
from draftsmith.evaluate.prediction.cost_model import LONGEST, CostModel
from draftsmith.evaluate.prediction.costs import step_costs
from draftsmith.evaluate.prediction.deployment import Serving
from draftsmith.evaluate.prediction.engine_chain import in_engine
from draftsmith.evaluate.replay import Recording, Replayer, can_replay, record
from draftsmith.evaluate.results import RESULTS, Evaluation
from draftsmith.evaluate.trial import PLAIN, Trial
from draftsmith.files import exclusive, output_path
from draftsmith.formats import USUAL_ENGINE
from draftsmith.formats.design import Design
from draftsmith.formats.folder import DrafterFolder
from draftsmith.formats.seen import seen_in_training
from draftsmith.models.loading.identity import digest
from draftsmith.models.loading.target import Target
from draftsmith.options import Options
from draftsmith.options.decoding import PairConfig, Sampling, without_none
from draftsmith.pipeline.evaluation import evaluation_sampling, read_rows, recorded_sampling
from draftsmith.progress import log, warn, warning_once
from draftsmith.report.page import write_sweep_report
from draftsmith.report.spreadsheet import write_csv
from draftsmith.report.tracking import send_results
from draftsmith.train.tracking.metrics import check_trackers

_KEPT = (
    *("prompts", "rounds", "drafted", "accepted", "tokens", "mean_accepted_length", "acceptance_rate"),
    *("conditional_acceptance", "cumulative_acceptance", "repetition", "intervals", "seconds"),
    *("tokens_per_second", "baseline_tokens_per_second", "speedup"),
)


def sweep_drafters(
    drafters: str | PathLike[str] | Sequence[str | PathLike[str]],
    *,
    data: Any,
    out: str | PathLike[str],
    target: str | PathLike[str] | None = None,
    limit: int | None = None,
    acceptance_only: bool = False,
    engine: str | None = None,
    hardware: str | None = None,
    wandb: bool = False,
    num_speculative_tokens: int | Sequence[int] = (),
    tree_size: int | Sequence[int] = (),
    temperature: float | Sequence[float] = (),
    top_p: float | Sequence[float] = (),
    batch_size: int | Sequence[int] = (),
    **options: Any,
) -> Sweep:
    """Try every combination of the listed values on the same prompts, as `draftsmith sweep` does.

    `data` and `options` are those of `evaluate_drafter`. Calling it again with the same `out` resumes. With an
    `engine` or `hardware`, nothing is timed, and each chain gets the speedup that is predicted there.
    """
    if not isinstance(target, str | PathLike | None):
        raise DraftsmithError("A sweep resumes by its target's name. Give a Hub id or a folder.")
    names = [drafter_name(drafter) for drafter in _listed(drafters)]
    folder, flags = output_path(out), without_none({"target": target and fspath(target), **options})
    temperatures = _listed(temperature) or [
        value for name in names for value in _own_temperatures(name, options, folder)
    ]
    grid = cells(names, *map(_listed, (num_speculative_tokens, tree_size, temperatures, top_p, batch_size)))
    serving = Serving(engine or USUAL_ENGINE, hardware) if engine or hardware else None
    if serving and (_listed(tree_size) or options.get("lookup") or {NONE, NGRAM} & set(names)):
        raise DraftsmithError("--engine and --hardware predict a drafter's chains. Leave out trees and lookup.")
    check_trackers(["wandb"] if wandb else [])
    sweep = run_sweep(grid, data, folder, limit, not (acceptance_only or serving), flags, serving)
    if wandb:
        send_results("sweep", sweep.fixed, sweep.results, folder)
    return sweep


def _own_temperatures(drafter: str, options: dict[str, Any], out: Path) -> list[float]:
    """Return the temperature that `eval` would use. A drafter that is gone keeps those at which `out` measured it."""
    trusted = bool(options.get("trust_remote_code"))
    try:
        folder = None if drafter in (NONE, NGRAM) else DrafterFolder.open(drafter, trusted)
    except DraftsmithError:
        if measured := [cell.temperature for cell in measured_cells(out) if cell.drafter == drafter]:
            return measured
        raise
    return [float(recorded_sampling(folder)["temperature"])]


def _listed(values: Any) -> list[Any]:
    return list(values) if isinstance(values, Iterable) and not isinstance(values, str) else [values]


@warning_once()
def run_sweep(
    grid: Sequence[Cell],
    data: Any,
    out: Path,
    limit: int | None,
    timed: bool,
    flags: dict[str, Any],
    serving: Serving | None = None,
) -> Sweep:
    """Measure the cells that `out` does not hold yet. Each is on the first turn of every row."""
    name, options = flags.get("target"), Options.of(flags | {"target": None})
    if options.pair_config != PairConfig() or options.loading.tensor_parallel_size > 1:
        raise DraftsmithError("A sweep runs ordinary decoding in one process. Use `eval` for the other options.")
    rows = read_rows(reader := reader_of(data), limit)
    flags = json.loads(json.dumps(flags))  # as they will be read back
    fixed = {"prompts": digest([row.to_json() for row in rows]), "acceptance_only": not timed, "flags": flags}
    fixed |= {"engine": serving.engine, "hardware": serving.hardware} if serving else {}
    Sweep.open(out, fixed)

    with exclusive(out / ".lock", out):
        sweep = Sweep.open(out, fixed)
        done = set(map(cell_of, sweep.results))
        if pending := [cell for cell in grid if cell not in done]:
            name = sweep.results[0]["target"] if sweep.results else name
            pairs = _load(list(dict.fromkeys(cell.drafter for cell in pending)), name, options)
            taps = sorted({tap for pair in pairs.values() for tap in _taps(pair)})
            bench = _Bench(rows, options.sampling, taps, serving)
            for drafter, pair in pairs.items():
                if serving and serving.engine and pair.folder:
                    Design.of(pair.folder, pair.target).require(serving.engine)
                cases = Cases(pair.target, pair.chat, rows, Sampling(), turns=1).pending
                if seen := seen_in_training(pair.folder, [case.request.prompt for case in cases]):
                    warn(f"{seen} of these {len(rows)} prompts were in the training data of {drafter}.")
            for number, cell in enumerate(pending, start=len(grid) - len(pending) + 1):
                if result := bench.measure(cell, pairs[cell.drafter], timed):
                    result |= _against_the_first(result, grid[0].drafter, sweep)
                    sweep.add(result | {"skipped": skipped_in_reading([reader]) | result["skipped"]})
                    write_csv(out / "sweep.csv", [_scalars(result) for result in sweep.results])
                    log(f"Setting {number} of {len(grid)}: {result['mean_accepted_length']:.2f} tokens per round.")
        if not sweep.results:
            raise DraftsmithError("No drafter can draft any of these lengths. Choose shorter ones.")
        write_sweep_report(sweep)
    return sweep


def _against_the_first(result: dict[str, Any], first: str, sweep: Sweep) -> dict[str, Any]:
    """Pair a later drafter's result with the first drafter's in the same setting, if both had the same answers."""
    setting = cell_of(result | {"drafter": first})
    earlier = next((found for found in sweep.results if cell_of(found) == setting), {})
    if earlier.get("answers") != result["answers"]:
        return {}
    return {"against_first": paired(earlier["by_prompt"], result["by_prompt"])}


def _scalars(result: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in result.items() if not (isinstance(value, list | dict) or key == "answers")}


def _load(drafters: Sequence[str], name: str | None, options: Options) -> dict[str, ModelPair]:
    """Load all drafters for one target, which is the named one, or else the first drafter's."""
    pairs, target = {}, None
    for drafter in drafters:
        pair = pairs[drafter] = load_pair(target or name, drafter, options.speculation, options.loading)
        target = target or pair.original()
    return pairs


def _taps(pair: ModelPair) -> tuple[int, ...]:
    return pair.drafter.taps if pair.drafter else ()


@dataclass
class _Bench:
    """Measures cells, and keeps the target's latest recording for the next one."""

    rows: Sequence[Row]
    options: dict[str, Any]
    taps: Sequence[int]
    serving: Serving | None
    _recorded: tuple[object, list[Recording]] = (None, [])
    _costs: dict[tuple[str, int], Mapping[str, Any]] = field(default_factory=dict)
    _passes: dict[object, float] = field(default_factory=dict)

    def measure(self, cell: Cell, pair: ModelPair, timed: bool) -> dict[str, Any] | None:
        target, drafter = pair.target, pair.drafter
        speculation = pair.speculation.model_copy(
            update=cell.model_dump(include={"num_speculative_tokens", "tree_size"})
        )
        lookup = speculation.uses_lookup(drafter is not None)
        if drafter and drafter.max_depth and not lookup and (cell.num_speculative_tokens or 0) > drafter.max_depth:
            warn(f"{cell.drafter} cannot draft {cell.num_speculative_tokens} tokens ahead, so that is left out.")
            return None
        given = self.options | without_none({"temperature": cell.temperature, "top_p": cell.top_p})
        sampling, slots = evaluation_sampling(pair, given), min(cell.batch_size, len(self.rows))
        cases, plain, predicted = Cases(target, pair.chat, self.rows, sampling, turns=1), None, None
        in_its_engine: dict[str, Any] = {}
        if self.serving and (length := cell.num_speculative_tokens):
            at_load, recordings = replace(self.serving, batch_size=cell.batch_size), self._recordings(target, cases)
            answers, in_its_engine = in_engine(pair, at_load, recordings, length)
        elif timed:
            engines = {
                PLAIN: Engine(target, slots=slots),
                "cell": replace(pair, speculation=speculation).engine(slots),
            }
            (trial := Trial(engines)).run(cases, slots)
            plain, answers = trial.answers[PLAIN], trial.answers["cell"]
        else:
            if can_replay(speculation, sampling, drafter is not None):
                answers = Replayer(target, drafter, speculation, slots).replay(self._recordings(target, cases))
            else:
                answers = Engine(target, drafter, speculation, slots).run([case.request for case in cases.pending])
            predicted = self._predicted_speedup(pair, cell, answers, slots)
        found = figures(range(len(answers)), answers, plain)
        known: dict[str, Any] = {
            "target": target.identity.id,
            "lookup": lookup,
            "predicted_speedup": predicted,
            **in_its_engine,
        }
        known |= {
            "by_prompt": list(map(list, counts_of(answers))),
            "answers": digest([answer.tokens for answer in answers]),
        }
        return cell.model_dump() | known | {key: found[key] for key in _KEPT} | {"skipped": cases.skipped}

    def _recordings(self, target: Target, cases: Cases) -> list[Recording]:
        requests = [case.request for case in cases.pending]
        if self._recorded[0] != (key := (id(target), requests)):
            self._recorded = key, record(LocalTeacher(target), requests, self.taps, UNTIMED_BATCH_SIZE)
        return self._recorded[1]

    def _predicted_speedup(
        self, pair: ModelPair, cell: Cell, answers: Sequence[Generation], slots: int
    ) -> float | None:
        """A drafter's chain has the costs that `export` goes by. Other drafts are timed here."""
        total, target = sum((answer.stats for answer in answers), Stats()), pair.target
        if not total.rounds:
            return None
        typical, length = (
            sorted((answer.tokens for answer in answers), key=len)[len(answers) // 2],
            cell.num_speculative_tokens,
        )
        if pair.drafter and length and length <= LONGEST and not pair.speculation.lookup:
            if (key := (cell.drafter, slots)) not in self._costs:
                self._costs[key] = _own_costs(pair, slots) or step_costs(target, pair.drafter, typical, slots)
            model = CostModel.of(counts(total) | {"longest": length}, self._costs[key])
            return total.mean_accepted_length / model.cost(length)

        size = 1 + round(total.drafted / total.rounds)
        if (id(target), slots, size) not in self._passes:
            stopwatch = Stopwatch(target, None, typical, slots, size)
            one, many = stopwatch.medians([stopwatch.verify(0), stopwatch.verify(size - 1)])
            self._passes.setdefault((id(target), slots), one)
            self._passes[id(target), slots, size] = many / one
        drafting = total.draft_seconds * slots / self._passes[id(target), slots]
        return total.tokens / (drafting + total.rounds * self._passes[id(target), slots, size])


def _own_costs(pair: ModelPair, slots: int) -> Mapping[str, Any] | None:
    """Return the costs in the drafter's own results, if they were timed as they would be now."""
    folder = pair.folder
    if not (folder and folder.config and folder.path and (folder.path / RESULTS).is_file()):
        return None
    results = Evaluation.load(folder.path)
    same = results.environment == environment(pair.target, results.environment.get("execution", ""))
    return results.costs if same and results.settings["batch_size"] == slots else None
