"""`draftsmith estimate`."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from draftsmith.cli.flags import Concurrency, Hardware, numbers
from draftsmith.cli.summary import print_table, say
from draftsmith.errors import DraftsmithError

_ACCEPTANCES = 0.2, 0.4, 0.6, 0.8, 0.9


def estimate(
    results: Annotated[
        str | None, typer.Argument(help="A results.json, or its folder, to take the inputs from.")
    ] = None,
    acceptance: Annotated[
        float | None, typer.Option(help="The chance that a draft token is accepted if those before it were.")
    ] = None,
    cost_ratio: Annotated[float | None, typer.Option(help="One drafting step, in steps of the target.")] = None,
    verify_cost: Annotated[
        list[str] | None,
        typer.Option(metavar="LIST", help="Passes over 1, 2, 3, ... tokens, in steps of the target. By default all 1."),
    ] = None,
    hardware: Hardware = None,
    batch_size: Concurrency = None,
    num_speculative_tokens: Annotated[int | None, typer.Option(min=1, max=256, help="Predict this chain too.")] = None,
    trust_remote_code: Annotated[bool, typer.Option("--trust-remote-code", help="Run the target's own code.")] = False,
) -> None:
    """Predict the speedup of a chain of each length."""
    from draftsmith.evaluate.deployment import Predictor, Serving
    from draftsmith.evaluate.estimate import CostModel
    from draftsmith.evaluate.results import Evaluation
    from draftsmith.evaluate.tables import Table, predicted
    from draftsmith.formats.folder import CONFIG, DrafterFolder

    passes = numbers(verify_cost, float)
    if not (
        0 <= (acceptance or 0) <= 1 and 0 <= (cost_ratio or 0) < math.inf and all(0 < v < math.inf for v in passes)
    ):
        raise DraftsmithError(
            "--acceptance lies between 0 and 1, --cost-ratio is at least 0, and --verify-cost above 0."
        )
    if results is None and (acceptance is None or cost_ratio is None):
        raise DraftsmithError("Give both --acceptance and --cost-ratio, or a results.json.")
    if Serving(None, hardware, batch_size) != Serving() and results is None:
        raise DraftsmithError("--hardware and --batch-size need a drafter's shape. Give its folder or results.json.")
    model, measured, predictor = CostModel([], 0, 0), Evaluation.load(results) if results else None, None
    if results and measured:
        beside = Path(results) if Path(results).is_dir() else Path(results).parent  # a run may have been moved
        name = str(beside) if (beside / CONFIG).is_file() else measured.drafter
        needs_shapes = measured.chain and (hardware or measured.deployment)
        folder = DrafterFolder.open(name, trust_remote_code) if needs_shapes else None
        predictor = Predictor.of(measured, folder, hardware, trust_remote_code)
        model = predictor.model(batch_size)
    model = model if acceptance is None else model.at_acceptance(acceptance)
    model = model if cost_ratio is None else replace(model, first_step=cost_ratio, further_step=cost_ratio)
    model = replace(model, verify=passes or model.verify)

    own = "as measured" if acceptance is None else f"{acceptance:g} (given)"
    models = {own: model} | {f"{value:g}": model.at_acceptance(value) for value in _ACCEPTANCES}
    say("Time per token, with plain decoding at 1.00", "bold")
    rows = [[name, *(f"{each.time_per_token(k):.2f}" for k in model.lengths)] for name, each in models.items()]
    print_table(Table(["acceptance", *(f"K={length}" for length in model.lengths)], rows))

    best, even = model.best_length(), model.break_even()
    gain = 1 / model.time_per_token(best)
    say(f"Best K: {best}, with {model.tokens(best):.2f} tokens per round and a speedup of {gain:.2f}×.")
    say("No acceptance breaks even at these costs." if even is None else f"Break-even acceptance: {even:.2f}.")
    if length := num_speculative_tokens:
        say(f"K={length}: {model.tokens(length):.2f} tokens per round, and {1 / model.time_per_token(length):.2f}×.")
    if predictor and predictor.hardware:
        deployment = predictor.deployment(None, batch_size)
        say(f"\nThese are predictions, by {deployment['basis']}. With the measured acceptance:", "bold")
        print_table(predicted(deployment))
    elif measured and (speedup := measured.credited["by_proposer"]["drafter"]["speedup"]):
        length = measured.settings["num_speculative_tokens"]
        if length in model.lengths:
            say(f"At K={length}: predicted {1 / model.time_per_token(length):.2f}×, measured {speedup:.2f}×.")
        else:
            say(f"Predicted {gain:.2f}× for the best chain, measured {speedup:.2f}× for trees.")
