"""From a path or a Hub id to its records: which files to read, and what each one is."""

import lzma
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path

from draftsmith.data.limits import CutOff, NothingSelected
from draftsmith.data.readers.arrow import parquet_records, saved_records
from draftsmith.data.readers.csvfile import csv_records, find_header
from draftsmith.data.readers.hub import HUB_ID, hub_records
from draftsmith.data.readers.jsonfile import json_records
from draftsmith.data.readers.textfile import Record, TextFile, open_text
from draftsmith.data.records.shapes import Columns, has_shape, is_log
from draftsmith.errors import DraftsmithError

_JSON, _TABLE = (".jsonl", ".json", ".ndjson"), (".csv", ".tsv")
_SUFFIXES = (*_JSON, *_TABLE, ".parquet", ".txt")
_FORMATS = "JSONL, JSON, CSV, TSV, Parquet or plain text"
_NOT_DATA = re.compile(r"\.|__MACOSX$|(readme|license|dataset_infos?)(\.|$)", re.IGNORECASE)
_ROTATION = r"(?:(?<=\.jsonl)|(?<=\.json)|(?<=\.ndjson)|(?<=\.log))[.-]\d[\dtz_:-]*$"
_SAMPLED_RECORDS = 20
_DAMAGE = OSError, EOFError, UnicodeError, zlib.error, lzma.LZMAError
_STARTS_AS_JSON = re.compile(r'\s*(\[\s*)*\{\s*"|\s*\[\s*"')


class Unfinished(DraftsmithError):
    """A compressed file ends too early."""


def records(
    name: str, *, split: str | None, config: str | None, encoding: str | None, columns: Columns
) -> Iterator[Record]:
    path = Path(name).expanduser()
    try:
        if is_on_hub(name):
            yield from hub_records(name, config, split)
        elif not path.exists():
            raise DraftsmithError(f"There is no file or folder {name}. Give a path, or a Hub id such as owner/name.")
        elif config:
            raise DraftsmithError(f"{name} is local, and only Hub datasets have configs. Leave out config={config}.")
        elif is_saved_dataset(path):
            yield from saved_records(path, split)
        elif path.is_dir():
            for file in _each_once(path, split):
                yield from _file_records(file, encoding, columns)
        elif split:
            raise DraftsmithError(f"{name} is one file and has no splits. Leave out split={split}.")
        elif not path.is_file():
            raise DraftsmithError(f"{name} is a pipe or a device, which cannot be read twice. Save it to a file.")
        else:
            yield from _file_records(path, encoding, columns)
    except OSError as error:
        raise DraftsmithError(f"Cannot read {name}: {error}.") from None


def _each_once(folder: Path, split: str | None) -> Iterator[Path]:
    """Logs may be renamed while they are read. So files are known by their inodes, and the folder is listed twice."""
    taken = set()
    for file in (file for _ in range(2) for file in data_files(folder, split) if file.exists()):
        if (identity := ((status := file.stat()).st_dev, status.st_ino or file)) not in taken:
            taken.add(identity)
            yield file


def is_on_hub(name: str) -> bool:
    return bool(HUB_ID.fullmatch(name)) and _suffix(Path(name)) not in _SUFFIXES and not Path(name).exists()


def is_saved_dataset(path: Path) -> bool:
    return (path / "dataset_dict.json").exists() or ((path / "state.json").exists() and any(path.glob("*.arrow")))


def is_parquet(path: Path) -> bool:
    with path.open("rb") as raw:
        return raw.read(4) == b"PAR1" or _suffix(path) == ".parquet"


def may_be_data(path: Path) -> bool:
    """`path` is relative to a dataset's folder."""
    return not any(map(_NOT_DATA.match, path.parts))


def _suffix(path: Path) -> str:
    """The suffix before those of compression and rotation, as in `requests.jsonl.2.gz` or `a.log-20260301`."""
    return Path(re.sub(_ROTATION, "", re.sub(r"\.(gz|bz2|xz)$", "", path.name.lower()))).suffix


def _holds_data(file: Path) -> bool:
    """A `.log` file counts only if it holds requests, since a program's messages often lie beside the data."""
    if _suffix(file) != ".log":
        return _suffix(file) in _SUFFIXES
    try:
        with open_text(file, None) as text:
            first = islice(json_records(text, Columns()), _SAMPLED_RECORDS)
            return any(isinstance(record, dict) and is_log(record) for _, record in first)
    except (*_DAMAGE, DraftsmithError):
        return False


def data_files(folder: Path, split: str | None) -> list[Path]:
    """The data files at any depth. As in `datasets`, a word in a file's path names its split."""
    files = [
        file
        for file in sorted(folder.rglob("*"))
        if file.is_file() and may_be_data(file.relative_to(folder)) and _holds_data(file)
    ]

    def named(words: str) -> list[Path]:
        pattern = re.compile(rf"(?<![a-z])({words})(?![a-z])", re.IGNORECASE)
        return [file for file in files if pattern.search(str(file.relative_to(folder)))]

    if split:
        files = named(re.escape(split))
    elif training := named("train"):
        held_out = set(named("test|validation|valid|val|dev|eval")) - set(training)
        files = [file for file in files if file not in held_out]
    if not files:
        which = f" with {split!r} in its name" if split else ""
        raise NothingSelected(f"The folder {folder} has no data file{which}. Draftsmith reads {_FORMATS}.")
    return files


def _file_records(path: Path, encoding: str | None, columns: Columns) -> Iterator[Record]:
    if is_parquet(path):
        yield from parquet_records(path)
        return
    try:
        with open_records(path, encoding, columns) as (_, found):
            yield from found
    except Unfinished:  # A rotated log may still be being compressed.
        yield str(path), CutOff("the file is cut off or damaged. Save or download it again")


@contextmanager
def open_records(path: Path, encoding: str | None, columns: Columns) -> Iterator[tuple[TextFile, Iterator[Record]]]:
    try:
        with open_text(path, encoding) as file:
            yield file, _text_records(file, columns)
    except EOFError as error:
        raise Unfinished(f"{path} is cut off or damaged ({error}). Save or download it again.") from None
    except _DAMAGE as error:
        raise DraftsmithError(f"{path} is cut off or damaged ({error}). Save or download it again.") from None


def _text_records(file: TextFile, columns: Columns) -> Iterator[Record]:
    """Choose the reader by the content before the suffix, since files are often misnamed."""
    preview, suffix = file.preview(), _suffix(file.path)
    if "\0" in preview:
        raise file.error(
            preview.count("\n", 0, preview.index("\0")) + 1,
            f"there is a NUL byte, so the file is damaged or is binary, like a workbook. Save it as {_FORMATS}",
        )
    if suffix in _JSON or _STARTS_AS_JSON.match(preview):
        return json_records(file, columns)
    header = find_header(preview, columns)
    fields = columns.match(header.cells)
    if suffix in _TABLE or (has_shape(fields) and (len(fields) > 1 or header.line == 1)):
        return csv_records(file, header, columns)
    if suffix not in (".txt", "") and preview.strip():
        raise DraftsmithError(f"{file.path} is not in a known format. Save it as {_FORMATS} (.txt).")
    column = columns.text or "prompt"
    return (
        (file.origin(number), {column: line.strip()}) for number, line in enumerate(file.lines(), 1) if line.strip()
    )
