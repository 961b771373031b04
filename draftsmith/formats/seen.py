"""Digests of the prompts that a drafter was trained on, so that measuring on one can be warned of."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from itertools import pairwise
from pathlib import Path

import numpy as np

from draftsmith.files import read_record, write_record
from draftsmith.formats.folder import DrafterFolder

FORMAT_VERSION = 1
SEEN = "training-prompts.json"


@dataclass(frozen=True)
class _Seen:
    digests: list[str]
    days: list[str] = field(default_factory=list)  # Templates that print the date were given these.


def _keys(tokens: list[int], ends: Iterable[int]) -> Iterator[str]:
    """Yield the start of `digest(tokens[:end])` for each end, hashing the conversation only once."""
    running = hashlib.sha256(b"[[")
    for start, end in pairwise([0, *ends]):
        running.update(f"{', ' if start else ''}{str(tokens[start:end])[1:-1]}".encode())
        closed = running.copy()
        closed.update(b"]]")
        yield closed.hexdigest()[:12]


def _read(folder: str | Path | None) -> _Seen | None:
    file = Path(folder or "") / SEEN
    return read_record(file, FORMAT_VERSION, _Seen) if folder and file.is_file() else None


def save_seen(
    folder: Path, examples: Iterable[tuple[np.ndarray, np.ndarray]], started_from: str | None, day: datetime
) -> None:
    """An example is its tokens and its mask. Whatever precedes one of its answers is a prompt."""
    earlier = _read(started_from) or _Seen([])
    keys = set(earlier.digests)
    for tokens, mask in examples:
        starts = np.flatnonzero(np.diff(mask.astype(np.int8), prepend=0) == 1).tolist()
        keys.update(_keys(tokens[: max(starts, default=0)].tolist(), starts))
    write_record(folder / SEEN, FORMAT_VERSION, _Seen(sorted(keys), sorted({*earlier.days, day.isoformat()})))


def seen_in_training(folder: DrafterFolder | None, prompts: Sequence[Sequence[int]]) -> int | None:
    """How many of the prompts the drafter was trained on, or None if it does not say."""
    if (seen := _read(folder.path if folder else None)) is None:
        return None
    keys = set(seen.digests)
    return sum(_key(prompt) in keys for prompt in prompts)


def prompts_of(folder: DrafterFolder) -> tuple[Callable[[Sequence[int]], bool], list[datetime]] | None:
    """Return a test of whether the drafter trained on a prompt, and the days for which its prompts were rendered."""
    if (seen := _read(folder.path)) is None:
        return None
    keys = set(seen.digests)
    return lambda prompt: _key(prompt) in keys, list(map(datetime.fromisoformat, seen.days))


def _key(prompt: Sequence[int]) -> str:
    return next(_keys(list(prompt), [len(prompt)]))
