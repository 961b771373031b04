"""The output of `regenerate`, written so that killing the process neither loses nor duplicates a row.

Rows are appended to FILE.partial as they finish, each with its index. At the end FILE is written, in the source's
order. FILE.meta.json records the data and settings that the rows were made from.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from draftsmith.errors import DraftsmithError
from draftsmith.files import atomic, exclusive, read_versioned, write_json, writing

FORMAT_VERSION = 1


class Journal:
    def __init__(self, out: Path, origin: dict[str, Any]) -> None:
        self.out, self.origin = out, json.loads(json.dumps(origin))
        self._partial, self._meta = (out.with_name(f"{out.name}.{end}") for end in ("partial", "meta.json"))
        self._offsets: dict[int, int] = {}  # This maps a row's index to the offset of its line.
        self._file: BinaryIO | None = None

    def __contains__(self, index: int) -> bool:
        return index in self._offsets

    def __len__(self) -> int:
        return len(self._offsets)

    @property
    def complete(self) -> bool:
        return self.out.exists() and not self._partial.exists()

    def check(self) -> None:
        """Refuse to touch an output that was made from another source or with other settings."""
        has_rows = self.out.exists() or (self._partial.exists() and self._partial.stat().st_size)
        if has_rows and not (self._meta.exists() and read_versioned(self._meta, FORMAT_VERSION) == self.origin):
            found = self.out if self.out.exists() else self._partial
            raise DraftsmithError(f"{found} was made from other data or settings. Choose another --out, or remove it.")

    @contextmanager
    def opened(self) -> Iterator[None]:
        with exclusive(self._partial.with_suffix(".lock"), self.out):
            self.check()
            write_json(self._meta, {"format_version": FORMAT_VERSION, **self.origin})
            with writing(self._partial):
                self._file = self._partial.open("a+b", buffering=0)
            with self._file:
                self._recover()
                yield

    def add(self, index: int, row: dict[str, Any]) -> None:
        assert self._file
        line = json.dumps([index, row]).encode() + b"\n"
        self._offsets[index] = self._file.seek(0, 2)
        with writing(self._partial):
            while line:
                line = line[self._file.write(line) :]

    def finish(self, total: int) -> None:
        """Write the output. If some of the `total` rows are missing, the journal is kept for another attempt."""
        offsets = [offset for _, offset in sorted(self._offsets.items())]
        with atomic(self.out) as partial, partial.open("wb") as rows, self._partial.open("rb") as journal:
            for offset in offsets:
                journal.seek(offset)
                text = json.dumps(json.loads(journal.readline())[1], ensure_ascii=False)
                rows.write(text.encode(errors="backslashreplace") + b"\n")
        if len(offsets) == total:
            self._partial.unlink()

    def _recover(self) -> None:
        """Index the complete lines, and truncate a last line that a kill left unfinished."""
        assert self._file
        end = 0
        with self._partial.open("rb") as journal:
            for line in journal:
                try:
                    index, _ = json.loads(line if line.endswith(b"\n") else "")
                except ValueError:
                    break
                self._offsets[index] = end
                end += len(line)
        self._file.truncate(end)
