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
from draftsmith.distill.arrays import FORMAT_VERSION, ArrayCache
from draftsmith.distill.tensors import TensorCache
from draftsmith.files import default_cache, write_text
from draftsmith.legacy.cache_version_1 import FileCache
from draftsmith.models.loading.identity import digest
from draftsmith.models.loading.target import Target
from draftsmith.models.model import Features


class Store:
    def __init__(self, target: Target, cache: str | None = None, *, keeps_features: bool = True) -> None:
        self.target, self.keeps_features = target, keeps_features
        owner = digest(target.identity.fingerprint, str(target.lm.dtype), target.loading.quantization)
        home = Path(cache).expanduser() if cache else default_cache()
        self.root = home / f"v{FORMAT_VERSION}" / owner
        self._answers = ArrayCache(self.root / "answers", "answer_ids", np.int32)
        self._states = TensorCache(self.root / "features")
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

    def save_features(self, example: Example, taps: Sequence[int], features: Features) -> None:
        """Cache the features. The last hidden state is a separate entry, because every method reads it."""
        for layers, tensor in {(): features.hidden, **({tuple(taps): features.tapped} if taps else {})}.items():
            if self.keeps_features and self._states.find(key := digest(example.tokens, layers)) is None:
                self._states.save(key, tensor)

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
        """Return the features of every token but each example's last, from the disk or from one pass of the target.

        All the ranks that share the target call this together.
        """
        lm, found = self.target.lm, list(self.cached_features(examples, taps) if cached is None else cached)
        missing = [index for index, features in enumerate(found) if features is None]
        for index, features in zip(
            missing, lm.features([examples[at].tokens[:-1] for at in missing], taps), strict=True
        ):
            self.save_features(examples[index], taps, features)
            found[index] = features
        if not found:
            nothing = torch.empty(0, lm.width, dtype=lm.dtype, device=lm.device)
            return Features(nothing, nothing.repeat(1, len(taps)))
        return Features.join([features.to(lm.device) for features in found if features is not None])

    def _find_features(self, example: Example, taps: Sequence[int]) -> Features | None:
        if (hidden := self._find_states(example, ())) is None:
            return None
        tapped = self._find_states(example, taps) if taps else hidden[:, :0]
        return None if tapped is None else Features(hidden, tapped)

    def _find_states(self, example: Example, taps: Sequence[int]) -> Tensor | None:
        states = self._states.find(key := digest(example.tokens, taps))
        return self._version_1.states(key) if states is None else states
