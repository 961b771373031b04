"""The examples of one run, as memory-mapped Arrow shards and a manifest with their counts and checksums.

Answers depend on more than a recipe can pin down, such as a template that prints the date, or rounding that varies with
the batch. A resumed run therefore reads what it was trained on instead of writing it again. The same examples always
give the same bytes.
"""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from itertools import accumulate, chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from draftsmith.data.rows import Example
from draftsmith.data.shards import checksum_of, list_column, read_shard, write_shard
from draftsmith.files import Damage, atomic, read_record, write_record
from draftsmith.models.loading.identity import digest
from draftsmith.train.batches.image_folder import ImageFolder

FORMAT_VERSION = 2
MANIFEST = "manifest.json"
BATCH_TOKENS, SHARD_BATCHES = 1 << 20, 256  # These sizes make a shard about a gigabyte.
SCHEMA = pa.schema({"input_ids": pa.list_(pa.int32()), "loss_mask": pa.list_(pa.bool_()), "supervised": pa.int32()})
_COUNTS_SCHEMA = pa.schema({"count": pa.int64()})

# These are an example's tokens and mask, without a Python object for each token.
Arrays = tuple[np.ndarray, np.ndarray]


@dataclass(frozen=True)
class Shard:
    file: str
    checksum: str

    def open(self, folder: Path) -> list[Any]:
        """Verify the shard's checksum, and return its record batches."""
        path = folder / self.file
        try:
            if checksum_of(path) != self.checksum:
                raise Damage(f"{path} {'does not match its checksum' if path.stat().st_size else 'is empty'}")
        except OSError as error:
            raise Damage(f"Could not read {path}: {error.strerror}") from None
        return read_shard(path)


@dataclass(frozen=True)
class _Split:
    examples: int
    tokens: int
    supervised: int
    shards: list[Shard]
    token_counts: Shard  # This shard has a count for each token id.


@dataclass(frozen=True)
class _Manifest:
    training: _Split
    validation: _Split


class Examples:
    """A sequence of examples, read from record batches of `SCHEMA`. It keeps only two numbers per example in memory."""

    def __init__(self, batches: Sequence[Any], counts: Sequence[Any] = (), images: ImageFolder | None = None) -> None:
        self._batches, self._counts, self._images = batches, counts, images
        self._starts = [0, *accumulate(map(len, batches))]
        self.lengths: list[int] = _joined(np.diff(batch["input_ids"].offsets) for batch in batches)
        # For each example, this counts the tokens that are trained on.
        self.supervised: list[int] = _joined(batch["supervised"].to_numpy() for batch in batches)

    def token_counts(self, vocab_size: int) -> Tensor:
        """Return how often each token is supervised, as a [vocabulary] tensor."""
        counts = _joined(batch["count"].to_numpy() for batch in self._counts)
        return torch.tensor(counts + [0] * (vocab_size - len(counts)))

    def arrays(self, index: int) -> Arrays:
        at = bisect_right(self._starts, index := range(len(self))[index]) - 1
        tokens, mask = (self._batches[at][name][index - self._starts[at]].values for name in SCHEMA.names[:2])
        return tokens.to_numpy(), mask.to_numpy(zero_copy_only=False)

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: int) -> Example:
        tokens, mask = self.arrays(index)
        ids = self._images.restored(tokens.tolist()) if self._images and tokens.min() < 0 else tokens.tolist()
        return Example(tuple(ids), tuple(mask.tolist()))

    def __iter__(self) -> Iterator[Example]:
        return map(self.__getitem__, range(len(self)))


class Corpus:
    """A stored corpus. Opening it checks every byte, and raises `Damage` for the first file that has changed."""

    def __init__(self, folder: Path) -> None:
        manifest = read_record(folder / MANIFEST, FORMAT_VERSION, _Manifest)
        self.training, self.validation = _open(folder, manifest.training), _open(folder, manifest.validation)
        self.checksum = digest(asdict(manifest))
        if not self.training:
            raise Damage(f"{folder / MANIFEST} lists no example to train on")

    @staticmethod
    def write(folder: Path, training: Iterable[Example], validation: Iterable[Example]) -> None:
        with atomic(folder) as partial:
            write_corpus(partial, map(arrays_of, training), map(arrays_of, validation))


def arrays_of(example: Example) -> Arrays:
    return np.array(example.tokens, np.int32), np.array(example.mask, bool)


def write_corpus(folder: Path, training: Iterable[Arrays], validation: Iterable[Arrays]) -> str:
    """Write a corpus and return its checksum. The manifest comes last, so a folder without one has no corpus yet."""
    manifest = _Manifest(_write(folder, "training", training), _write(folder, "validation", validation))
    write_record(folder / MANIFEST, FORMAT_VERSION, manifest)
    return digest(asdict(manifest))


def record_batches(examples: Iterable[tuple[Any, ...]], extra: Mapping[str, Any] = {}) -> Iterator[Any]:
    """Group examples into record batches of about `BATCH_TOKENS` tokens.

    Each example is its `Arrays`, followed by a value for each column in `extra`, which maps column names to types.
    """
    examples = iter(examples)
    for first in examples:
        group, size = [first], len(first[0])
        while size < BATCH_TOKENS and (example := next(examples, None)):
            group.append(example)
            size += len(example[0])
        tokens, masks, *others = zip(*group, strict=True)
        supervised = pa.array([np.count_nonzero(mask[1:]) for mask in masks], pa.int32())
        columns = [list_column(tokens), list_column(masks), supervised, *map(pa.array, others, extra.values())]
        yield pa.record_batch(columns, names=[*SCHEMA.names, *extra])


def _write(folder: Path, name: str, examples: Iterable[Arrays]) -> _Split:
    totals, counts = np.zeros(3, np.int64), np.zeros(0, np.int64)

    def counted() -> Iterator[Any]:
        nonlocal totals, counts
        for batch in record_batches(examples):
            tokens, mask = (batch[column].values.to_numpy(zero_copy_only=False) for column in SCHEMA.names[:2])
            totals += len(batch), len(tokens), batch["supervised"].to_numpy().sum()
            more = np.bincount(tokens[mask], minlength=len(counts))
            counts = more + np.pad(counts, (0, len(more) - len(counts)))
            yield batch

    def shard(file: str, schema: Any, batches: Iterable[Any]) -> Shard:
        with atomic(folder / file) as partial:
            return Shard(file, write_shard(partial, schema, batches))

    batches = counted()
    shards = [
        shard(f"{name}-{number:05d}.arrow", SCHEMA, chain([first], islice(batches, SHARD_BATCHES - 1)))
        for number, first in enumerate(batches)
    ]
    by_token = shard(f"counts-{name}.arrow", _COUNTS_SCHEMA, [pa.record_batch([counts], schema=_COUNTS_SCHEMA)])
    rows, tokens, supervised = totals.tolist()
    return _Split(rows, tokens, supervised, shards, by_token)


def _open(folder: Path, split: _Split) -> Examples:
    batches = [batch for shard in split.shards for batch in shard.open(folder)]
    examples = Examples(batches, split.token_counts.open(folder), ImageFolder(folder))
    found = len(examples), sum(examples.lengths), sum(examples.supervised)
    if found != (split.examples, split.tokens, split.supervised):
        raise Damage(
            f"{folder / MANIFEST} counts {split.examples:,} examples of {split.tokens:,} tokens, and the shards that "
            f"it lists hold {found[0]:,} of {found[1]:,}"
        )
    return examples


def _joined(arrays: Iterable[np.ndarray]) -> list[int]:
    return [number for array in arrays for number in array.tolist()]
