"""`draftsmith doctor`."""

import json
import os
from typing import TYPE_CHECKING, Annotated, Any

import typer

from draftsmith.cli.arguments import with_flags
from draftsmith.cli.summary import print_table, say
from draftsmith.options.loading import Loading

if TYPE_CHECKING:
    from draftsmith.doctor.diagnosis import Diagnosis

_OUTCOMES = {"passed": "passed", "wrong": "WRONG", "failed": "fell back", "unused": "not used"}


@with_flags(Loading, "Loading", without=["tensor_parallel_size"])
def doctor(
    target: Annotated[str | None, typer.Option(help="A model to check. By default a random one is made.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, which holds no path or text of yours.")] = False,
    **flags: Any,
) -> None:
    """Check the fast paths on this device against their references. The status is 1 if a result is wrong."""
    from draftsmith.doctor.diagnosis import diagnose

    found = diagnose(target, **flags)
    if found.ranks > 1 and os.environ["RANK"] != "0":
        return  # a launcher would end the first rank as soon as another one failed
    if as_json:
        print(json.dumps(found.to_json(), indent=2))
    else:
        _show(found)
    raise typer.Exit(0 if found.ok else 1)


def _show(found: "Diagnosis") -> None:
    from draftsmith.doctor.figures import described, number
    from draftsmith.report.tables import Table

    say(f"{described(found.machine)}\n")
    for subject, checks in found.checks.items():
        rows = [
            [entry.name, _OUTCOMES[entry.status], f"{entry.reason}: {entry.message}" if entry.message else entry.reason]
            for entry in checks
        ]
        print_table(Table([f"On {subject}", "", ""], rows))
    if rows := [[work, number(entry.value), number(entry.limit), entry.path] for work, entry in found.rates.items()]:
        print_table(Table(["Rate", "measured", "this device's limit", "path"], rows))
    say("No result is wrong." if found.ok else "A result is wrong. Report it with the output of --json.", "bold")
