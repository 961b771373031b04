"""The entry point of estimating: what a chain of each length would gain."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from os import PathLike, fspath
from pathlib import Path

from draftsmith.errors import DraftsmithError
from draftsmith.evaluate.prediction.cost_model import CostModel
from draftsmith.evaluate.prediction.deployment import CONCURRENCIES, USUAL_CONTEXT, USUAL_GPU, Predictor, Serving
from draftsmith.evaluate.prediction.engine_costs import stored_costs
from draftsmith.evaluate.result_parts import Deployment
from draftsmith.evaluate.results import Evaluation
from draftsmith.formats import USUAL_ENGINE
from draftsmith.formats.engines.base import checked_file_type, engines_with_file_types
from draftsmith.formats.folder import CONFIG, DrafterFolder
from draftsmith.pipeline.prospects import Prospects
from draftsmith.progress import warn

_USUAL_ACCEPTANCE = 0.7


@dataclass(frozen=True)
class Estimate:
    """Predictions for fixed chains, as serving engines draft them."""

    _model: CostModel = field(repr=False)
    measured: Evaluation | None = field(default=None, repr=False)  # the results that it was made from
    deployment: Deployment | None = None  # the best chain at each concurrency, as in results.json
    # These two are set for a target that has no drafter yet. The estimates are by method, and then by concurrency.
    by_method: dict[str, dict[int, "Estimate"]] = field(default_factory=dict, repr=False)
    basis: str | None = None

    @property
    def speedups(self) -> dict[int, float]:
        """The speedups over plain decoding, by the length of the chain."""
        return {length: self.speedup(length) for length in self._model.lengths}

    @property
    def best_length(self) -> int:
        return self._model.best_length()

    @property
    def min_probability(self) -> float:
        """The probability below which the engine should stop a draft, or 0 for whole chains."""
        return self._model.min_probability

    @property
    def break_even(self) -> float | None:
        """The acceptance at which speculation begins to pay, or None if it never does at these costs."""
        return self._model.break_even()

    def speedup(self, length: int | None = None) -> float:
        """The speedup of a chain of this length, or else of the best one."""
        return 1 / self._model.time_per_token(length or self.best_length)

    def mean_accepted_length(self, length: int | None = None) -> float:
        return self._model.tokens(length or self.best_length)

    def at_acceptance(self, acceptance: float) -> "Estimate":
        """The same costs, for a drafter of which each token is accepted with this chance."""
        return Estimate(self._model.at_acceptance(acceptance))


def estimate_speedup(
    results: str | PathLike[str] | Evaluation | None = None,
    *,
    acceptance: float | None = None,
    cost_ratio: float | None = None,
    verify_cost: Sequence[float] = (),
    hardware: str | None = None,
    batch_size: int | None = None,
    trust_remote_code: bool = False,
    engine: str | None = None,
    file_type: str | None = None,
    target: str | PathLike[str] | None = None,
    context: int | None = None,
) -> Estimate:
    """Predict the speedup of a chain of each length, as `draftsmith estimate` does.

    `results` is an evaluation, a results.json or its folder. `acceptance`, `cost_ratio` (one drafting step) and
    `verify_cost` (passes over 1, 2, 3, ... tokens) replace what it measured. Costs are in steps of the target.
    Where `eval --endpoint` has measured them in the `engine` for this target and `file_type`, those are used.

    With a `target` in place of results, `by_method` has an estimate for each method and load, with sequences of
    `context` tokens. The estimate itself is the first of those. Its `acceptance` is assumed, and is 0.7 by default.
    """
    if not (
        0 <= (acceptance or 0) <= 1 and 0 <= (cost_ratio or 0) < math.inf and all(0 < v < math.inf for v in verify_cost)
    ):
        raise DraftsmithError(
            "--acceptance lies between 0 and 1, --cost-ratio is at least 0, and --verify-cost above 0."
        )
    if target is not None:
        if results or cost_ratio is not None or verify_cost or file_type:
            raise DraftsmithError("--target works out the costs from its config. Leave out results and other costs.")
        return _before_training(fspath(target), Serving(engine, hardware, batch_size), context, acceptance)
    if context is not None:
        raise DraftsmithError("--context goes with --target. A drafter's results record their own.")
    if not results and (acceptance is None or cost_ratio is None):
        raise DraftsmithError("Give both --acceptance and --cost-ratio, or a results.json, or --target.")
    serving = Serving(engine or (engines_with_file_types()[0].name if file_type else None), hardware, batch_size)
    serving = replace(serving, file_type=checked_file_type(serving.engine, file_type or None, "--file-type"))
    if serving != Serving() and not results:
        raise DraftsmithError(
            "--hardware and --batch-size need a drafter's shape, as --engine does. Give its folder or results.json."
        )
    model, measured, deployment = CostModel([], 0, 0), None, None
    if results:
        measured, drafter = _with_its_drafter(results)
        predictor = _predictor(measured, drafter, serving, trust_remote_code)
        model = predictor.model(batch_size)
        deployment = predictor.deployment(batch_size) if predictor.hardware or predictor.engine else None
    model = model if acceptance is None else model.at_acceptance(acceptance)
    if cost_ratio is not None:
        model = replace(model, first_step=cost_ratio, further_step=cost_ratio, catch_up=0.0)
    return Estimate(replace(model, verify=list(verify_cost) or model.verify), measured, deployment)


def _before_training(target: str, serving: Serving, context: int | None, acceptance: float | None) -> Estimate:
    if context is not None and context < 1:
        raise DraftsmithError("--context is the usual length of a sequence, and must be at least 1.")
    prospects = Prospects.of(target, serving.engine or USUAL_ENGINE, serving.hardware or USUAL_GPU)
    loads, context = dict.fromkeys([serving.batch_size or 1, *CONCURRENCIES]), context or USUAL_CONTEXT
    acceptance = _USUAL_ACCEPTANCE if acceptance is None else acceptance
    by_method = {
        method: {load: Estimate(prospects.model(method, load, context, acceptance)) for load in loads}
        for method in prospects.heads
    }
    basis = f"the roofline of {prospects.machine.name}, with sequences of {context:,} tokens"
    return replace(next(iter(by_method.values()))[serving.batch_size or 1], by_method=by_method, basis=basis)


def _predictor(measured: Evaluation, drafter: str, serving: Serving, trust_remote_code: bool) -> Predictor:
    """Without an engine it is that of the results, or else the one that was last measured for their target."""
    recorded = (part.get("engine") for part in (measured.deployment, measured.served) if part)
    engine = serving.engine or next(filter(None, recorded), None)
    if not engine and (stored := stored_costs(measured.target_fingerprint, None, serving.hardware)):
        engine = stored[0].engine
    serving, folder = replace(serving, engine=engine), None
    if measured.chain and (serving.hardware or serving.engine or measured.deployment):
        try:
            folder = DrafterFolder.open(drafter, trust_remote_code)
        except DraftsmithError as reason:
            if serving.hardware or measured.deployment or not measured.costs:
                raise
            warn(f"The engine's own costs are left out, since they go by the drafter's shape: {reason}")
    predictor = Predictor.of(measured, folder, serving, trust_remote_code)
    if serving.file_type and not predictor.stored:
        raise DraftsmithError(
            f"No costs were measured with a {serving.file_type} file of this target. Serve one with a drafter, and run "
            "`draftsmith eval --endpoint`."
        )
    return predictor


def _with_its_drafter(results: str | PathLike[str] | Evaluation) -> tuple[Evaluation, str]:
    if isinstance(results, Evaluation):
        return results, results.drafter
    measured, path = Evaluation.load(fspath(results)), Path(results)
    beside = path if path.is_dir() else path.parent  # a run may have been moved
    return measured, fspath(beside) if (beside / CONFIG).is_file() else measured.drafter
