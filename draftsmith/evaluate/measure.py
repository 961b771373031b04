"""One evaluation: which ways of decoding are compared, and what is reported of them."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

from draftsmith.data.images.tokens import has_images
from draftsmith.data.rows import Row
from draftsmith.decode.engine import Engine
from draftsmith.decode.model_pair import ModelPair
from draftsmith.distill.teacher import LocalTeacher, Teacher, Writer
from draftsmith.errors import DraftsmithError
from draftsmith.evaluate.cases import Case, Cases
from draftsmith.evaluate.figures import FEWEST_PROMPTS, figures
from draftsmith.evaluate.headline import chain_figures, headline
from draftsmith.evaluate.machine import environment, peak_memory
from draftsmith.evaluate.prediction.costs import step_costs
from draftsmith.evaluate.prediction.deployment import Predictor, Serving, why_no_prediction
from draftsmith.evaluate.quality import coloured, drift, first_divergence, perplexity
from draftsmith.evaluate.replay import Replayer, can_replay, chain_length, greedy_chain
from draftsmith.evaluate.result_parts import ByContext, Recorded
from draftsmith.evaluate.results import Evaluation
from draftsmith.evaluate.sampled_drafts import SampledReplayer
from draftsmith.evaluate.trial import CHAIN, CHAINS, PLAIN, SAMPLED, Trial
from draftsmith.formats.seen import seen_in_training
from draftsmith.options.decoding import Sampling, Speculation
from draftsmith.progress import warn

UNTIMED_BATCH_SIZE = 24
_UNTIMED_TREE = 7
_SAMPLES = 3
_CONTEXT_LENGTHS = 128, 512, 2048, 8192, 32768
_ACCEPTANCE_SHARE = 0.35  # of the time until a deadline, in which the target writes the answers to replay
_TIMED_PROMPTS, _FEWEST_TIMED_TOKENS = 10, 12  # what the rest is divided for
_DECODINGS = 4.5  # plain decoding and the three proposers cost about this many plain steps for each token


@dataclass(frozen=True)
class Procedure:
    """How to measure."""

    batch_size: int = 1
    timed: bool = True
    turns: int | None = None  # of each conversation, at most
    deadline: float | None = None  # on the monotonic clock
    served: dict[str, Any] | None = None  # what an engine counted on the same prompts
    training: dict[str, Any] | None = None  # what the run that is measured says of itself
    serving: Serving = Serving()  # noqa: RUF009  # it is frozen
    skipped: dict[str, Any] | None = None  # the rows that were left out before it, as in results
    teacher: Teacher | None = None  # It writes the answers in place of our decoder.
    max_context: int | None = None  # Acceptance is also measured by context, up to this length.
    by_context: ByContext | None = None  # those figures
    recorded: Recorded | None = None  # what the drafter achieved in training


@dataclass(frozen=True)
class Measured:
    """The trials, with the settings that the main one came to have."""

    trial: Trial
    chains: Trial  # the one that replayed the drafter's chain
    costs: dict[str, Any] | None
    sampling: Sampling
    procedure: Procedure


def replayed_on(teacher: Teacher, pair: ModelPair, procedure: Procedure) -> tuple[ModelPair, Procedure]:
    """Return how to measure on a remote teacher's answers. Without a fixed draft, it is the chain that engines run."""
    speculation, drafter = pair.speculation, pair.drafter
    if not (drafter or speculation.lookup):
        raise DraftsmithError("A teacher's answers are there to be replayed with a drafter. Name one.")
    if not speculation.tree_size:
        length = speculation.num_speculative_tokens or (chain_length(drafter) if drafter else _UNTIMED_TREE)
        speculation = greedy_chain(length, lookup=bool(speculation.lookup))
    batch_size = max(procedure.batch_size, UNTIMED_BATCH_SIZE)
    procedure = replace(procedure, timed=False, batch_size=batch_size, teacher=teacher)
    return replace(pair, target=teacher.target, speculation=speculation), procedure


def run_trials(pair: ModelPair, rows: Sequence[Row], sampling: Sampling, procedure: Procedure) -> Measured:
    if procedure.deadline and procedure.timed and pair.drafter:
        return _acceptance_first(pair, rows, sampling, procedure, procedure.deadline)
    trial = _trial(pair, rows, sampling, procedure, with_chain=True)
    if not trial.cases:  # the deadline came first
        return run_trials(pair, rows[:1], sampling, replace(procedure, deadline=None))
    speculates = procedure.timed and asked_for(trial) != PLAIN
    costs = _costs(trial, pair, min(procedure.batch_size, len(rows))) if speculates else None
    return Measured(trial, trial, costs, sampling, procedure)


