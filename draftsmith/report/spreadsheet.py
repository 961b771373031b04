"""CSV files in which text stays text when a spreadsheet opens them."""

import csv
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from draftsmith.files import atomic
from draftsmith.progress import printable


def _cell(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    text = printable(value)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def write_csv(path: Path, rows: Sequence[Mapping[str, Any]]) -> None:
    # The byte-order mark is how Excel knows that a file is UTF-8.
    with atomic(path) as partial, partial.open("w", newline="", encoding="utf-8-sig") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows({key: _cell(value) for key, value in row.items()} for row in rows)
