"""Writing and reading Draftsmith's own Arrow files, which `datasets` can also open, and their checksums."""

import hashlib
from collections.abc import Iterable, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, cast

import numpy as np
import pyarrow as pa
from xxhash import xxh3_64

_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"


def write_shard(path: Path, schema: Any, batches: Iterable[Any]) -> str:
    """Write record batches as an Arrow stream. Returns the checksum of the bytes written."""
    checksum = xxh3_64()
    with path.open("wb") as file:
        for message in chain([schema.serialize()], (batch.serialize() for batch in batches), [_END_OF_STREAM]):
            checksum.update(message)
            file.write(message)
    return checksum.hexdigest()


def read_shard(path: Path) -> list[Any]:
    """The file's record batches, memory-mapped."""
    from datasets import Dataset  # Importing it takes a second, and decoding does not need it.

    return Dataset.from_file(str(path)).data.to_batches()


def checksum_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, cast(Any, xxh3_64)).hexdigest()


def list_column(rows: Sequence[np.ndarray]) -> Any:
    """An Arrow column of lists, from numpy arrays of one type."""
    return pa.ListArray.from_arrays(np.cumsum([0, *map(len, rows)], dtype=np.int32), np.concatenate(rows))