def _acceptance_first(
    pair: ModelPair, rows: Sequence[Row], sampling: Sampling, procedure: Procedure, end: float
) -> Measured:
    """Acceptance needs no quiet machine and comes from a batch. Timing gets what is left, with shorter answers."""
    assert pair.drafter is not None
    share = time.monotonic() + _ACCEPTANCE_SHARE * (end - time.monotonic())
    untimed = replace(procedure, batch_size=UNTIMED_BATCH_SIZE, timed=False, deadline=share)
    alone = replace(pair, speculation=greedy_chain(chain_length(pair.drafter)))
    chains = _trial(alone, rows, sampling, untimed, with_chain=True)
    costs = _costs(chains, pair, min(procedure.batch_size, len(rows))) if time.monotonic() < end else None

    prefills = 4 * fmean(answer.stats.prefill_seconds for answer in chains.answers[PLAIN])
    spare = (end - time.monotonic()) / min(_TIMED_PROMPTS, len(rows)) - prefills
    if costs and (tokens := int(spare / (_DECODINGS * costs["plain_step_seconds"]))) >= _FEWEST_TIMED_TOKENS // 2:
        length = min(sampling.max_new_tokens, max(_FEWEST_TIMED_TOKENS, tokens))
        shorter = sampling.model_copy(update={"max_new_tokens": length})
        turns = procedure.turns if tokens > 2 * length else 1  # more prompts tell more than more turns do
        trial = _trial(pair, rows, shorter, replace(procedure, turns=turns), with_chain=False)
        if len({case.row for case in trial.cases}) >= min(FEWEST_PROMPTS, len(rows)):
            return Measured(trial, chains, costs, shorter, procedure)
    warn("There was too little time to measure a speedup with an interval. `draftsmith eval` takes the time for it.")
    longest = max(len(answer.new_tokens) for answer in chains.answers[PLAIN])
    shorter = sampling.model_copy(update={"max_new_tokens": longest})
    return Measured(chains, chains, costs, shorter, replace(procedure, timed=False))


def _trial(pair: ModelPair, rows: Sequence[Row], sampling: Sampling, procedure: Procedure, with_chain: bool) -> Trial:
    slots = min(procedure.batch_size, len(rows))
    # A timed baseline does nothing but decode, so the features are those that the drafter needed anyway.
    recorder = "drafter" if pair.drafter and procedure.timed else PLAIN
    trial = Trial(_engines(pair, sampling, procedure, slots, with_chain), recorder)
    trial.run(Cases(pair.target, pair.chat, rows, sampling, procedure.turns), slots, procedure.deadline)
    return trial


def _engines(
    pair: ModelPair, sampling: Sampling, procedure: Procedure, slots: int, with_chain: bool
) -> dict[str, Writer]:
    target, drafter = pair.target, pair.drafter
    teacher = procedure.teacher or LocalTeacher(target)
    engines = {PLAIN: teacher.writer(slots, drafter.taps if drafter and not procedure.timed else ())}
    for name, speculation in _proposers(pair, procedure.timed).items():
        own = None if name == "lookup" else drafter
        replays = not procedure.timed and can_replay(speculation, sampling, own is not None)
        engines[name] = (Replayer if replays else Engine)(target, own, speculation, slots)
    if drafter and with_chain:
        chain, alone = greedy_chain(chain_length(drafter)), engines["drafter"]
        is_chain = isinstance(alone, Replayer) and alone.speculation == chain
        engines[CHAIN] = alone if is_chain else Replayer(target, drafter, chain, slots)
        if not (sampling.greedy or target.contrast):
            served = procedure.served and pair.speculation.num_speculative_tokens
            engines[SAMPLED] = SampledReplayer(target, drafter, served or chain_length(drafter), slots)
    return engines


def asked_for(trial: Trial) -> str:
    """Return the name of the engine that has the user's own settings."""
    return [name for name in trial.setups if name not in CHAINS][-1]


def evaluation_of(measured: Measured, pair: ModelPair, name: str) -> Evaluation:
    results, serving, target = _results(measured, pair, name), measured.procedure.serving, pair.target
    if not (serving.engine or serving.hardware):
        return results
    if reason := why_no_prediction(results):
        return replace(results, no_prediction=reason)
    predictor = Predictor.of(results, pair.folder, serving, target.loading.trust_remote_code, target.loaded_model)
    if not predictor.has_costs():
        reason = "no round was timed. `eval --endpoint` measures the engine's costs, and --hardware estimates a GPU's"
        return replace(results, no_prediction=reason)
    return replace(results, deployment=predictor.deployment())


