"""One evaluation: which ways of decoding are compared, and what is reported of them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from draftsmith.data.rows import Row
from draftsmith.decode.engine import Engine
from draftsmith.decode.pairing import Pairing
from draftsmith.decode.settings import Sampling, Speculation
from draftsmith.decode.stats import Stats
from draftsmith.decode.stopwatch import Stopwatch
from draftsmith.evaluate.cases import Case, Cases
from draftsmith.evaluate.figures import counts, figures
from draftsmith.evaluate.machine import environment, peak_memory
from draftsmith.evaluate.quality import coloured, drift, first_divergence, perplexity
from draftsmith.evaluate.replay import Replayer, can_replay, greedy_chain
from draftsmith.evaluate.results import Evaluation
from draftsmith.evaluate.trial import PLAIN, Trial
from draftsmith.formats.seen import seen_in_training
from draftsmith.heads.base import Drafter
from draftsmith.models.loading import Target
from draftsmith.progress import warn

_CHAIN, _CHAIN_LENGTH = "chain", 4
_LONGEST_CHAIN = 8
_UNTIMED_TREE = 7
_SAMPLES = 3
_CONTEXT_LENGTHS = 128, 512, 2048, 8192, 32768


@dataclass(frozen=True)
class Method:
    """How to measure."""

    batch_size: int = 1
    timed: bool = True
    turns: int | None = None  # of each conversation, at most
    deadline: float | None = None  # on the monotonic clock
    served: dict[str, Any] | None = None  # what an engine counted on the same prompts
    training: dict[str, Any] | None = None  # what the run that is measured says of itself


def run_trial(pairing: Pairing, rows: Sequence[Row], sampling: Sampling, method: Method) -> Trial:
    target, drafter, slots = pairing.target, pairing.drafter, min(method.batch_size, len(rows))
    engines = {PLAIN: Engine(target, slots=slots, taps=drafter.taps if drafter and not method.timed else ())}
    for name, speculation in _proposers(pairing, method.timed).items():
        own = None if name == "lookup" else drafter
        replays = not method.timed and can_replay(speculation, sampling, own is not None)
        engines[name] = (Replayer if replays else Engine)(target, own, speculation, slots)
    if drafter:
        length = min(_CHAIN_LENGTH, drafter.max_depth or _CHAIN_LENGTH)
        engines[_CHAIN] = Replayer(target, drafter, greedy_chain(length), slots)
    # A timed baseline does nothing but decode, so the features are those that the drafter needed anyway.
    trial = Trial(engines, "drafter" if drafter and method.timed else PLAIN)
    trial.run(Cases(target, pairing.chat, rows, sampling, method.turns), slots, method.deadline)
    return trial


def asked_for(trial: Trial) -> str:
    """The engine with the user's own settings."""
    return [name for name in trial.engines if name != _CHAIN][-1]


