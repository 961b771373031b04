"""`draftsmith sweep`."""

from typing import Annotated, Any

import typer

from draftsmith.cli.arguments import (
    ENGINE_NAMES,
    AcceptanceOnly,
    Hardware,
    Limit,
    Target,
    Wandb,
    numbers,
    with_decoding_flags,
)
from draftsmith.cli.summary import print_table, say


def _axis(text: str) -> Any:
    return typer.Option(help=f"{text} Separate them with commas.", metavar="LIST", rich_help_panel="Swept")


@with_decoding_flags
def sweep(
    drafters: Annotated[list[str], typer.Argument(help="Drafters for one target, as `eval` takes them.")],
    data: Annotated[str, typer.Option(help="Prompts: a file, a folder or a Hub dataset.")],
    out: Annotated[str, typer.Option(help="A folder for sweep.json, sweep.csv and report.html.")],
    target: Target = None,
    limit: Limit = None,
    acceptance_only: AcceptanceOnly = False,
    engine: Annotated[str | None, typer.Option(help=f"{ENGINE_NAMES}: predict each chain's speedup there.")] = None,
    hardware: Hardware = None,
    wandb: Wandb = False,
    num_speculative_tokens: Annotated[list[str] | None, _axis("Chain lengths; without a tree size, 1 to 4.")] = None,
    tree_size: Annotated[list[str] | None, _axis("Tree sizes.")] = None,
    temperature: Annotated[
        list[str] | None, _axis("Temperatures; by default those that the drafters were trained for.")
    ] = None,
    top_p: Annotated[list[str] | None, _axis("Values of top-p.")] = None,
    batch_size: Annotated[list[str] | None, _axis("Batch sizes; by default 1.")] = None,
    **flags: Any,
) -> None:
    """Try many settings on the same prompts, and recommend one. The same command resumes."""
    from draftsmith.pipeline.sweep import sweep_drafters
    from draftsmith.report.tables import sweep_table

    found = sweep_drafters(
        drafters,
        data=data,
        out=out,
        target=target,
        limit=limit,
        acceptance_only=acceptance_only,
        engine=engine,
        hardware=hardware,
        wandb=wandb,
        num_speculative_tokens=numbers(num_speculative_tokens, int),
        tree_size=numbers(tree_size, int),
        temperature=numbers(temperature, float),
        top_p=numbers(top_p, float),
        batch_size=numbers(batch_size, int),
        **flags,
    )
    print_table(sweep_table(found))
    for basis in dict.fromkeys(result["basis"] for result in found.results if "basis" in result):
        say(f"The speedups are predicted by {basis}.")
    say(f"Recommended, for {'`export`' if engine or hardware else '`generate` or `eval`'}:", "bold")
    for best in found.recommended():
        say(best["flags"])
