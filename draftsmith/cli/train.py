"""`draftsmith train`."""

import time
from typing import Annotated

import typer

from draftsmith.allocator import reuse_freed_memory
from draftsmith.cli.arguments import ENGINE_NAMES, Assignments, MaxContext, Teachers
from draftsmith.cli.summary import print_summary, resumable
from draftsmith.errors import DraftsmithError
from draftsmith.heads import METHODS
from draftsmith.progress import printable
from draftsmith.registry import alternatives


def train(
    recipe: Annotated[str | None, typer.Argument(help="A YAML recipe, or the name of a bundled one.")] = None,
    target: Annotated[str | None, typer.Option(help="The model to speed up: a Hub id or a folder.")] = None,
    method: Annotated[
        str | None,
        typer.Option(help=f"{alternatives(METHODS)}. With auto, or several names and commas, the run picks the best."),
    ] = None,
    data: Annotated[
        list[str] | None, typer.Option(help="A file, a folder or a Hub dataset. Without it the target writes prompts.")
    ] = None,
    minutes: Annotated[
        float | None,
        typer.Option(help="A wall-clock budget for the whole run. Raise it to train a finished one longer."),
    ] = None,
    out: Annotated[str | None, typer.Option(help="The folder for the drafter and its results.")] = None,
    assignments: Assignments = None,
    engine: Annotated[
        str | None,
        typer.Option(help=f"{ENGINE_NAMES}, or several with commas: train what they serve, and predict a speedup."),
    ] = None,
    max_context: MaxContext = None,
    endpoint: Teachers = None,
    trust_remote_code: Annotated[bool, typer.Option("--trust-remote-code", help="Run the target's own code.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the plan, and write nothing.")] = False,
    hardware: Annotated[str | None, typer.Option(help="With --dry-run: plan for this GPU, such as h100.")] = None,
    gpus: Annotated[int | None, typer.Option(min=1, help="With --dry-run: plan for this many devices in all.")] = None,
    nodes: Annotated[int | None, typer.Option(min=1, help="With --dry-run: the machines that they are in.")] = None,
) -> None:
    """Write data, train a drafter, and measure it on held-out prompts. The same command resumes."""
    started = time.monotonic()
    reuse_freed_memory()
    if (hardware or gpus or nodes) and not dry_run:
        raise DraftsmithError(
            "--nodes, --hardware and --gpus go with --dry-run. A run uses the GPUs that `accelerate launch` gives it."
        )
    from draftsmith.train.recipe import Recipe
    from draftsmith.train.recipe_file import parse_assignment

    flags = {"target": target, "method": method, "data.sources": data, "minutes": minutes, "out": out}
    flags |= {"max_context": max_context}
    flags |= {"engine": engine, "teacher.endpoints": endpoint, "loading.trust_remote_code": trust_remote_code or None}
    overrides = dict(map(parse_assignment, assignments or ()))
    loaded = Recipe.load(recipe, overrides | {key: value for key, value in flags.items() if value is not None})
    if dry_run:
        from draftsmith.pipeline.planning.dry_run import describe_plan

        for heading, text in describe_plan(loaded, hardware, gpus, nodes).items():
            print(f"{heading:<12}{printable(text)}")
        return

    from draftsmith.pipeline.training import run_recipe

    with resumable():
        evaluation = run_recipe(loaded, started)
    if evaluation:
        print_summary(evaluation)
