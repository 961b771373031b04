"""Records from JSON Lines, JSON arrays and any run of JSON values, one in memory at a time, each with its line."""

import json
import re
from collections.abc import Iterator
from typing import Any

from draftsmith.data.limits import (
    MAX_DEPTH,
    MAX_ROW_CHARACTERS,
    TOO_DEEP,
    TOO_LARGE,
    BrokenRow,
    CutOff,
    check_depth,
)
from draftsmith.data.readers.textfile import Record, TextFile
from draftsmith.data.records.messages import is_message
from draftsmith.data.records.shapes import Columns, has_shape, is_log

_CHUNK = 1 << 16
# These are skipped between rows: commas, the marks left by joining files, comments and Markdown fences.
_GAP = re.compile(r"(?:[\s,\ufeff\x1a]+|(?://|#|```).*)++")
_ARRAY = re.compile(r"\[(?![\w: .,+/-]+\] +\S)")  # It is not a stray line such as `[10:00] restarted`.
_LONGEST_TOKEN = len(r"\ud83d\ude00")


def json_records(file: TextFile, columns: Columns) -> Iterator[Record]:
    for line, value in _Scanner(file).values():
        if isinstance(value, BrokenRow):
            yield file.origin(line), value
        elif isinstance(value, list | str | None):
            yield file.origin(line), {"messages" if isinstance(value, list) else "prompt": value}
        elif not isinstance(value, dict):
            yield (
                file.origin(line),
                BrokenRow(f'a row should be an object such as {{"prompt": "..."}}, not {value!r:.60}'),
            )
        elif rows := _transposed_rows(value, columns) or _enveloped_rows(value, columns):
            for number, row in enumerate(rows, 1):
                yield f"{file.origin(line)}, item {number}", row
        else:
            yield file.origin(line), value


def _transposed_rows(table: dict[str, Any], columns: Columns) -> list[dict[str, Any]]:
    """The rows of a table saved by column: {"prompt": {"0": ...}}, as pandas does, or {"prompt": ["...", "..."]}."""
    if all(isinstance(column, dict) and column and all(map(str.isdigit, column)) for column in table.values()):
        labels = dict.fromkeys(label for column in table.values() for label in column)
        return [{name: column.get(label) for name, column in table.items()} for label in labels]
    if all(isinstance(column, list) for column in table.values()) and len(set(map(len, table.values()))) == 1:
        found = columns.match(table)
        texts = table[found.get("prompt") or found["text"]] if found.keys() & {"prompt", "text"} else []
        if any(isinstance(text, str) for text in texts):
            return [dict(zip(table, cells, strict=True)) for cells in zip(*table.values(), strict=True)]
    return []


def _enveloped_rows(envelope: dict[str, Any], columns: Columns) -> list[dict[str, Any]]:
    """The rows in an object such as {"version": 1, "data": [...]}."""
    if has_shape(columns.match(columns.with_paths(envelope))) or is_log(envelope):
        return []
    lists = [rows for rows in envelope.values() if rows and isinstance(rows, list)]
    tables = [
        rows for rows in lists if all(isinstance(row, dict) for row in rows) and has_shape(columns.match(rows[0]))
    ]
    # Messages under an unknown name may have a `text` each, but are one conversation.
    return tables[0] if len(tables) == 1 and not is_message(tables[0][0]) else []


class _Scanner:
    """Slides a window over the file, and lets the standard decoder parse each row in it."""

    def __init__(self, file: TextFile) -> None:
        self._file = file
        self._decoder = json.JSONDecoder(parse_constant=lambda _: None)  # pandas writes a missing value as NaN
        self._window, self._position, self._line = "", 0, 1

    def values(self) -> Iterator[tuple[int, Any]]:
        """Each top-level value with its first line. A top-level array gives its items.

        A value that cannot be read gives the exception that says why, and reading goes on at the next line.
        """
        in_array = False
        while character := self._skip_gap():
            if character == "]" if in_array else _ARRAY.match(self._window, self._position):
                in_array = not in_array
                self._position += 1
            else:
                yield self._value(in_array)
        if in_array:
            raise self._file.error(self._line, "the JSON array is never closed. The file is cut off: save it again")

    def _skip_gap(self) -> str:
        """The next character that matters, or "" at the end of the file."""
        while self._gap_end() + len("```") > len(self._window):
            # The window may end inside a comment, so its last line is scanned again with what follows.
            self._advance(max(self._position, self._window.rfind("\n", 0, self._gap_end())))
            if len(self._window) - self._position > MAX_ROW_CHARACTERS:
                raise self._file.error(self._line, TOO_LARGE)
            if not self._extend():
                break
        self._advance(self._gap_end())
        return self._window[self._position : self._position + 1]

    def _gap_end(self) -> int:
        gap = _GAP.match(self._window, self._position)
        return gap.end() if gap else self._position

    def _value(self, in_array: bool) -> tuple[int, Any]:
        line = self._line
        try:
            value, end = self._decode()
            if end - self._position > MAX_ROW_CHARACTERS:
                raise BrokenRow(TOO_LARGE)
            if sum(self._window.count(bracket, self._position, end) for bracket in "[{") > MAX_DEPTH:
                check_depth(value)
        except (BrokenRow, RecursionError, ValueError) as error:  # ValueError: an integer with thousands of digits
            problem = TOO_DEEP if isinstance(error, RecursionError) else str(error)
            if in_array:  # Its rows need not be lines, so there is no place at which to go on.
                raise self._file.error(line, problem) from None
            self._skip_line()
            return line, error if isinstance(error, CutOff) else BrokenRow(problem)
        fault = self._file.undecoded(self._window[self._position : end])
        self._advance(end)
        if not (
            in_array or isinstance(value, dict | list | str | None)
        ):  # It may be the date that a message begins with.
            self._skip_line()
        return (line + fault[0], BrokenRow(fault[1])) if fault else (line, value)

    def _skip_line(self) -> None:
        while (end := self._window.find("\n", self._position)) < 0:
            self._advance(len(self._window))
            if not self._extend():
                return
        self._advance(end)

    def _decode(self) -> tuple[Any, int]:
        while True:
            try:
                return self._decoder.raw_decode(self._window, self._position)
            except json.JSONDecodeError as error:
                ran_out = error.msg.startswith("Unterminated") or error.pos + _LONGEST_TOKEN >= len(self._window)
                if ran_out and len(self._window) - self._position > MAX_ROW_CHARACTERS:
                    raise BrokenRow(TOO_LARGE) from None
                if not (ran_out and self._extend()):
                    is_last_line = ran_out and "\n" not in self._window[self._position :]
                    raise (CutOff if is_last_line else BrokenRow)(self._describe(error)) from None

    def _describe(self, error: json.JSONDecodeError) -> str:
        line = self._line + self._window.count("\n", self._position, error.pos)
        near = self._window[max(self._position, error.pos - 30) : error.pos + 10]
        cause = error.msg.removesuffix(" at").removesuffix(" starting")
        where = f"near {near!r}" if line == self._line else f"on line {line}, near {near!r}"
        return f"the row is cut off or is not valid JSON ({cause} {where}). Repair or remove it"

    def _advance(self, position: int) -> None:
        self._line += self._window.count("\n", self._position, position)
        self._position = position

    def _extend(self) -> bool:
        # Doubling keeps the repeated parsing of one long row linear in its length.
        if more := self._file.read(max(_CHUNK, len(self._window) - self._position)):
            self._window, self._position = self._window[self._position :] + more, 0
        return bool(more)
