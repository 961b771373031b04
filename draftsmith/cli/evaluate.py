"""`draftsmith eval`."""

import json
from typing import Annotated, Any

import typer

from draftsmith.cli.arguments import (
    ENGINE_NAMES,
    AcceptanceOnly,
    BatchSize,
    Drafter,
    Hardware,
    Limit,
    Target,
    Wandb,
    numbers,
    with_decoding_flags,
    with_pair_flags,
)
from draftsmith.cli.summary import print_summary


@with_pair_flags
@with_decoding_flags
def evaluate(
    drafter: Drafter,
    target: Target = None,
    data: Annotated[
        str | None, typer.Option(help="Prompts: a file, a folder or a Hub dataset. By default, the held-out ones.")
    ] = None,
    limit: Limit = None,
    batch_size: BatchSize = None,
    turns: Annotated[int | None, typer.Option(help="The most turns of each conversation. By default all.")] = None,
    acceptance_only: AcceptanceOnly = False,
    endpoint: Annotated[
        str | None,
        typer.Option(
            metavar="URL",
            help=f"A server of {ENGINE_NAMES} with this drafter, or a served teacher.",
        ),
    ] = None,
    shared_dir: Annotated[
        str | None, typer.Option(help="Where a teacher at --endpoint writes. By default, as in the drafter's run.")
    ] = None,
    baseline_endpoint: Annotated[
        str | None, typer.Option(metavar="URL", help="The same engine without a drafter, to time --endpoint against.")
    ] = None,
    concurrency: Annotated[
        list[str] | None, typer.Option(metavar="LIST", help="Requests at once, when timing servers. By default 1,4,16.")
    ] = None,
    engine: Annotated[str | None, typer.Option(help=f"{ENGINE_NAMES}: put its predicted speedup first.")] = None,
    hardware: Hardware = None,
    wandb: Wandb = False,
    out: Annotated[
        str | None, typer.Option(help="A folder for results.json, report.html and a blind A/B test.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the results as JSON.")] = False,
    **flags: Any,
) -> None:
    """Measure acceptance and speedup against plain decoding."""
    from draftsmith.pipeline.evaluation import evaluate_drafter

    evaluation = evaluate_drafter(
        drafter,
        target=target,
        data=data,
        batch_size=batch_size,
        limit=limit,
        out=out,
        turns=turns,
        acceptance_only=acceptance_only,
        endpoint=endpoint,
        shared_dir=shared_dir,
        baseline_endpoint=baseline_endpoint,
        concurrency=numbers(concurrency, int),
        engine=engine,
        hardware=hardware,
        wandb=wandb,
        **flags,
    )
    if as_json:
        print(json.dumps(evaluation.to_dict(), indent=2))
    else:
        print_summary(evaluation, in_detail=True)
