"""An evaluation's answer in plain sentences, for the terminal and the report alike."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from draftsmith.data.counts import listed
from draftsmith.evaluate.comparison import Comparison
from draftsmith.evaluate.figures import FEWEST_PROMPTS
from draftsmith.evaluate.prediction.engine_costs import EngineCosts, engine_title, why_no_drafter_helps
from draftsmith.evaluate.prediction.loads import when_to_stop
from draftsmith.evaluate.results import Evaluation
from draftsmith.options.decoding import PRESETS
from draftsmith.progress import with_interval

PROPOSERS = {"drafter": "drafter alone", "lookup": "lookup alone", "both": "drafter + lookup"}
_ROUNDING = 2  # times the noise that was seen, which is the largest of only a few dozen tokens


def verdict(results: Evaluation) -> str:
    if served := results.served:
        theirs = (
            f"{engine_title(served.get('engine'), 'The engine')} makes {served['mean_accepted_length']:.2f} tokens "
            f"per round with a chain of {served['num_speculative_tokens']}, in {served['rounds']:,} rounds."
        )
        if served.get("alone"):
            return theirs
        if sampled := results.chain and results.chain.get("sampled"):
            ours = with_interval(sampled["mean_accepted_length"], sampled["intervals"]["mean_accepted_length"])
            return (
                f"{theirs} On other answers, Draftsmith predicts {ours} if it samples its drafts, and "
                f"{results.mean_accepted_length:.2f} if it drafts greedily."
            )
        return (
            f"{theirs} Draftsmith's decoder makes {results.mean_accepted_length:.2f}, in {results.rounds:,}."
            + " The engine stops a draft where the drafter is unsure, and so makes fewer."
            * served.get("stops_early", 0)
        )
    return prediction(results.deployment) if results.deployment else _measured(results)


def prediction(deployment: Mapping[str, Any]) -> str:
    first = deployment["by_concurrency"][0]
    load = "one request" if first["batch_size"] == 1 else f"{first['batch_size']} requests"
    stops = f" that stops below a probability of {p:g}" if (p := first.get("min_probability")) else ""
    stops += " with sampled drafts" * deployment.get("sampled_drafts", False)
    return (
        f"Predicted for {engine_title(deployment['engine'], 'a serving engine')}, with {load} at a time: a chain of "
        f"{first['num_speculative_tokens']}{stops} makes {first['mean_accepted_length']:.2f} tokens per round, at "
        f"{first['predicted_speedup']:.2f}× the speed of plain decoding, by {deployment['basis']}."
    )


def _measured(results: Evaluation) -> str:
    """The verdict is on the drafter alone, if there is one."""
    proposers = results.credited["by_proposer"]
    own = proposers.get("drafter") or proposers.get("lookup") or results.to_dict()
    who, speedup, bounds = (
        "The drafter" if "drafter" in proposers else "It",
        own["speedup"],
        own["intervals"]["speedup"],
    )
    if not own["tokens_per_second"]:
        return f"{own['mean_accepted_length']:.2f} tokens per round. Speed was not measured."
    if speedup is None or bounds is None or own["prompts"] < FEWEST_PROMPTS:
        return f"{own['mean_accepted_length']:.2f} tokens per round. A speedup needs {FEWEST_PROMPTS} prompts or more."
    beside = f" With lookup it reaches {proposers['both']['speedup']:.2f}×." if "both" in proposers else ""
    if bounds[0] <= 1 <= bounds[1]:
        return f"{who} gives {speedup:.2f}× the speed of plain decoding, too little to tell from no gain.{beside}"
    return f"{who} {'pays' if speedup > 1 else 'does not pay'}: {speedup:.2f}× the speed of plain decoding.{beside}"


def _prompts(count: int) -> str:
    return f"{count} {'prompt' if count == 1 else 'prompts'}"


def conditions(results: Evaluation) -> str:
    settings, environment = results.settings, results.environment
    shape = "chain" if PRESETS[settings["preset"]].branches == 1 else "tree"
    parts = [
        _prompts(results.prompts) + (f" with {results.turns} turns" if results.turns > results.prompts else ""),
        f"temperature {settings['temperature']}" if settings["temperature"] else "greedy",
        f"up to {settings['max_new_tokens']} new tokens",
        *([f"batch {settings['batch_size']}"] if settings["batch_size"] > 1 and results.speedup else []),
        *([f"chain of {settings['num_speculative_tokens']}"] if settings["num_speculative_tokens"] else []),
        *([f"{shape} of {settings['tree_size']}"] if settings["tree_size"] else []),
        *([] if results.is_the_engines else [f"{environment['dtype']} on {environment['device']}"]),
    ]
    return ", ".join(parts)


def remarks(results: Evaluation) -> list[str]:
    """Whether the output is the target's own, and what a reader must know before trusting the figures."""
    found = []
    if "contrastive_beta" in results.settings:
        found.append("Contrastive decoding changes the output distribution. Plain decoding here is contrastive too.")
    if results.identical is not None:
        found.append(f"Identical to plain decoding: {results.identical} of {results.prompts}.")
    found += _on_divergences(results.divergences)
    if both := results.perplexity:
        found.append(
            f"Perplexity under the target: {both['speculative']:.2f}, and {both['plain']:.2f} with plain decoding."
        )
    if drift := results.drift:
        found.append(
            f"The adapter changes the target: KL {drift['kl']:.4f} per token, and perplexity "
            f"{drift['adapted_perplexity']:.3f} against the original's {drift['original_perplexity']:.3f}."
        )
    found += [*_on_acceptance(results), *_on_the_engine(results)]
    if results.seen_in_training:
        found.append(f"{results.seen_in_training} of the prompts were in the drafter's training data.")
    return [*found, *on_skipped(results.skipped), *_on_training(results), *_on_continuation(results)]


