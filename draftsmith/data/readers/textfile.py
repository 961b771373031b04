"""A text file as it was saved, compressed or not and in any Unicode encoding, read in bounded pieces."""

import bz2
import gzip
import io
import json
import lzma
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, TextIO

from draftsmith.data.limits import MAX_ROW_CHARACTERS, TOO_LARGE, BrokenRow
from draftsmith.errors import DraftsmithError

# Where a record is, as in "file, line 3", and its columns or why it has none.
Record = tuple[str, dict[str, Any] | BrokenRow]

_DECOMPRESSORS: dict[bytes, Callable[..., Any]] = {b"\x1f\x8b": gzip.open, b"BZh": bz2.open, b"\xfd7zXZ": lzma.open}
_UNDECODED_BYTE = re.compile("[\udc80-\udcff]")  # what the `surrogateescape` handler leaves


class TextFile:
    def __init__(self, path: Path, stream: TextIO, raw: BinaryIO) -> None:
        self.path = path
        self.raw = raw  # its position tells how much of the stored bytes has been read
        self._stream = stream
        self._line = 1

    def origin(self, line: int) -> str:
        return f"{self.path}, line {line}"

    def error(self, line: int, problem: str) -> DraftsmithError:
        return DraftsmithError(f"{self.origin(line)}: {problem}.")

    def preview(self) -> str:
        """The start of the file, which will be read again."""
        start = self._stream.read(1 << 16)
        self._stream.seek(0)
        return start.lstrip("\ufeff")

    def read(self, characters: int) -> str:
        """The caller checks each row for `undecoded` bytes."""
        return self._stream.read(characters)

    def lines(self) -> Iterator[str]:
        while line := self._stream.readline(MAX_ROW_CHARACTERS + 1):
            if len(line) > MAX_ROW_CHARACTERS:
                raise self.error(self._line, TOO_LARGE)
            yield self._checked(line).lstrip("\ufeff")  # files joined end to end keep their byte-order marks

    def undecoded(self, text: str) -> tuple[int, str] | None:
        """If a byte of `text` is not in the file's encoding, return the lines before it, and the problem."""
        if text.isascii() or not (found := _UNDECODED_BYTE.search(text)):
            return None
        return text.count("\n", 0, found.start()), (
            f"byte 0x{ord(found[0]) & 0xFF:02X} is not valid {self._stream.encoding.removesuffix('-sig').upper()}. "
            "Save the file as UTF-8, or name its encoding after the path, as in PATH,encoding=cp1252"
        )

    def _checked(self, text: str) -> str:
        if fault := self.undecoded(text):
            raise self.error(self._line + fault[0], fault[1])
        self._line += text.count("\n")
        return text


@contextmanager
def open_text(path: Path, encoding: str | None) -> Iterator[TextFile]:
    with path.open("rb") as raw:
        magic = raw.peek(8)
        opener = next((opener for start, opener in _DECOMPRESSORS.items() if magic.startswith(start)), None)
        with opener(raw, "rb") if opener else raw as binary:
            # Although it is in `json`, this detects UTF-8, -16 and -32 in any text that starts with a BOM or ASCII.
            encoding = encoding or json.detect_encoding(binary.read(4))
            binary.seek(0)
            with io.TextIOWrapper(binary, encoding, errors="surrogateescape") as stream:
                yield TextFile(path, stream, raw)
