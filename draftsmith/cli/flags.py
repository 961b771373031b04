"""The decoding flags that commands share. One that is not given is None, and the library decides."""

import inspect
import io
import os
from collections.abc import Callable
from contextlib import nullcontext, redirect_stdout
from functools import wraps
from typing import Annotated, Any, TypeVar

import typer

from draftsmith.errors import DraftsmithError
from draftsmith.progress import console

T = TypeVar("T")
Command = Callable[..., None]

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
Hardware = Annotated[
    str | None,
    typer.Option(help="Predict for a card such as h100, for 4xh100, or for bytes and FLOPs a second: 3.35e12,989e12."),
]
Concurrency = Annotated[int | None, typer.Option("--batch-size", help="The concurrent requests to choose a chain for.")]
Wandb = Annotated[bool, typer.Option("--wandb", help="Send the figures to Weights & Biases.")]

_DECODING: dict[str, tuple[type, str]] = {
    "target": (str, "The model to speed up. A trained drafter knows its own."),
    "max_new_tokens": (int, "The longest answer."),
    "temperature": (float, "0 is greedy."),
    "top_p": (float, "Sample from the likeliest tokens that hold this share."),
    "top_k": (int, "Sample from this many tokens; 0 is off."),
    "min_p": (float, "Sample from the tokens that are at least this likely, relative to the likeliest."),
    "repetition_penalty": (float, "Above 1, tokens that were seen become less likely."),
    "presence_penalty": (float, "Taken from the logit of each token that the answer has."),
    "frequency_penalty": (float, "The same, for each time that it has it."),
    "ignore_eos": (bool, "Write on after the end of the answer, to the full length."),
    "seed": (int, "Makes sampling repeatable."),
    "stop": (list[str], "End the answer before this text. Repeatable."),
    "dtype": (str, "auto, float32, bfloat16 or float16."),
    "device": (str, "auto, cpu, mps, cuda or cuda:N."),
    "device_map": (str, "auto splits the target by layers over the GPUs."),
    "quantization": (str, "A transformers quantization config for the target, as JSON."),
    "trust_remote_code": (bool, "Run the code that a model brings with it."),
    "execution": (str, "auto captures each round as a graph on CUDA. Or eager, or graph."),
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
_ARRANGEMENT: dict[str, tuple[type, str]] = {
    "tensor_parallel_size": (int, "Ranks that share the target's layers; by default all of torchrun's."),
    "speculative_draft_tensor_parallel_size": (int, "Only 1: the first rank drafts alone."),
    "contrastive_beta": (float, "Changes the output: steer away from the draft model by this much, such as 0.5."),
    "contrastive_alpha": (float, "Only tokens this likely, relative to the target's likeliest, can then be chosen."),
}


def numbers(values: list[str] | None, kind: Callable[[str], T]) -> list[T]:
    """From a flag that is repeated, or whose values are separated by commas."""
    try:
        return [kind(part) for value in values or () for part in value.split(",")]
    except ValueError:
        wanted = "whole numbers" if kind is int else "numbers"
        raise DraftsmithError(f"{','.join(values or ())!r} is not a list of {wanted}. Write it as 1,2,4.") from None


def with_flags(flags: dict[str, tuple[type, str]], panel: str) -> Callable[[Command], Command]:
    """Add flags to a command that takes them as `**flags`. It receives only those that were given."""

    def decorate(command: Command) -> Command:
        signature = inspect.signature(command)
        parameters = [each for each in signature.parameters.values() if each.kind != each.VAR_KEYWORD]
        added = {name: flag for name, flag in flags.items() if name not in signature.parameters}
        for name, (kind, text) in added.items():
            shown: Any = Annotated[kind | None, typer.Option(help=text, rich_help_panel=panel)]
            parameters.append(inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=shown))

        @wraps(command)
        def run(**arguments: Any) -> None:
            command(**{name: value for name, value in arguments.items() if value is not None or name not in added})

        vars(run)["__signature__"] = signature.replace(parameters=parameters)
        run.__annotations__ = {each.name: each.annotation for each in parameters}
        return run

    return decorate


with_decoding_flags = with_flags(_DECODING, "Decoding")


def with_arrangement_flags(command: Command) -> Command:
    """Under torchrun the target is split over all the ranks, and only the first one speaks."""

    @wraps(command)
    def run(**arguments: Any) -> None:
        ranks = arguments.setdefault("tensor_parallel_size", int(os.environ.get("WORLD_SIZE", 1)))
        silent = ranks > 1 and os.environ.get("RANK", "0") != "0"
        console.quiet = silent
        with redirect_stdout(io.StringIO()) if silent else nullcontext():
            command(**arguments)

    return with_flags(_ARRANGEMENT, "Ranks and contrastive decoding")(run)
