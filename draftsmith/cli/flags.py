"""The decoding flags that commands share. One that is not given is None, and the library decides."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Annotated, Any, TypeVar

import typer

from draftsmith.errors import DraftsmithError

T = TypeVar("T")

Drafter = Annotated[
    str,
    typer.Argument(
        help="The folder or Hub id (with @revision if you like) of a drafter or a draft model, ngram, or none."
    ),
]

Limit = Annotated[int | None, typer.Option(min=1, help="Take this many evenly spaced rows.")]
AcceptanceOnly = Annotated[
    bool, typer.Option("--acceptance-only", help="Replay recorded answers instead of timing, which is far faster.")
]
Wandb = Annotated[bool, typer.Option("--wandb", help="Send the figures to Weights & Biases.")]

_FLAGS: dict[str, tuple[type, str]] = {
    "target": (str, "The model to speed up. A trained drafter knows its own."),
    "max_new_tokens": (int, "The longest answer."),
    "temperature": (float, "0 is greedy."),
    "top_p": (float, "Sample from the likeliest tokens that hold this share."),
    "top_k": (int, "Sample from this many tokens; 0 is off."),
    "repetition_penalty": (float, "Above 1, tokens that were seen become less likely."),
    "seed": (int, "Makes sampling repeatable."),
    "stop": (list[str], "End the answer before this text. Repeatable."),
    "dtype": (str, "auto, float32, bfloat16 or float16."),
    "device": (str, "auto, cpu, mps, cuda or cuda:N."),
    "device_map": (str, "auto splits the target by layers over the GPUs."),
    "quantization": (str, "A transformers quantization config for the target, as JSON."),
    "trust_remote_code": (bool, "Run the code that a model brings with it."),
    "batch_size": (int, "Sequences decoded together."),
    "num_speculative_tokens": (int, "Draft a fixed chain of this length."),
    "tree_size": (int, "Draft a tree of this many nodes. With neither this nor a chain, the size adapts."),
    "preset": (str, "chat for steady latency, batch for throughput, or code for deep drafts."),
    "lookup": (bool, "Add prompt lookup's candidates. On by default, except beside a fixed chain."),
    "prompt_lookup_min": (int, "The shortest match that lookup continues."),
    "prompt_lookup_max": (int, "The longest match that lookup searches for."),
    "min_confidence": (float, "Stop drafting once the draft's chance falls below this."),
    "draft_int8": (bool, "Run the drafter with int8 weights, on a CPU."),
}


def numbers(values: list[str] | None, kind: Callable[[str], T]) -> list[T]:
    """From a flag that is repeated, or whose values are separated by commas."""
    try:
        return [kind(part) for value in values or () for part in value.split(",")]
    except ValueError:
        wanted = "whole numbers" if kind is int else "numbers"
        raise DraftsmithError(f"{','.join(values or ())!r} is not a list of {wanted}. Write it as 1,2,4.") from None


def with_decoding_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Add the flags to a command that takes them as `**flags`. It receives only those that were given."""
    signature = inspect.signature(command)
    parameters = [each for each in signature.parameters.values() if each.kind != each.VAR_KEYWORD]
    added = {name: flag for name, flag in _FLAGS.items() if name not in signature.parameters}
    for name, (kind, text) in added.items():
        annotation: Any = Annotated[kind | None, typer.Option(help=text, rich_help_panel="Decoding")]
        parameters.append(inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation))

    @wraps(command)
    def run(**arguments: Any) -> None:
        command(**{name: value for name, value in arguments.items() if value is not None or name not in added})

    vars(run)["__signature__"] = signature.replace(parameters=parameters)
    run.__annotations__ = {each.name: each.annotation for each in parameters}
    return run
