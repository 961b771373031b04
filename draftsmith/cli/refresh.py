"""`draftsmith refresh`."""

from typing import Annotated

import typer

from draftsmith.allocator import reuse_freed_memory
from draftsmith.cli.arguments import ENGINE_NAMES, Assignments, Teachers
from draftsmith.cli.summary import print_table, resumable, say


def refresh(
    drafter: Annotated[str, typer.Argument(help="The drafter in service. Later refreshes start from OUT/current.")],
    data: Annotated[list[str], typer.Option(help="Logs: a file or a folder, with any where=, since= and until=.")],
    minutes: Annotated[float, typer.Option(help="A wall-clock budget.")],
    out: Annotated[str, typer.Option(help="The folder for the generations, the link `current` and report.html.")],
    target: Annotated[str | None, typer.Option(help="The target, if it has been fine-tuned or replaced.")] = None,
    engine: Annotated[
        str | None, typer.Option(help=f"{ENGINE_NAMES}: export for it. By default, as in the drafter's run.")
    ] = None,
    endpoint: Teachers = None,
    assignments: Assignments = None,
) -> None:
    """Train the drafter in service on new logs, and promote the result only if it is better."""
    reuse_freed_memory()
    from draftsmith.pipeline.refresh.refreshing import refresh_drafter
    from draftsmith.report.generations import generations_table
    from draftsmith.train.recipe_file import parse_assignment

    keys = dict(map(parse_assignment, assignments or ()))
    with resumable():
        done = refresh_drafter(
            drafter, data=data, minutes=minutes, out=out, target=target, engine=engine, endpoint=endpoint, recipe=keys
        )
    if done.generation:
        print_table(generations_table([vars(generation) for generation in done.history]))
    say(done.message, "bold")
    if done.generation and done.generation.command:
        say(done.generation.command)
