"""Digests of the prompts that a drafter was trained on, so that measuring on one can be warned of."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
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


def _keys(tokens: list[int], ends: Iterable[int]) -> Iterator[str]:
    """Yield the start of `digest(tokens[:end])` for each end, hashing the conversation only once."""
    running = hashlib.sha256(b"[[")
    for start, end in pairwise([0, *ends]):
        running.update(f"{', ' if start else ''}{str(tokens[start:end])[1:-1]}".encode())
        closed = running.copy()
        closed.update(b"]]")
        yield closed.hexdigest()[:12]


def _read(folder: str | Path | None) -> set[str] | None:
    file = Path(folder or "") / SEEN
    return set(read_record(file, FORMAT_VERSION, _Seen).digests) if folder and file.is_file() else None


def save_seen(folder: Path, examples: Iterable[tuple[np.ndarray, np.ndarray]], started_from: str | None) -> None:
    """An example is its tokens and its mask. Whatever precedes one of its answers is a prompt."""
    keys = _read(started_from) or set()
    for tokens, mask in examples:
        starts = np.flatnonzero(np.diff(mask.astype(np.int8), prepend=0) == 1).tolist()
        keys.update(_keys(tokens[: max(starts, default=0)].tolist(), starts))
    write_record(folder / SEEN, FORMAT_VERSION, _Seen(sorted(keys)))


def seen_in_training(folder: DrafterFolder | None, prompts: Sequence[Sequence[int]]) -> int | None:
    """How many of the prompts the drafter was trained on, or None if it does not say."""
    seen = trained_on(folder, prompts)
    return None if seen is None else sum(seen)


def trained_on(folder: DrafterFolder | None, prompts: Sequence[Sequence[int]]) -> list[bool] | None:
    keys = _read(folder.path if folder else None)
    return None if keys is None else [next(_keys(list(prompt), [len(prompt)])) in keys for prompt in prompts]
