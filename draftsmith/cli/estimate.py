"""`draftsmith estimate`."""

from typing import TYPE_CHECKING, Annotated

import typer

from draftsmith.cli.arguments import ENGINE_NAMES, Concurrency, FileType, Hardware, numbers
from draftsmith.cli.summary import print_table, say
from draftsmith.formats import ENGINES

if TYPE_CHECKING:
    from draftsmith.pipeline.estimate import Estimate

_ACCEPTANCES = 0.2, 0.4, 0.6, 0.8, 0.9
_PROSPECTS = 0.4, 0.5, 0.6, 0.7, 0.8, 0.9


def estimate(
    results: Annotated[
        str | None, typer.Argument(help="A results.json, or its folder, to take the inputs from.")
    ] = None,
    target: Annotated[
        str | None, typer.Option(help="Before training: compare the methods for this model, from its config alone.")
    ] = None,
    context: Annotated[
        int | None, typer.Option(help="With --target: the usual length of a sequence. By default 1,024 tokens.")
    ] = None,
    acceptance: Annotated[
        float | None, typer.Option(help="The chance that a draft token is accepted if those before it were.")
    ] = None,
    cost_ratio: Annotated[float | None, typer.Option(help="One drafting step, in steps of the target.")] = None,
    verify_cost: Annotated[
        list[str] | None,
        typer.Option(metavar="LIST", help="Passes over 1, 2, 3, ... tokens, in steps of the target. By default all 1."),
    ] = None,
    engine: Annotated[str | None, typer.Option(help=f"{ENGINE_NAMES}: use its measured costs.")] = None,
    file_type: FileType = None,
    hardware: Hardware = None,
    batch_size: Concurrency = None,
    num_speculative_tokens: Annotated[int | None, typer.Option(min=1, max=256, help="Predict this chain too.")] = None,
    trust_remote_code: Annotated[bool, typer.Option("--trust-remote-code", help="Run the target's own code.")] = False,
) -> None:
    """Predict the speedup of a chain of each length."""
    from draftsmith.evaluate.prediction.loads import when_to_stop
    from draftsmith.pipeline.estimate import estimate_speedup
    from draftsmith.report.tables import Table, predicted

    found = estimate_speedup(
        results,
        acceptance=acceptance,
        cost_ratio=cost_ratio,
        verify_cost=numbers(verify_cost, float),
        hardware=hardware,
        batch_size=batch_size,
        trust_remote_code=trust_remote_code,
        engine=engine,
        file_type=file_type,
        target=target,
        context=context,
    )
    if found.by_method:
        _print_prospects(found, sorted({*_PROSPECTS, *([] if acceptance is None else [acceptance])}))
        return
    own, lengths = "as measured" if acceptance is None else f"{acceptance:g} (given)", list(found.speedups)
    estimates = {own: found} | {f"{value:g}": found.at_acceptance(value) for value in _ACCEPTANCES}
    say("Time per token, with plain decoding at 1.00", "bold")
    rows = [[name, *(f"{1 / row.speedup(k):.2f}" for k in lengths)] for name, row in estimates.items()]
    print_table(Table(["acceptance", *(f"K={length}" for length in lengths)], rows))

    tokens, gain, even = found.mean_accepted_length(), found.speedup(), found.break_even
    say(f"Best K: {found.best_length}, with {tokens:.2f} tokens per round and a speedup of {gain:.2f}×.")
    if found.min_probability and found.deployment and (served_by := found.deployment["engine"]):
        flag = ENGINES[served_by].stopping_flag
        say(f"That chain stops where the drafter is unsure: {flag} {found.min_probability:g}.")
    say("No acceptance breaks even at these costs." if even is None else f"Break-even acceptance: {even:.2f}.")
    if length := num_speculative_tokens:
        say(f"K={length}: {found.mean_accepted_length(length):.2f} tokens per round, and {found.speedup(length):.2f}×.")
    if found.deployment:
        say(f"\nThese are predictions, by {found.deployment['basis']}. With the measured acceptance:", "bold")
        print_table(predicted(found.deployment))
        if warning := found.deployment["warning"]:
            say(warning, "bold")
        if limit := when_to_stop(found.deployment["schedule"]):
            say(limit)
    elif found.measured and (speedup := found.measured.credited["by_proposer"]["drafter"]["speedup"]):
        where = found.measured.environment["hardware"]
        say(f"The costs were timed on {where} in Draftsmith's decoder, not in an engine.")
        length = found.measured.settings["num_speculative_tokens"]
        if length in lengths:
            say(f"At K={length}: predicted {found.speedup(length):.2f}×, measured {speedup:.2f}×.")
        else:
            say(f"Predicted {gain:.2f}× for the best chain, measured {speedup:.2f}× for trees.")


def _print_prospects(found: "Estimate", acceptances: list[float]) -> None:
    from draftsmith.report.tables import Table

    say("The speedup of the best chain, by the chance that a draft token is accepted", "bold")
    rows = []
    for method, by_load in found.by_method.items():
        for load, estimate in sorted(by_load.items()):
            chains, even = map(estimate.at_acceptance, acceptances), estimate.break_even
            speedups = (f"{chain.speedup():.2f}× (K={chain.best_length})" for chain in chains)
            rows.append([method, str(load), *speedups, "never" if even is None else f"{even:.2f}"])
    print_table(Table(["method", "requests", *(f"{value:g}" for value in acceptances), "breaks even at"], rows))
    say(f"These are predictions, by {found.basis}.")
