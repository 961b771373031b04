"""The cache of a target's answers and their features, which all runs share.

An entry's key is a digest of everything that determined the entry, so a changed setting never gets stale data.
"""

from collections.abc import Sequence
from datetime import date, datetime
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from draftsmith.data.rows import Example
from draftsmith.distill import float8
from draftsmith.distill.arrays import FORMAT_VERSION, ArrayCache
from draftsmith.distill.teacher import Teacher
from draftsmith.distill.tensors import TensorCache
from draftsmith.files import default_cache, write_text
from draftsmith.legacy.cache_version_1 import FileCache
from draftsmith.models.loading.identity import digest
from draftsmith.models.model import Features


def cache_home(named: str | None) -> Path:
    return Path(named).expanduser() if named else default_cache()


class Store:
    def __init__(
        self, teacher: Teacher, cache: str | None = None, *, keeps_features: bool = True, in_float8: bool = False
    ) -> None:
        self.teacher, self.keeps_features, self.in_float8 = teacher, keeps_features, in_float8
        self.target = target = teacher.target
        home = cache_home(cache)
        loaded_as = str(target.lm.dtype), target.loading.quantization
        owner = digest(target.identity.fingerprint, *loaded_as, *teacher.cache_key(home))
        self.root = home / f"v{FORMAT_VERSION}" / owner
        self._answers = ArrayCache(self.root / "answers", "answer_ids", np.int32)
        self._states = TensorCache(self.root / "features")
        self._refused: set[tuple[int, ...]] = set()
        self._version_1 = FileCache(home / "v1" / owner)

    def first_day(self) -> datetime:
        """Return the day on which this cache was first used.

        A chat template that prints the date is given this one, so that prompts do not change from day to day.
        """
        try:
            return datetime.fromisoformat((self.root / "date").read_text())
        except (OSError, ValueError):
            write_text(self.root / "date", today := date.today().isoformat())
            return datetime.fromisoformat(today)

    def find(self, key: str) -> list[int] | None:
        """Return an answer's tokens. The prompt is not stored, since the caller already has it."""
        tokens = next(self._answers.find(key), None)
        return self._version_1.answer(key) if tokens is None else tokens.tolist()

    def save(self, key: str, tokens: Sequence[int]) -> None:
        self._answers.append(key, np.array(tokens))

    def seal(self) -> None:
        """Move the saved entries into Arrow shards. They survive a kill even before this is called."""
        self._answers.seal()
        self._states.index.seal()

    def save_features(self, example: Example, taps: Sequence[int], features: Features) -> Features:
        """Cache the features, and return them as the cache will, so that every epoch trains on the same numbers.

        The last hidden state is a separate entry, because every method reads it.
        """
        if not self.keeps_features:
            return features
        hidden = self._save_states(example, (), features.hidden)
        return Features(hidden, self._save_states(example, taps, features.tapped) if taps else features.tapped)

    def cached_features(self, examples: Sequence[Example], taps: Sequence[int]) -> list[Features | None]:
        """Return the cached features, on the host. Another thread may call this to read ahead."""
        if not self.keeps_features:
            return [None] * len(examples)
        found = [self._find_features(example, taps) for example in examples]
        if any(features is None for features in found):
            self._states.index.refresh()  # Another rank may have cached them in an earlier epoch.
        return [
            features or self._find_features(example, taps) for example, features in zip(examples, found, strict=True)
        ]

    def features(
        self, examples: Sequence[Example], taps: Sequence[int], cached: Sequence[Features | None] | None = None
    ) -> Features:
        """Return the features of every token but each example's last, joined on the target's device.

        All the ranks that share the target call this together.
        """
        lm = self.target.lm
        found = self.completed(examples, taps, self.cached_features(examples, taps) if cached is None else cached)
        if not found:
            nothing = torch.empty(0, lm.width, dtype=lm.dtype, device=lm.device)
            return Features(nothing, nothing.repeat(1, len(taps)))
        return Features.join([features.to(lm.device) for features in found])

    def completed(
        self, examples: Sequence[Example], taps: Sequence[int], cached: Sequence[Features | None]
    ) -> list[Features]:
        """Return each example's features, asking the teacher at once for all that are not `cached`."""
        missing = [example for example, features in zip(examples, cached, strict=True) if features is None]
        taught = iter(self.teacher.features([example.tokens[:-1] for example in missing], taps))
        return [
            self._received(example, taps, next(taught)) if features is None else features
            for example, features in zip(examples, cached, strict=True)
        ]

    def supervised(self, example: Example) -> Example:
        """Return the example as it is to be trained on. Nothing is supervised in one that the teacher has refused."""
        return Example(example.tokens, (False,) * len(example.tokens)) if example.tokens in self._refused else example

    def _received(self, example: Example, taps: Sequence[int], features: Features | None) -> Features:
        if features is not None:
            return self.save_features(example, taps, features)
        # Zeros keep the example's place in its row, so that every rank still runs the same passes.
        self._refused.add(example.tokens)
        zeros = torch.zeros(len(example.tokens) - 1, self.target.lm.width, dtype=self.target.lm.dtype)
        return Features(zeros, zeros.repeat(1, len(taps)))

    def _find_features(self, example: Example, taps: Sequence[int]) -> Features | None:
        if (hidden := self._find_states(example, ())) is None:
            return None
        tapped = self._find_states(example, taps) if taps else hidden[:, :0]
        return None if tapped is None else Features(hidden, tapped)

    def _find_states(self, example: Example, taps: Sequence[int]) -> Tensor | None:
        stored = self._states.find(key := self._key(example, taps))
        return self._version_1.states(key) if stored is None else self._decoded(stored)

    def _save_states(self, example: Example, taps: Sequence[int], states: Tensor) -> Tensor:
        stored = float8.encoded(states, self.target.lm.width) if self.in_float8 else states
        if self._states.find(key := self._key(example, taps)) is None:
            self._states.save(key, stored)
        return self._decoded(stored)

    def _key(self, example: Example, taps: Sequence[int]) -> str:
        return digest(example.tokens, taps, *["float8"] * self.in_float8)

    def _decoded(self, stored: Tensor) -> Tensor:
        return float8.decoded(stored, self.target.lm.width, self.target.lm.dtype) if self.in_float8 else stored
