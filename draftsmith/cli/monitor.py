"""`draftsmith monitor`."""

import json
import time
from typing import TYPE_CHECKING, Annotated

import typer

from draftsmith.cli.arguments import ENGINE_NAMES
from draftsmith.cli.summary import say
from draftsmith.progress import log, warn

if TYPE_CHECKING:
    from draftsmith.health.watch import Interval


def monitor(
    drafter: Annotated[str, typer.Argument(help="The run or the export that the engine serves: a folder or a Hub id.")],
    endpoint: Annotated[
        list[str], typer.Option(metavar="URL", help=f"A server of {ENGINE_NAMES}. Repeat it for each replica.")
    ],
    interval: Annotated[float | None, typer.Option(help="The seconds between readings. By default 30.")] = None,
    seconds: Annotated[
        float | None,
        typer.Option("--for", metavar="SECONDS", help="End after this time, with status 1 if acceptance has fallen."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print a line of JSON for each interval.")] = False,
) -> None:
    """Watch a live engine's acceptance against the figure recorded in training. It sends no prompts."""
    from draftsmith.pipeline.monitoring import monitor_drafter

    last = None
    for found in monitor_drafter(drafter, endpoint=endpoint, interval=interval, seconds=seconds):
        if as_json:
            print(json.dumps(found.to_dict()), flush=True)
        else:
            say(_line(found))
        if found.causes and not (last and last.verdict == found.verdict):
            warn(found.causes)
        last = found
    if last and last.verdict == "unknown":
        log("There were too few rounds, or there is no recorded figure, so nothing can be said of a drift.")
    if last and last.has_fallen:
        raise typer.Exit(1)


def _line(found: "Interval") -> str:
    parts = ["no drafts" if found.running or all(one["state"] == "down" for one in found.replicas.values()) else "idle"]
    if length := found.mean_accepted_length:
        parts = [f"τ {length:.2f} in {found.rounds:,} rounds"]
        parts += [f"recorded {found.expected:.2f}"] if found.expected else []
        if found.break_even:
            parts.append(f"{'below' if length < found.break_even else 'above'} break-even {found.break_even:.2f}")
        if found.cumulative_acceptance:
            parts.append("by position " + " ".join(f"{share:.0%}" for share in found.cumulative_acceptance))
    parts.append(f"{found.running} running")
    for name, replica in found.replicas.items():
        stands_out = len(found.replicas) > 1 and replica["verdict"] in ("drifted", "broken")
        parts += [f"{name} {replica['state']}"] * (replica["state"] != "up")
        parts += [f"{name} {replica['verdict']}"] * stands_out
    return f"{time.strftime('%H:%M:%S', time.localtime(found.time))}  {found.verdict:<8}{', '.join(parts)}"
