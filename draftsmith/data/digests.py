"""The SHA-256 of large files. Each is computed once, and reused while the file's size and times stay the same."""

import hashlib
import json
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from draftsmith.errors import DraftsmithError
from draftsmith.files import default_cache, read_record, write_record

FORMAT_VERSION = 1
REMEMBERED_BYTES = 32 << 20  # Smaller files are quick enough to hash every time.


@dataclass(frozen=True)
class _Note:
    sha256: dict[str, str]  # by `_stamp`


def sha256_of_files(files: Sequence[Path]) -> list[str]:
    """The digests of the files that make up one model or dataset."""
    files = [file.resolve() for file in files]
    if sum(file.stat().st_size for file in files) < REMEMBERED_BYTES:
        return [_sha256(file) for file in files]

    name = hashlib.sha256(json.dumps(list(map(str, files))).encode()).hexdigest()[:32]
    note, stamps = default_cache() / "digests" / f"{name}.json", [_stamp(file) for file in files]
    known: dict[str, str] = {}
    with suppress(DraftsmithError):  # The note may be missing or damaged.
        known = read_record(note, FORMAT_VERSION, _Note).sha256
    with ThreadPoolExecutor() as threads:
        digests = list(threads.map(lambda file, stamp: known.get(stamp) or _sha256(file), files, stamps))
    if (current := dict(zip(stamps, digests, strict=True))) != known:
        with suppress(DraftsmithError):  # The cache may be read-only, and the note is only an optimisation.
            write_record(note, FORMAT_VERSION, _Note(current))
    return digests


def _stamp(file: Path) -> str:
    # `cp -p` and `rsync -t` preserve a file's mtime, so the stamp includes the ctime, which no program can set.
    status = file.stat()
    return f"{file} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def _sha256(file: Path) -> str:
    if file.parent.name == "blobs" and re.fullmatch("[0-9a-f]{64}", file.name):
        return file.name  # the Hub's cache names a large file by this same hash
    with file.open("rb") as handle:
        return hashlib.file_digest(handle, "sha256").hexdigest()