def _on_divergences(divergences: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    def place(divergence: Mapping[str, Any]) -> str:
        return f"prompt {divergence['prompt']}, token {divergence['position']}"

    if ended := [found for found in divergences if found["logit_gap"] is None]:
        yield f"One of two answers ends early ({place(ended[0])}). Rounding cannot explain that: it is a bug."
    if parted := [found for found in divergences if found["logit_gap"] is not None]:
        worst = max(parted, key=lambda found: found["logit_gap"] / (found.get("noise") or 1))
        text = f"Where answers part, the two tokens' logits are up to {worst['logit_gap']:.2g} apart ({place(worst)})."
        if noise := worst.get("noise"):
            cause = (
                "so that is rounding" if worst["logit_gap"] <= _ROUNDING * noise else "so rounding cannot explain that"
            )
            text += f" Plain decoding's own move by {noise:.2g} between batch shapes, {cause}."
        yield text


def _on_acceptance(results: Evaluation) -> Iterator[str]:
    credited = results.credited
    if chain := credited["chain"]:
        length = with_interval(chain["mean_accepted_length"], chain.get("intervals", {}).get("mean_accepted_length"))
        yield (
            f"As a chain of {chain['length']} without lookup, which is what engines run: {length} tokens per round, "
            f"on {_prompts(chain.get('prompts', results.prompts))}."
        )
    if recorded := results.recorded:
        length = with_interval(recorded["mean_accepted_length"], recorded["interval"])
        yield f"At the end of its training, a chain of {recorded['length']} made {length}." + (
            " It has clearly fallen on these prompts, and `draftsmith refresh` can train on them."
            * _has_fallen(chain, recorded)
        )
    if sampled := chain and chain.get("sampled"):
        length = with_interval(sampled["mean_accepted_length"], sampled["intervals"]["mean_accepted_length"])
        yield f"If an engine samples a chain of {sampled['length']} and verifies it as a block: {length}."
    if (contexts := results.by_context) and (reason := contexts["not_measured"]):
        yield f"Acceptance was not measured at a context of {contexts['max_context']:,} tokens: {reason}."
    if (gain := credited["gain_over_lookup"]) and gain["speedup"]:
        yield f"With the drafter, lookup is {with_interval(gain['speedup'], gain['interval'], '×')} as fast as alone."
    if credited.get("looping") and credited["looping"] == credited["answers"]:
        yield "Every answer loops. Loops are easy to draft, so this flatters the figures."
    elif credited.get("looping"):
        yield f"{credited['looping']} of {credited['answers']} answers loop, and are left out of these figures."


def _has_fallen(chain: Mapping[str, Any] | None, recorded: Mapping[str, Any]) -> bool:
    """Whether the two intervals lie apart."""
    if not (chain and recorded["interval"] and chain["length"] == recorded["length"]):
        return False
    bounds = chain.get("intervals", {}).get("mean_accepted_length")
    return bool(bounds) and bounds[1] < recorded["interval"][0]


def _on_the_engine(results: Evaluation) -> Iterator[str]:
    measured = [EngineCosts.from_dict(costs) for costs in results.served.get("costs", ())] if results.served else []
    for costs in measured:
        longest = max(costs.num_speculative_tokens, len(costs.verify) - 1)
        lengths = range(1, longest + 1) if costs.verify else [longest]
        figures = ", ".join(f"{costs.round_cost(length):.2f} for {length}" for length in lengths)
        load = f", at {costs.batch_size} requests" if costs.batch_size > 1 else ""
        yield f"A round's cost in plain steps {costs.description}{load}, by draft tokens: {figures}."
    if measured:
        yield "From now on, predictions for this target and engine use these costs."
    if warning := results.deployment.get("warning") if results.deployment else why_no_drafter_helps(measured):
        yield warning
    if limit := when_to_stop(results.deployment.get("schedule", ()) if results.deployment else ()):
        yield limit
    if results.no_prediction:
        yield f"There is no predicted speedup: {results.no_prediction}."


def on_skipped(skipped: Mapping[str, Any] | None) -> Iterator[str]:
    for stage, found in (skipped or {}).items():
        reasons = listed(Counter({entry["reason"]: entry["rows"] for entry in found["reasons"]}))
        which = "that were read" if stage == "reading" else f"taken for {stage}"
        yield f"Skipped {found['rows']:,} of the {found['of']:,} rows {which} ({reasons})."


def _on_training(results: Evaluation) -> list[str]:
    run = results.training or {}
    if deleted := run.get("deleted"):
        return [f"There is no forecast for twice the time, and no account of its data: its {deleted} had been deleted."]
    if "rows" not in run:  # the first release recorded none of this
        return []
    skipped = results.skipped.get("training") if results.skipped else None
    self_written = run.get("self_written_rows", 0)
    own = run["rows"] - self_written - (skipped["rows"] if skipped else 0)
    of = f" of about {run['available_rows']:,}" if (run["available_rows"] or 0) > own else ""
    kinds = {
        f"{own:,}{of} rows of your data": own,
        f"{self_written:,} self-written prompts": self_written,
    }
    used = " and ".join(filter(kinds.get, kinds))
    found = [f"It trained on {used}: {run['tokens']:,} tokens, in {run['epochs']:.1f} passes."]
    if run["sources"] and results.skipped:
        found.append("The held-out prompts are from the rows that remain, so these figures say nothing of the others.")
    elif run["sources"]:
        found.append("The held-out prompts are from your data, so these figures speak for traffic like it alone.")
    if run["growth"] is None:
        found.append("There is no forecast for twice the time: its learning curve is too short or too noisy.")
    elif chain := results.credited["chain"]:
        forecast = 1 + (chain["mean_accepted_length"] - 1) * (1 + run["growth"])
        found.append(f"By its learning curve, twice the time would bring that chain to about {forecast:.2f}.")
    else:
        found.append("There is no forecast for twice the time: no chain was measured for it to start from.")
    by_basis: dict[str, list[str]] = {}
    for standing in run.get("methods") or ():
        by_basis.setdefault(standing.get("basis", "costs timed in Draftsmith's decoder"), []).append(standing["method"])
    found += [f"The comparison's speedup for {', '.join(names)} is by {basis}." for basis, names in by_basis.items()]
    for standing in run.get("methods") or ():
        if change := standing.get("against_winner"):
            found.append(
                f"On the same answers, {standing['method']} differed from the winner by "
                f"{with_interval(change['difference'], change['interval'])} tokens per round."
            )
    if seconds := run.get("seconds"):
        found.append(_on_time(seconds))
    return found


def _on_time(seconds: Mapping[str, float]) -> str:
    total = sum(seconds.values())
    shares = {phase: seconds[phase] / total for phase in sorted(seconds, key=seconds.__getitem__, reverse=True)}
    phases = ", ".join(f"{phase} {share:.0%}" for phase, share in shares.items() if share >= 0.005)
    return f"It took {total / 60:,.1f} minutes before measuring: {phases}."


def _on_continuation(results: Evaluation) -> Iterator[str]:
    if longer := (results.training or {}).get("continued"):
        shorter, minutes = longer["minutes"]
        outcome = "so it replaces the earlier one" if longer["replaced"] else "so the earlier one stays"
        yield (
            f"Going from {shorter:g} to {minutes:g} minutes took a chain of {longer['length']} from "
            f"{longer['before']:.2f} to {longer['after']:.2f} tokens per round on the same {longer['prompts']} "
            f"prompts, a change of {with_interval(longer['after'] - longer['before'], longer['interval'])}, {outcome}."
        )


def on_comparison(comparison: Comparison) -> list[str]:
    """The last sentence is the verdict."""
    found = [f"Prompts that A or B trained on are left out: {comparison.trained_on}."] * bool(comparison.trained_on)
    found += [f"Answers that loop are left out: {comparison.looping}."] * bool(comparison.looping)
    if speedups := comparison.predicted_speedup:
        found.append(
            f"Predicted speedup with each one's best chain: {speedups['a']:.2f}× for A and {speedups['b']:.2f}× for "
            f"B, by {speedups['basis']}."
        )
    change, on = with_interval(comparison.difference, comparison.interval), _prompts(comparison.prompts)
    if comparison.better:
        return [*found, f"{comparison.better.upper()} accepts more: B less A is {change} tokens per round, on {on}."]
    return [*found, f"Neither is clearly better: B less A is {change} tokens per round, on {on}."]
