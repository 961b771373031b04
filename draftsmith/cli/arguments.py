"""The arguments that commands share, and the flags that are made from the schemas in `options`."""

import inspect
import io
import os
from collections.abc import Callable, Collection
from contextlib import nullcontext, redirect_stdout
from functools import wraps
from types import UnionType
from typing import Annotated, Any, TypeVar, Union, get_args, get_origin

import typer

from draftsmith.errors import DraftsmithError
from draftsmith.formats import ENGINES
from draftsmith.options.decoding import NOT_FLAGS, PairConfig, Sampling, Speculation
from draftsmith.options.loading import Loading
from draftsmith.progress import console
from draftsmith.registry import alternatives
from draftsmith.schema import Schema

T = TypeVar("T")
Command = Callable[..., None]

ENGINE_NAMES = alternatives(ENGINES)

Drafter = Annotated[
    str,
    typer.Argument(
        help="The folder or Hub id (with @revision if you like) of a drafter or draft model; native-mtp, ngram or none."
    ),
]

Limit = Annotated[int | None, typer.Option(min=1, help="Take this many evenly spaced rows.")]
AcceptanceOnly = Annotated[
    bool, typer.Option("--acceptance-only", help="Replay recorded answers instead of timing, which is far faster.")
]
FileType = Annotated[
    str | None, typer.Option(help="The target's GGUF type, such as Q8_0. By default the last measured.")
]
Hardware = Annotated[
    str | None,
    typer.Option(help="Predict for a GPU such as h100, for 4xh100, or for bytes and FLOPs a second: 3.35e12,989e12."),
]
Concurrency = Annotated[int | None, typer.Option("--batch-size", help="The concurrent requests to choose a chain for.")]
MaxContext = Annotated[
    int | None, typer.Option(help="The longest conversation to serve, in tokens. Acceptance is measured up to it.")
]
Turns = Annotated[int | None, typer.Option(help="The most turns of each conversation. By default all.")]
SharedDir = Annotated[
    str | None, typer.Option(help="Where a teacher at --endpoint writes. By default, as in the drafter's run.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print the results as JSON.")]
Assignments = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Set a recipe key. Repeatable.")
]
Teachers = Annotated[
    list[str] | None,
    typer.Option(metavar="URL", help="A vLLM server that runs the target, in place of the trainer. Repeatable."),
]
Wandb = Annotated[bool, typer.Option("--wandb", help="Send the figures to Weights & Biases.")]

Target = Annotated[str | None, typer.Option(help="The model to speed up. A trained drafter knows its own.")]
BatchSize = Annotated[int | None, typer.Option(help="Sequences decoded together.")]


def numbers(values: list[str] | None, kind: Callable[[str], T]) -> list[T]:
    """Read a flag that is repeated, or whose values are separated by commas."""
    try:
        return [kind(part) for value in values or () for part in value.split(",")]
    except ValueError:
        wanted = "whole numbers" if kind is int else "numbers"
        raise DraftsmithError(f"{','.join(values or ())!r} is not a list of {wanted}. Write it as 1,2,4.") from None


def _flag_type(annotation: Any) -> Any:
    """Numbers and switches are typer's to parse. Choices and JSON stay text, for the schema to check."""
    if get_origin(annotation) in (Annotated, Union, UnionType):
        return _flag_type(get_args(annotation)[0])
    if get_origin(annotation) is tuple:
        return list[str]
    return annotation if annotation in (int, float, bool) else str


def with_flags(schema: type[Schema], panel: str, without: Collection[str] = ()) -> Callable[[Command], Command]:
    """Give a command that takes `**flags` one for each described field. It receives only those that were given."""

    def decorate(command: Command) -> Command:
        signature = inspect.signature(command)
        parameters = [own for own in signature.parameters.values() if own.kind != own.VAR_KEYWORD]
        taken = {*without, *NOT_FLAGS, *signature.parameters}
        added = {name: field for name, field in schema.model_fields.items() if field.description and name not in taken}
        for name, field in added.items():
            # Sampling's defaults give way to the target's generation config.
            default = str(field.default) if field.default and schema is not Sampling else False
            option = typer.Option(help=field.description, show_default=default, rich_help_panel=panel)
            shown: Any = Annotated[_flag_type(field.annotation) | None, option]
            parameters.append(inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=shown))

        @wraps(command)
        def run(**arguments: Any) -> None:
            command(**{name: value for name, value in arguments.items() if value is not None or name not in added})

        vars(run)["__signature__"] = signature.replace(parameters=parameters)
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return run

    return decorate


def with_decoding_flags(command: Command) -> Command:
    command = with_flags(Sampling, "Sampling")(command)
    command = with_flags(Speculation, "Drafting")(command)
    return with_flags(Loading, "Loading", without=["tensor_parallel_size"])(command)


def with_pair_flags(command: Command) -> Command:
    """Under torchrun the target is split over all the ranks, and only the first one speaks."""

    @wraps(command)
    def run(**arguments: Any) -> None:
        ranks = arguments.setdefault("tensor_parallel_size", int(os.environ.get("WORLD_SIZE", 1)))
        silent = ranks > 1 and os.environ.get("RANK", "0") != "0"
        console.quiet = silent
        with redirect_stdout(io.StringIO()) if silent else nullcontext():
            command(**arguments)

    return with_flags(PairConfig, "Ranks and contrastive decoding")(with_flags(Loading, "Loading")(run))
