"""An evaluation's answer in plain sentences, for the terminal and the report alike."""

from draftsmith.evaluate.results import Evaluation

PROPOSERS = {"drafter": "drafter alone", "lookup": "lookup alone", "both": "drafter + lookup"}
_LOOPING = 0.25


def with_interval(value: float | None, bounds: list[float] | None, unit: str = "") -> str:
    if value is None:
        return ""
    return f"{value:.2f}{unit}" + (f" [{bounds[0]:.2f}, {bounds[1]:.2f}]" if bounds else "")


def verdict(results: Evaluation) -> str:
    if served := results.served:
        return (
            f"The engine makes {served['mean_accepted_length']:.2f} tokens per round with chains of "
            f"{served['num_speculative_tokens']}, and Draftsmith's decoder {results.mean_accepted_length:.2f}."
        )
    if results.speedup is None:
        return f"{results.mean_accepted_length:.2f} tokens per round. Speed was not measured."
    bounds = results.intervals["speedup"]
    if bounds is None or bounds[0] <= 1 <= bounds[1]:
        return f"{results.speedup:.2f}× the speed of plain decoding, which these prompts cannot tell from no gain."
    return (
        f"It {'pays' if results.speedup > 1 else 'does not pay'}: {results.speedup:.2f}× the speed of plain decoding."
    )


def conditions(results: Evaluation) -> str:
    settings, environment = results.settings, results.environment
    parts = [
        f"{results.prompts} {'prompt' if results.prompts == 1 else 'prompts'}"
        + (f" with {results.turns} turns" if results.turns > results.prompts else ""),
        f"temperature {settings['temperature']}" if settings["temperature"] else "greedy",
        f"up to {settings['max_new_tokens']} new tokens",
        *([f"batch {settings['batch_size']}"] if settings["batch_size"] > 1 and results.speedup else []),
        *([f"chain of {settings['num_speculative_tokens']}"] if settings["num_speculative_tokens"] else []),
        *([f"tree of {settings['tree_size']}"] if settings["tree_size"] else []),
        f"{environment['dtype']} on {environment['device']}",
    ]
    return ", ".join(parts)


def remarks(results: Evaluation) -> list[str]:
    """Whether the output is the target's own, and what a reader must know before trusting the figures."""
    found = []
    if "contrastive_beta" in results.settings:
        found.append("Contrastive decoding changes the output distribution. Plain decoding here is contrastive too.")
    if results.identical is not None:
        found.append(f"Identical to plain decoding: {results.identical} of {results.prompts}.")
    if results.divergences:
        widest = max(results.divergences, key=lambda divergence: divergence["logit_gap"])
        found.append(
            f"Where answers part, the two tokens' logits are at most {widest['logit_gap']:.2g} apart "
            f"(prompt {widest['prompt']}, token {widest['position']})."
        )
    if both := results.perplexity:
        found.append(
            f"Perplexity under the target: {both['speculative']:.2f}, and {both['plain']:.2f} with plain decoding."
        )
    if drift := results.drift:
        found.append(
            f"The adapter changes the target: KL {drift['kl']:.4f} per token, and perplexity "
            f"{drift['adapted_perplexity']:.3f} against the original's {drift['original_perplexity']:.3f}."
        )
    if chain := results.chain:
        found.append(
            f"As a chain of {chain['length']} without lookup, which is what vLLM runs: "
            f"{chain['mean_accepted_length']:.2f} tokens per round."
        )
    looping = " Loops are easy to draft, so this flatters the figures." if results.repetition > _LOOPING else ""
    found.append(f"{results.repetition:.0%} of the answers' 4-grams are repeats.{looping}")
    if results.seen_in_training:
        found.append(f"{results.seen_in_training} of the prompts were in the drafter's training data.")
    return found + _on_training(results)


def _on_training(results: Evaluation) -> list[str]:
    if not (run := results.training):
        return []
    of = f" of about {run['available_rows']:,}" if (run["available_rows"] or 0) > run["rows"] else ""
    found = [f"It trained on {run['rows']:,}{of} rows, {run['tokens']:,} tokens, in {run['epochs']:.1f} passes."]
    if run["sources"]:
        found.append("The held-out prompts are from your data, so these figures speak for traffic like it alone.")
    if run["growth"] is not None and results.chain:
        forecast = 1 + (results.chain["mean_accepted_length"] - 1) * (1 + run["growth"])
        found.append(f"By its learning curve, twice the time would bring that chain to about {forecast:.2f}.")
    if longer := run.get("continued"):
        shorter, minutes = longer["minutes"]
        outcome = "so it replaces the earlier one" if longer["replaced"] else "so the earlier one stays"
        found.append(
            f"Going from {shorter:g} to {minutes:g} minutes took a chain of {longer['length']} from "
            f"{longer['before']:.2f} to {longer['after']:.2f} tokens per round on the same {longer['prompts']} "
            f"prompts, a change of {with_interval(longer['after'] - longer['before'], longer['interval'])}, {outcome}."
        )
    return found
