"""Records from delimited text as spreadsheets save it: any usual delimiter, with titles above the header."""

import csv
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice, tee

from draftsmith.data.limits import MAX_ROW_CHARACTERS, BrokenRow
from draftsmith.data.readers.textfile import Record, TextFile
from draftsmith.data.records.shapes import Columns, has_shape

# The first of these never occurs in text. It stands for a one-column file, whose commas are not delimiters.
_DELIMITERS = "\x1f,;\t|"
_HEADER_LINES = 30
_FENCE = "```"  # closes a table that was copied out of Markdown


@dataclass(frozen=True)
class Header:
    line: int
    delimiter: str
    cells: list[str]


def find_header(preview: str, columns: Columns) -> Header:
    """Find the line and delimiter that give the most known columns, or else the first line with several cells.

    Punctuation in a name is ignored, so `prompt,` is known even if it is not split. Such a tie goes to the most cells.
    """
    candidates = []
    for delimiter in _DELIMITERS:
        width_above = 0
        for number, line in enumerate(preview.split("\n")[:_HEADER_LINES], 1):
            cells = next(csv.reader([line], delimiter=delimiter))
            found, width = columns.match(cells), sum(bool(cell.strip()) for cell in cells)
            # A line with one known word, directly below a line of the same width, is data under an unknown header.
            is_data = len(found) == 1 and 1 < width == width_above
            known = len(found) if has_shape(found) and not is_data else 0
            rank = known, 0 if known else min(width, 2), -number, len(cells) if known else 0
            candidates.append((rank, Header(number, delimiter, cells)))
            width_above = width
    return max(candidates, key=lambda candidate: candidate[0])[1]


def csv_records(file: TextFile, header: Header, columns: Columns) -> Iterator[Record]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    rows = _rows(file, header)
    _, names, _ = next(rows, (0, [], ""))
    known = columns.match(names).values()
    if repeated := [name for name in known if names.count(name) > 1]:
        raise file.error(header.line, f"two columns are named {repeated[0]!r}. Rename one")
    named = max((place for place, name in enumerate(names, 1) if name.strip()), default=0)
    # Unnamed columns after a single named one put delimiters at the end of each line, whose text may be unquoted.
    ending = "" if "".join(names[: named - 1]).strip() else header.delimiter * (len(names) - named)
    for line, cells, text in rows:
        if cells == names or "".join(cells).strip() in ("", _FENCE):
            continue
        text = text.split(header.delimiter, named - 1)[-1].rstrip("\r\n ")
        if named and ending and not text.lstrip(" ").startswith('"'):
            if len(cells) > len(names) and text.endswith(ending):
                cells = [*cells[: named - 1], text.removesuffix(ending)]
            elif "".join(cells[named:]).strip():
                raise file.error(
                    line,
                    f"what follows {header.delimiter!r} may be more of {names[named - 1]!r} or a column without a "
                    f"name. Remove {ending!r} from the end of the header, name that column, or quote the text",
                )
        if len(cells) > len(names) and "".join(cells[named:]).strip():
            remedy = f"Put double quotes around text that contains {header.delimiter!r}"
            yield file.origin(line), BrokenRow(f"the row has {len(cells)} cells and the header {len(names)}. {remedy}")
            continue
        padded = cells + [""] * len(names)
        yield file.origin(line), {name: cell or None for name, cell in zip(names, padded, strict=False)}


def _rows(file: TextFile, header: Header) -> Iterator[tuple[int, list[str], str]]:
    """The header and each row below it: the line on which it starts, its cells and its text."""
    spaced = len(header.cells) > 1 and all(cell.startswith(" ") for cell in header.cells[1:])
    lines, again = tee(islice(file.lines(), header.line - 1, None))
    reader = csv.reader(lines, delimiter=header.delimiter, skipinitialspace=spaced, strict=True)
    line = header.line
    try:
        for cells in reader:
            yield line, cells, "".join(islice(again, header.line + reader.line_num - line))
            line = header.line + reader.line_num
    except csv.Error as error:
        raise file.error(
            line, f"a quoted cell is cut off or malformed ({error}). Close it, and double any quote inside it"
        ) from None
