"""Printing results."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import rich.table
import typer
from rich.console import Console

from draftsmith.progress import log, printable

if TYPE_CHECKING:
    from draftsmith.evaluate.comparison import Comparison
    from draftsmith.evaluate.results import Evaluation
    from draftsmith.report.tables import Table

_PIPED_WIDTH = 200


def say(text: str = "", style: str | None = None) -> None:
    _console().print(printable(text), style=style, soft_wrap=True)


def print_table(table: "Table") -> None:
    drawn = rich.table.Table(box=None, pad_edge=False)
    for heading in table.headings:
        drawn.add_column(heading, overflow="fold")
    for row in table.rows:
        drawn.add_row(*map(printable, row))
    _console().print(drawn)
    say()


def print_summary(evaluation: "Evaluation", in_detail: bool = False) -> None:
    from draftsmith.report import tables
    from draftsmith.report.verdict import conditions, remarks, verdict

    say(f"{evaluation.drafter} for {evaluation.target}", "bold")
    say(f"{conditions(evaluation)}\n")
    for table in (*tables.methods(evaluation), *tables.leading(evaluation)):
        print_table(table)
    for table in (*tables.breakdowns(evaluation), *tables.latencies(evaluation)) if in_detail else ():
        print_table(table)
    for remark in remarks(evaluation):
        say(remark)
    say(verdict(evaluation), "bold")


def print_comparison(comparison: "Comparison") -> None:
    from draftsmith.report.tables import compared
    from draftsmith.report.verdict import on_comparison

    say("A is {}, and B is {}, for {}\n".format(*comparison.drafters, comparison.target), "bold")
    print_table(compared(comparison))
    *remarks, verdict = on_comparison(comparison)
    for remark in remarks:
        say(remark)
    say(verdict, "bold")


@contextmanager
def resumable() -> Iterator[None]:
    """End with the signal's status if training was interrupted."""
    from draftsmith.train.interrupts import Interrupted

    try:
        yield
    except Interrupted as signal:
        log("Saved a checkpoint. Run the same command again to resume.")
        raise typer.Exit(128 + signal.number) from None


def _console() -> Console:
    return Console(markup=False, highlight=False, emoji=False, width=None if Console().is_terminal else _PIPED_WIDTH)
