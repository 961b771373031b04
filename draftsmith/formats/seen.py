"""Digests of the prompts that a drafter was trained on, so that measuring on one can be warned of."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from draftsmith.data.rows import Example
from draftsmith.files import read_versioned, write_json
from draftsmith.formats.folder import DrafterFolder
from draftsmith.models.identity import digest

FORMAT_VERSION = 1
SEEN = "training-prompts.json"


def _key(prompt: Sequence[int]) -> str:
    return digest(list(prompt))[:12]


def _read(folder: str | Path | None) -> set[str] | None:
    file = Path(folder or "") / SEEN
    return set(read_versioned(file, FORMAT_VERSION)["digests"]) if folder and file.is_file() else None


def save_seen(folder: Path, examples: Iterable[Example], started_from: str | None) -> None:
    keys = {_key(example.tokens[: example.mask.index(True)]) for example in examples} | (_read(started_from) or set())
    write_json(folder / SEEN, {"format_version": FORMAT_VERSION, "digests": sorted(keys)})


def seen_in_training(folder: DrafterFolder | None, prompts: Sequence[Sequence[int]]) -> int | None:
    """How many of the prompts the drafter was trained on, or None if it does not say."""
    keys = _read(folder.path if folder else None)
    return None if keys is None else sum(_key(prompt) in keys for prompt in prompts)