def _results(measured: Measured, pair: ModelPair, name: str) -> Evaluation:
    trial, sampling, procedure = measured.trial, measured.sampling, measured.procedure
    cases, target, chosen = trial.cases, pair.target, asked_for(trial)
    plain, answers, asked = trial.answers[PLAIN], trial.answers[chosen], trial.setups[chosen]
    everything, memory = range(len(cases)), peak_memory(target)

    def summary(engine: str, indices: Sequence[int]) -> dict[str, Any]:
        baseline = [plain[at] for at in indices] if procedure.timed else None
        return figures([cases[at].row for at in indices], [trial.answers[engine][at] for at in indices], baseline)

    def grouped(key: Callable[[Case], str], order: Sequence[int], engine: str = chosen) -> dict[str, dict[str, Any]]:
        labels = dict.fromkeys(key(cases[at]) for at in order)
        return {label: summary(engine, [at for at in order if key(cases[at]) == label]) for label in labels}

    compared = sampling.greedy and not asked.replayed
    divergences = [
        {"prompt": case.row, "turn": case.turn, **found}
        for case, *both in zip(cases, plain, answers, strict=True)
        if compared and (found := first_divergence(target, *both))
    ]
    first_turns = [case.request for case in cases if case.turn == 0]
    seen = seen_in_training(pair.folder, [request.prompt for request in first_turns])
    if seen:
        warn(f"{seen} of these {len(first_turns)} prompts were in the drafter's training data, which flatters it.")
    adapted = pair.folder and pair.folder.adapter
    contrast, shows_images = target.contrast, any(has_images(case.request.prompt) for case in cases)
    values: dict[str, Any] = dict(
        target=target.identity.id,
        target_fingerprint=target.identity.fingerprint,
        drafter=name,
        settings=sampling.model_dump(mode="json")
        | asked.speculation.model_dump()
        | {"lookup": asked.lookup, "batch_size": procedure.batch_size, "acceptance_only": not procedure.timed}
        | ({"contrastive_alpha": contrast.alpha, "contrastive_beta": contrast.beta} if contrast else {}),
        environment=environment(target, asked.execution),
        **summary(chosen, everything),
        identical=len(first_turns) - len({found["prompt"] for found in divergences}) if compared else None,
        divergences=divergences,
        by_category=grouped(lambda case: case.category, everything),
        by_context_length=grouped(context_label, sorted(everything, key=lambda at: len(cases[at].request.prompt))),
        by_images=grouped(images_label, everything, "drafter" if pair.drafter else chosen) if shows_images else None,
        by_proposer={engine: summary(engine, everything) for engine in trial.setups if engine not in (PLAIN, *CHAINS)},
        chain=chain_figures(measured.chains, range(len(measured.chains.cases))),
        headline=headline(trial, procedure.timed, measured.chains),
        costs=measured.costs,
        served=procedure.served,
        recorded=procedure.recorded,
        by_context=procedure.by_context,
        training=procedure.training,
        skipped=(procedure.skipped or {}) | trial.skipped,
        peak_memory_bytes=memory,
        seen_in_training=seen,
        perplexity=None
        if sampling.greedy or not procedure.timed
        else {"plain": perplexity(target, plain), "speculative": perplexity(target, answers)},
        drift=drift(pair.original(), target, first_turns, procedure.batch_size) if adapted else None,
        samples=[
            {"prompt": cases[at].question, "answer": coloured(answers[at])}
            for at in everything[:: max(1, len(cases) // _SAMPLES)][:_SAMPLES]
        ],
    )
    return Evaluation(**values)


def _proposers(pair: ModelPair, timed: bool) -> dict[str, Speculation]:
    """Last comes what was asked for. Drafter and lookup also run alone, to share the credit."""
    drafter, speculation = pair.drafter, pair.speculation
    if speculation.adapts and not timed:  # the controller has no times to go by
        speculation = speculation.model_copy(update={"tree_size": _UNTIMED_TREE})
    lookup, proposers = speculation.uses_lookup(drafter is not None), {}
    if drafter:
        alone: dict[str, Any] = {"lookup": False}
        if speculation.num_speculative_tokens and lookup and drafter.max_depth:
            alone["num_speculative_tokens"] = min(speculation.num_speculative_tokens, drafter.max_depth)
        proposers["drafter"] = speculation.model_copy(update=alone)
    if lookup:
        proposers["lookup"] = speculation
    if drafter and lookup:
        proposers["both"] = speculation
    return proposers


def images_label(case: Case) -> str:
    return "with images" if has_images(case.request.prompt) else "without images"


def context_label(case: Case) -> str:
    length = len(case.request.prompt)
    return next((f"up to {most:,}" for most in _CONTEXT_LENGTHS if length <= most), f"over {_CONTEXT_LENGTHS[-1]:,}")


def _costs(trial: Trial, pair: ModelPair, slots: int) -> dict[str, Any]:
    plain = trial.answers[PLAIN]
    typical = sorted(plain, key=lambda answer: len(answer.tokens))[len(plain) // 2]
    return step_costs(pair.target, pair.drafter, typical.tokens, slots)
