"""The parts of a corpus. Each replica appends examples to its own part, and the parts are merged in row order.

As a result, the corpus is the same on any number of ranks, and no example passes through a collective.
"""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from xxhash import xxh3_64_intdigest

from draftsmith.data.rows import Example
from draftsmith.data.shards import write_shard
from draftsmith.files import writing
from draftsmith.train.batches.corpus import SCHEMA, Arrays, Examples, Shard, arrays_of, record_batches
from draftsmith.train.batches.image_folder import ImageFolder

_EXTRA = {"row": pa.int64(), "content": pa.uint64()}  # Validation rows have negative indices.


def write_part(path: Path, rows: Iterable[tuple[int, list[Example]]]) -> Shard:
    """Write one part. `rows` yields each row's index together with its examples, in any order."""

    def labelled() -> Iterator[tuple[Any, ...]]:
        for index, examples in rows:
            for example in examples:
                ImageFolder(path.parent).add(example.tokens)
                tokens, mask = arrays_of(example)
                yield tokens, mask, index, xxh3_64_intdigest(tokens.tobytes() + mask.tobytes())

    with writing(path):
        path.parent.mkdir(exist_ok=True)
        schema = pa.schema([*SCHEMA, *_EXTRA.items()])
        return Shard(path.name, write_shard(path, schema, record_batches(labelled(), _EXTRA)))


class Merged:
    """The merged parts in a folder. Training uses the rows with an index below `rows`, without duplicate examples."""

    def __init__(self, folder: Path, parts: Sequence[Shard], rows: int) -> None:
        batches = [batch for part in parts for batch in part.open(folder)]
        self._examples = Examples(batches)
        indices, contents = (
            pa.chunked_array([batch[name] for batch in batches], kind).to_numpy() for name, kind in _EXTRA.items()
        )
        order = indices.argsort(kind="stable")
        taken = order[(indices[order] >= 0) & (indices[order] < rows)]
        self._training = taken[np.sort(np.unique(contents[taken], return_index=True)[1])]
        self._validation = order[indices[order] < 0]
        self.usable = len(self._training) > 0 and len(self._validation) > 0

    @property
    def lengths(self) -> np.ndarray:
        """The tokens of each training example."""
        return np.array(self._examples.lengths)[self._training]

    def training(self, indices: np.ndarray | slice = slice(None)) -> Iterator[Arrays]:
        return map(self._examples.arrays, self._training[indices])

    def validation(self) -> Iterator[Arrays]:
        return map(self._examples.arrays, self._validation)
