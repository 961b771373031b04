"""Markdown tables, ready for docs/."""

from collections.abc import Sequence


def print_table(headings: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    for row in headings, ["---"] * len(headings), *rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)
    print()
