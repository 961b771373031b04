"""`draftsmith compare`."""

import json
from typing import Annotated, Any

import typer

from draftsmith.cli.arguments import (
    ENGINE_NAMES,
    AsJson,
    Concurrency,
    Hardware,
    Limit,
    SharedDir,
    Target,
    Turns,
    with_flags,
)
from draftsmith.cli.summary import print_comparison
from draftsmith.options.decoding import Sampling
from draftsmith.options.loading import Loading


@with_flags(Loading, "Loading", without=["tensor_parallel_size"])
@with_flags(Sampling, "Sampling")
def compare(
    a: Annotated[str, typer.Argument(metavar="A", help="A drafter's folder or Hub id, such as the one in service.")],
    b: Annotated[str, typer.Argument(metavar="B", help="Another drafter for the same target.")],
    target: Target = None,
    data: Annotated[
        str | None, typer.Option(help="Prompts: a file, a folder or a Hub dataset. By default, both held-out sets.")
    ] = None,
    limit: Limit = None,
    turns: Turns = None,
    endpoint: Annotated[str | None, typer.Option(metavar="URL", help="A served teacher to write the answers.")] = None,
    shared_dir: SharedDir = None,
    engine: Annotated[str | None, typer.Option(help=f"{ENGINE_NAMES}: predict the speedups there.")] = None,
    hardware: Hardware = None,
    batch_size: Concurrency = None,
    as_json: AsJson = False,
    **flags: Any,
) -> None:
    """Replay two drafters on the same answers, and say which is accepted more."""
    from draftsmith.pipeline.comparing import compare_drafters

    found = compare_drafters(
        a,
        b,
        target=target,
        data=data,
        limit=limit,
        turns=turns,
        endpoint=endpoint,
        shared_dir=shared_dir,
        engine=engine,
        hardware=hardware,
        batch_size=batch_size,
        **flags,
    )
    if as_json:
        print(json.dumps(found.to_dict(), indent=2))
    else:
        print_comparison(found)
