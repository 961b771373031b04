"""`draftsmith generate`."""

import json
import sys
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console

from draftsmith.cli.arguments import Drafter, Target, with_decoding_flags, with_pair_flags
from draftsmith.options.decoding import Sampling
from draftsmith.progress import console, log, printable

_COLOURS = {"drafter": "green", "lookup": "cyan"}


@with_pair_flags
@with_decoding_flags
def generate(
    drafter: Drafter,
    prompt: Annotated[str, typer.Argument(help="The user's message.")],
    target: Target = None,
    image: Annotated[
        list[Path] | None,
        typer.Option(
            metavar="FILE", exists=True, dir_okay=False, help="An image before the message. It may be repeated."
        ),
    ] = None,
    batch_size: Annotated[
        int | None, typer.Option(hidden=True)
    ] = None,  # accepted, so that a sweep's flags can be pasted
    **flags: Any,
) -> None:
    """Answer a prompt, with any reasoning on stderr. On a terminal, drafter tokens are green and lookup's cyan."""
    from draftsmith.decode.decoder import Decoder

    sampling = Sampling.take(flags, "sampling settings").model_dump(exclude_unset=True)
    decoder = Decoder.from_pretrained(target, drafter, **flags)

    terminal = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    thinking = False
    for chunk in decoder.stream(prompt, images=image, **sampling):
        if chunk.reasoning:
            console.print(printable(chunk.reasoning), style=f"dim {_COLOURS.get(chunk.source, '')}", end="")
        if thinking and not chunk.reasoning:
            console.print("\n")
        thinking = bool(chunk.reasoning)
        if terminal.is_terminal:
            terminal.print(printable(chunk.text), style=_COLOURS.get(chunk.source), end="")
        else:
            sys.stdout.write(chunk.text)
            sys.stdout.flush()
        if result := chunk.result:
            print(*(json.dumps(call) for call in result.tool_calls), sep="\n", flush=True)
            stats = result.stats
            log(
                f"{len(result.token_ids)} tokens, {stats.mean_accepted_length:.2f} per round, "
                f"{stats.tokens_per_second:.1f} per second"
            )
