"""The command line: parses arguments, calls the library, prints."""

import os
import sys
from typing import Annotated

import typer

from draftsmith.cli.compare import compare
from draftsmith.cli.doctor import doctor
from draftsmith.cli.estimate import estimate
from draftsmith.cli.evaluate import evaluate
from draftsmith.cli.export import export
from draftsmith.cli.generate import generate
from draftsmith.cli.inspect import inspect
from draftsmith.cli.monitor import monitor
from draftsmith.cli.refresh import refresh
from draftsmith.cli.regenerate import regenerate
from draftsmith.cli.serve import serve
from draftsmith.cli.sweep import sweep
from draftsmith.cli.train import train
from draftsmith.errors import DraftsmithError, RankLost
from draftsmith.progress import log
from draftsmith.version import __version__

app = typer.Typer(
    help="Train speculative-decoding drafters for any Hugging Face language model, and measure the speedup.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"draftsmith {__version__}")
        raise typer.Exit


@app.callback()
def _common(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass


app.command("train")(train)
app.command("eval")(evaluate)
app.command("compare")(compare)
app.command("sweep")(sweep)
app.command("estimate")(estimate)
app.command("generate")(generate)
app.command("export")(export)
app.command("monitor")(monitor)
app.command("refresh")(refresh)
app.command("serve")(serve)
app.command("inspect")(inspect)
app.command("regenerate")(regenerate)
app.command("doctor")(doctor)


def main() -> None:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    try:
        app(prog_name="draftsmith")
    except DraftsmithError as error:
        log(f"Error: {error}")
        sys.exit(1 if isinstance(error, RankLost) else 2)
