"""The report of a drafter in service: its acceptance over the generations."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from draftsmith.data.records.times import shown
from draftsmith.progress import with_interval
from draftsmith.report import charts
from draftsmith.report.page import render
from draftsmith.report.tables import Table

_TRAFFIC = {"on_newest": "the newest requests", "on_earlier": "earlier traffic"}


def generations_table(generations: Sequence[Mapping[str, Any]]) -> Table:
    def change(found: Mapping[str, Any] | None) -> str:
        if not found:
            return "not measured"
        return f"{found['a']:.2f} to {found['b']:.2f}, {with_interval(found['difference'], found['interval'])}"

    rows = [
        [
            f"{found['number']}, from {found['parent']}",
            shown(found["time"]),
            f"{found['rows']:,}",
            *(change(found[traffic]) for traffic in _TRAFFIC),
            "yes" if found["promoted"] else "no",
        ]
        for found in generations
        if found["parent"] is not None
    ]
    return Table(["generation", "ended", "requests", *(f"τ on {name}" for name in _TRAFFIC.values()), "promoted"], rows)


def write_generations_report(folder: Path, generations: Sequence[Mapping[str, Any]], current: int) -> None:
    compared = [found for found in generations if found["on_newest"]]
    series = {
        name: [(found["number"], found["on_newest"][side]) for found in compared]
        for side, name in (("a", "the drafter in service"), ("b", "the refreshed one"))
    }
    serving = next(found for found in generations if found["number"] == current)
    render(
        folder,
        verdict=f"Generation {current} is in service.",
        subject=f"A drafter for {serving['target']}",
        remarks=["Each row replays a generation and its parent as chains on the same answers."],
        commands=list(filter(None, [serving["command"]])),
        headline=[generations_table(generations)],
        charts=[charts.curves("Tokens per round on each refresh's newest requests", series, "generation")]
        if compared
        else [],
        tables=[],
        samples=[],
        footer="Brackets are 95% bootstrap intervals over prompts.",
    )
