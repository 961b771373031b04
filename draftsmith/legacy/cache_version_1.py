"""The cache as format version 1 kept it, with a file for each entry. It is read in place and never written."""

import json
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from draftsmith.data.rows import Example
from draftsmith.progress import warn


class FileCache:
    def __init__(self, root: Path) -> None:
        self.root, self._warned = root, False

    def answer(self, key: str) -> list[int] | None:
        if not (path := self._path("answers", key, ".json")).is_file():
            return None
        try:
            example = Example.from_json(json.loads(path.read_bytes()))
            return list(example.tokens[example.mask.index(True) :])
        except (OSError, ValueError, KeyError, TypeError):
            self._report(path)
            return None

    def states(self, key: str) -> Tensor | None:
        if not (path := self._path("features", key, ".safetensors")).is_file():
            return None
        try:
            states = load_file(path)["states"]
        except (OSError, SafetensorError, KeyError):
            self._report(path)
            return None
        # There is no checksum, but a model's states are finite and are never all zero at a token.
        if states.isfinite().all() and states.any(dim=1).all():
            return states
        self._report(path)
        return None

    def _path(self, kind: str, key: str, suffix: str) -> Path:
        return self.root / kind / key[:2] / f"{key}{suffix}"

    def _report(self, path: Path) -> None:
        if not self._warned:
            self._warned = True
            warn(f"The cache's {path} is damaged. It is computed again, and so is any other entry that is.")
