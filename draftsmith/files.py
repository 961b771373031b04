"""Writing that a kill cannot leave half done, and reading that checks the format version."""

import json
import os
import shutil
import subprocess
import sys
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from filelock import FileLock, Timeout
from pydantic import TypeAdapter, ValidationError
from safetensors import SafetensorError

from draftsmith.errors import DraftsmithError

T = TypeVar("T")

PARTIAL = ".partial-"

_adapter: Callable[[Any], TypeAdapter[Any]] = cache(TypeAdapter)


class Damage(DraftsmithError):
    """A stored file is not as it was written. Whoever can rebuild it reports `problem` with another remedy."""

    def __init__(self, problem: str) -> None:
        super().__init__(problem)
        self.problem = problem

    def __str__(self) -> str:
        return f"{self.problem}. Restore the file from a copy."


def default_cache() -> Path:
    if named := os.environ.get("DRAFTSMITH_CACHE"):
        return Path(named)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "draftsmith"


def output_path(out: str | os.PathLike[str]) -> Path:
    """An empty name, as an unset shell variable gives, would otherwise mean the working directory."""
    if not os.fspath(out).strip():
        raise DraftsmithError("--out is empty. Name a place for the output.")
    return Path(out).expanduser()


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Report a full or read-only disk as something that the user can fix."""
    try:
        yield
    except (OSError, SafetensorError) as error:
        cause = getattr(error, "strerror", None) or error
        raise DraftsmithError(
            f"Could not write {path}: {cause}. Free some disk space or choose another place, then run the same "
            "command again; what was saved before is intact."
        ) from error


@contextmanager
def atomic(path: Path, *, durable: bool = True) -> Iterator[Path]:
    """Yield a temporary path for a file or a new folder, and rename it to `path` once it is whole.

    With `durable` it also survives a power cut, at the price of waiting for the disk.
    """
    partial = path.with_name(f"{PARTIAL}{uuid.uuid4().hex}")
    with writing(path):
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            yield partial
            if durable:
                _flush(partial)
            partial.replace(path)
        finally:
            remove(partial)


@contextmanager
def removed_if_killed(folder: Path) -> Iterator[None]:
    """A killed process cannot tidy up, so another waits for this one's end of a pipe to close, and then does."""
    script = "import shutil, sys; sys.stdin.read(); shutil.rmtree(sys.argv[1], ignore_errors=True)"
    command = [sys.executable, "-I", "-S", "-c", script, str(folder)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True):
        yield


@contextmanager
def exclusive(lock_file: Path, guarded: Path) -> Iterator[None]:
    """Keep a second process away from `guarded`. The lock dies with its process."""
    lock = FileLock(lock_file)
    with writing(guarded):
        lock_file.parent.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire(blocking=False)
        except Timeout:
            raise DraftsmithError(
                f"Another process is writing {guarded}. Wait for it, or choose another --out."
            ) from None
    try:
        yield
    finally:
        lock.release()


def _flush(path: Path) -> None:
    for file in filter(Path.is_file, [path, *path.rglob("*")]):
        with file.open("r+b") as handle:
            os.fsync(handle.fileno())


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    elif path.exists():
        path.unlink()


def write_text(path: Path, text: str) -> None:
    with atomic(path) as partial:
        partial.write_text(text, encoding="utf-8")


def share_like(model: Path, files: Iterable[Path]) -> None:
    """Give them the permissions of an ordinary new file. safetensors lets only the owner read what it writes."""
    for file in files:
        if file.stat().st_nlink == 1:  # a hard link is somebody else's file too
            shutil.copymode(model, file)


def write_json(path: Path, content: dict[str, Any]) -> None:
    write_text(path, json.dumps(content, indent=2) + "\n")


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise Damage(f"Could not read {path}: {error}") from error
    if not isinstance(content, dict):
        raise Damage(f"{path} does not hold a JSON object")
    return content


def read_versioned(path: Path, version: int) -> dict[str, Any]:
    """Read a JSON object of the given format version, and return it without that key."""
    content = read_json(path)
    _check_version(path, content.pop("format_version", None), version, version)
    return content


def read_record(path: Path, version: int, kind: type[T], oldest: int | None = None) -> T:
    """A JSON object of a format version from `oldest` to `version`, as a dataclass. Other keys are ignored."""
    content = read_json(path)
    if "format_version" not in content:
        raise Damage(f"{path} is damaged (format_version: Field required)")
    _check_version(path, content["format_version"], oldest or version, version)
    try:
        return _adapter(kind).validate_python(content)
    except ValidationError as error:
        first = error.errors()[0]
        raise Damage(f"{path} is damaged ({'.'.join(map(str, first['loc']))}: {first['msg']})") from None


def write_record(path: Path, version: int, record: Any) -> None:
    write_json(path, {"format_version": version, **asdict(record)})


def _check_version(path: Path, found: Any, oldest: int, newest: int) -> None:
    if found not in range(oldest, newest + 1):
        raise DraftsmithError(
            f"{path} has format version {found!r}, and this release reads version {newest}. "
            "If a newer release wrote it, upgrade draftsmith."
        )
