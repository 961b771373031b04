"""The examples of one run, in a file of its own.

Answers depend on more than a recipe can pin (a template that prints the date, rounding in other batches), so a
resumed run reads what it was trained on instead of writing it again. Only offsets and lengths are held in memory.
"""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
from torch import Tensor

from draftsmith.data.rows import Example
from draftsmith.files import atomic


class Examples:
    """A file with one example on each line."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.lengths: list[int] = []
        self.supervised: list[int] = []  # of each example, its tokens that are trained on
        self._offsets = [0]
        with path.open("rb") as lines:
            for line in lines:
                example = Example.from_json(json.loads(line))
                self.lengths.append(len(example.tokens))
                self.supervised.append(sum(example.mask[1:]))
                self._offsets.append(self._offsets[-1] + len(line))

    @staticmethod
    def write(path: Path, examples: Iterable[Example]) -> None:
        with atomic(path) as partial, partial.open("w") as lines:
            lines.writelines(json.dumps(example.to_json(), separators=(",", ":")) + "\n" for example in examples)

    def token_counts(self, vocab_size: int) -> Tensor:
        """[vocabulary]: how often each token is supervised."""
        counts = torch.zeros(vocab_size, dtype=torch.long)
        for example in self:
            counts.index_add_(0, torch.tensor(example.tokens), torch.tensor(example.mask).long())
        return counts

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: int) -> Example:
        with self.path.open("rb") as lines:
            lines.seek(self._offsets[index])
            return Example.from_json(json.loads(lines.readline()))

    def __iter__(self) -> Iterator[Example]:
        return map(self.__getitem__, range(len(self)))


class Corpus:
    def __init__(self, folder: Path) -> None:
        self.training, self.validation = Examples(folder / "training.jsonl"), Examples(folder / "validation.jsonl")

    @staticmethod
    def write(folder: Path, training: Iterable[Example], validation: Iterable[Example]) -> None:
        with atomic(folder) as partial:
            Examples.write(partial / "training.jsonl", training)
            Examples.write(partial / "validation.jsonl", validation)
