"""`draftsmith sweep`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from draftsmith.cli.flags import AcceptanceOnly, Limit, Wandb, numbers, with_decoding_flags
from draftsmith.cli.summary import print_table, say


def _axis(text: str) -> Any:
    return typer.Option(help=f"{text} Separate them with commas.", metavar="LIST", rich_help_panel="Swept")


@with_decoding_flags
def sweep(
    drafters: Annotated[list[str], typer.Argument(help="Drafters for one target, as `eval` takes them.")],
    data: Annotated[str, typer.Option(help="Prompts: a file, a folder or a Hub dataset.")],
    out: Annotated[Path, typer.Option(help="A folder for sweep.json, sweep.csv and report.html.")],
    limit: Limit = None,
    acceptance_only: AcceptanceOnly = False,
    wandb: Wandb = False,
    num_speculative_tokens: Annotated[list[str] | None, _axis("Chain lengths; without a tree size, 1 to 4.")] = None,
    tree_size: Annotated[list[str] | None, _axis("Tree sizes.")] = None,
    temperature: Annotated[list[str] | None, _axis("Temperatures; by default 0.")] = None,
    top_p: Annotated[list[str] | None, _axis("Values of top-p.")] = None,
    batch_size: Annotated[list[str] | None, _axis("Batch sizes; by default 1.")] = None,
    **flags: Any,
) -> None:
    """Try many settings on the same prompts, and recommend one. The same command resumes."""
    from draftsmith.evaluate.grid import cells
    from draftsmith.evaluate.sweep import run_sweep
    from draftsmith.evaluate.tables import sweep_table
    from draftsmith.evaluate.tracking import send_results
    from draftsmith.train.metrics import check_trackers

    sizes = numbers(num_speculative_tokens, int), numbers(tree_size, int)
    grid = cells(drafters, *sizes, numbers(temperature, float), numbers(top_p, float), numbers(batch_size, int))
    check_trackers(["wandb"] if wandb else [])
    found = run_sweep(grid, data, out, limit, not acceptance_only, flags)
    if wandb:
        send_results("sweep", found.fixed, found.results, out)
    print_table(sweep_table(found))
    say("Recommended, for `generate` or `eval`:", "bold")
    for each in found.recommended():
        say(each["flags"])