def evaluation_of(trial: Trial, pairing: Pairing, name: str, sampling: Sampling, method: Method) -> Evaluation:
    cases, target, chosen = trial.cases, pairing.target, asked_for(trial)
    plain, answers, asked = trial.answers[PLAIN], trial.answers[chosen], trial.engines[chosen]
    everything, memory = range(len(cases)), peak_memory(target)

    def summary(engine: str, indices: Sequence[int]) -> dict[str, Any]:
        baseline = [plain[at] for at in indices] if method.timed else None
        return figures([cases[at].row for at in indices], [trial.answers[engine][at] for at in indices], baseline)

    def grouped(key: Callable[[Case], str], order: Sequence[int]) -> dict[str, dict[str, Any]]:
        labels = dict.fromkeys(key(cases[at]) for at in order)
        return {label: summary(chosen, [at for at in order if key(cases[at]) == label]) for label in labels}

    compared = sampling.greedy and not isinstance(trial.engines[chosen], Replayer)
    divergences = [
        {"prompt": case.row, "turn": case.turn, **found}
        for case, *pair in zip(cases, plain, answers, strict=True)
        if compared and (found := first_divergence(target, *pair))
    ]
    first_turns = [case.request for case in cases if case.turn == 0]
    seen = seen_in_training(pairing.folder, [request.prompt for request in first_turns])
    if seen:
        warn(f"{seen} of these {len(first_turns)} prompts were in the drafter's training data, which flatters it.")
    adapted = pairing.folder and pairing.folder.adapter
    return Evaluation(
        target=target.identity.id,
        drafter=name,
        settings=sampling.model_dump(mode="json")
        | asked.speculation.model_dump()
        | {"lookup": asked.limits.lookup, "batch_size": method.batch_size, "acceptance_only": not method.timed}
        | ({"contrastive_alpha": each.alpha, "contrastive_beta": each.beta} if (each := target.contrast) else {}),
        environment=environment(target, asked.execution),
        **summary(chosen, everything),
        identical=len(first_turns) - len({each["prompt"] for each in divergences}) if compared else None,
        divergences=divergences,
        by_category=grouped(lambda case: case.category, everything),
        by_context_length=grouped(_context_length, sorted(everything, key=lambda at: len(cases[at].request.prompt))),
        by_proposer={engine: summary(engine, everything) for engine in trial.engines if engine not in (PLAIN, _CHAIN)},
        chain=_chain(trial),
        costs=_costs(trial) if method.timed and chosen != PLAIN else None,
        served=method.served,
        training=method.training,
        peak_memory_bytes=memory,
        seen_in_training=seen,
        perplexity=None
        if sampling.greedy or not method.timed
        else {"plain": perplexity(target, plain), "speculative": perplexity(target, answers)},
        drift=drift(pairing.original(), target, first_turns, method.batch_size) if adapted else None,
        samples=[
            {"prompt": cases[at].question, "answer": coloured(answers[at])}
            for at in everything[:: max(1, len(cases) // _SAMPLES)][:_SAMPLES]
        ],
    )


def _proposers(pairing: Pairing, timed: bool) -> dict[str, Speculation]:
    """Last comes what was asked for. Drafter and lookup also run alone, to share the credit."""
    drafter, speculation = pairing.drafter, pairing.speculation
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


def _context_length(case: Case) -> str:
    length = len(case.request.prompt)
    return next((f"up to {most:,}" for most in _CONTEXT_LENGTHS if length <= most), f"over {_CONTEXT_LENGTHS[-1]:,}")


def _chain(trial: Trial) -> dict[str, Any] | None:
    if _CHAIN not in trial.engines:
        return None
    engine = trial.engines[_CHAIN]
    assert engine.drafter is not None
    total = sum((each.stats for each in trial.answers[_CHAIN]), Stats())
    return {"length": engine.speculation.tree_size, "longest": engine.drafter.max_depth, **counts(total)}


def _costs(trial: Trial) -> dict[str, Any]:
    engine, plain = trial.engines[asked_for(trial)], trial.answers[PLAIN]
    typical = sorted(plain, key=lambda each: len(each.tokens))[len(plain) // 2]
    return step_costs(engine.target, engine.drafter, typical.tokens, engine.slots)


def step_costs(target: Target, drafter: Drafter | None, context: Sequence[int], sequences: int) -> dict[str, Any]:
    """The cost model's inputs, in plain steps."""
    stopwatch = Stopwatch(target, drafter, context, sequences, _LONGEST_CHAIN)
    depth = min(_CHAIN_LENGTH, stopwatch.engine.limits.depth)
    *passes, first, deepest = stopwatch.medians(
        [*map(stopwatch.verify, range(_LONGEST_CHAIN + 1)), stopwatch.draft(1), stopwatch.draft(max(1, depth))]
    )
    further = max(0.0, deepest - first) / (depth - 1) if depth > 1 else 0.0
    return {
        "plain_step_seconds": passes[0],
        "verify": [seconds / passes[0] for seconds in passes],
        "first_draft_step": first / passes[0],
        "further_draft_step": further / passes[0],
    }
