"""`draftsmith eval`."""

import json
import math
from typing import Annotated, Any

import typer

from draftsmith.cli.arguments import (
    ENGINE_NAMES,
    AcceptanceOnly,
    AsJson,
    BatchSize,
    Drafter,
    Hardware,
    Limit,
    MaxContext,
    SharedDir,
    Target,
    Turns,
    Wandb,
    numbers,
    with_decoding_flags,
    with_pair_flags,
)
from draftsmith.cli.summary import print_summary
from draftsmith.errors import DraftsmithError
from draftsmith.progress import log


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
    turns: Turns = None,
    acceptance_only: AcceptanceOnly = False,
    endpoint: Annotated[
        str | None,
        typer.Option(
            metavar="URL",
            help=f"A server of {ENGINE_NAMES} with this drafter, or a served teacher.",
        ),
    ] = None,
    shared_dir: SharedDir = None,
    baseline_endpoint: Annotated[
        str | None, typer.Option(metavar="URL", help="The same engine without a drafter, to time --endpoint against.")
    ] = None,
    concurrency: Annotated[
        list[str] | None, typer.Option(metavar="LIST", help="Requests at once, when timing servers. By default 1,4,16.")
    ] = None,
    engine: Annotated[str | None, typer.Option(help=f"{ENGINE_NAMES}: put its predicted speedup first.")] = None,
    hardware: Hardware = None,
    max_context: MaxContext = None,
    wandb: Wandb = False,
    out: Annotated[
        str | None, typer.Option(help="A folder for results.json, report.html and a blind A/B test.")
    ] = None,
    min_acceptance_length: Annotated[
        float | None, typer.Option(min=1, help="Exit with status 1 if the chain makes fewer tokens per round.")
    ] = None,
    as_json: AsJson = False,
    **flags: Any,
) -> None:
    """Measure acceptance and speedup against plain decoding."""
    from draftsmith.pipeline.evaluation import evaluate_drafter

    if min_acceptance_length is not None and math.isnan(min_acceptance_length):
        raise DraftsmithError("--min-acceptance-length takes a number, such as 1.8.")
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
        max_context=max_context,
        wandb=wandb,
        **flags,
    )
    if as_json:
        print(json.dumps(evaluation.to_dict(), indent=2))
    else:
        print_summary(evaluation, in_detail=True)
    if min_acceptance_length and (length := evaluation.engine_acceptance_length) < min_acceptance_length:
        log(f"The acceptance length is {length:.3f}, which is below the minimum of {min_acceptance_length:g}.")
        raise typer.Exit(1)
