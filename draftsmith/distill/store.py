"""The cache of what a target wrote, shared by every run.

Each entry is one file, named by a digest of all that determined it and renamed into place when whole. So a changed
setting cannot be served stale data, a killed run loses only its unfinished answers, and ranks need no lock.
"""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from draftsmith.data.rows import Example
from draftsmith.errors import DraftsmithError
from draftsmith.files import atomic
from draftsmith.models.identity import digest
from draftsmith.models.loading import Target
from draftsmith.models.model import Features

FORMAT_VERSION = 1


@dataclass(frozen=True, slots=True)
class Entry:
    """A stored example."""

    key: str
    tokens: int


def default_cache() -> Path:
    if named := os.environ.get("DRAFTSMITH_CACHE"):
        return Path(named)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "draftsmith"


class Store:
    def __init__(self, target: Target, cache: str | None = None, *, keeps_features: bool = True) -> None:
        self.target, self.keeps_features = target, keeps_features
        owner = digest(target.identity.fingerprint, str(target.lm.dtype), target.loading.quantization)
        self.root = (Path(cache).expanduser() if cache else default_cache()) / f"v{FORMAT_VERSION}" / owner

    def find(self, key: str) -> Example | None:
        try:
            return Example.from_json(json.loads(self._path("answers", key, ".json").read_bytes()))
        except (OSError, ValueError):  # absent, or emptied by a power cut: either way it is written again
            return None

    def load(self, entry: Entry) -> Example:
        if (example := self.find(entry.key)) is None:
            raise DraftsmithError(
                f"An answer is missing from the cache in {self.root}. Run the same command again to rewrite it. "
                "Several machines need data.cache_dir on a file system that they share."
            )
        return example

    def save(self, key: str, example: Example) -> None:
        with atomic(self._path("answers", key, ".json"), durable=False) as partial:
            partial.write_text(json.dumps(example.to_json()))

    def save_features(self, example: Example, taps: Sequence[int], features: Features) -> None:
        """The last hidden state has a file of its own, since every method reads it whatever else it taps."""
        for layers, tensor in {(): features.hidden, **({tuple(taps): features.tapped} if taps else {})}.items():
            if self.keeps_features:
                with atomic(self._features_path(example, layers), durable=False) as partial:
                    save_file({"states": tensor.cpu().clone(memory_format=torch.contiguous_format)}, partial)

    def cached_features(self, examples: Sequence[Example], taps: Sequence[int]) -> list[Features | None]:
        """On the host. Another thread may call this, to read ahead."""
        return [self._find_features(example, taps) for example in examples]

    def features(
        self, examples: Sequence[Example], taps: Sequence[int], cached: Sequence[Features | None] | None = None
    ) -> Features:
        """The features at every token but each example's last: from the disk, or else from one pass of the target.

        All the ranks that share the target call this together.
        """
        lm, found = self.target.lm, list(self.cached_features(examples, taps) if cached is None else cached)
        missing = [index for index, features in enumerate(found) if features is None]
        for index, features in zip(
            missing, lm.features([examples[at].tokens[:-1] for at in missing], taps), strict=True
        ):
            self.save_features(examples[index], taps, features)
            found[index] = features
        return Features.join([features.to(lm.device) for features in found if features is not None])

    def _find_features(self, example: Example, taps: Sequence[int]) -> Features | None:
        if not self.keeps_features:
            return None
        try:
            hidden = load_file(self._features_path(example, ()))["states"]
            return Features(hidden, load_file(self._features_path(example, taps))["states"] if taps else hidden[:, :0])
        except (OSError, SafetensorError):
            return None

    def _features_path(self, example: Example, taps: Sequence[int]) -> Path:
        return self._path("features", digest(example.tokens, taps), ".safetensors")

    def _path(self, kind: str, key: str, suffix: str) -> Path:
        return self.root / kind / key[:2] / f"{key}{suffix}"
