"""A `datasets.Dataset` that the caller holds."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import xxhash
from filelock import FileLock

from draftsmith.data.readers.arrow import choose_split, numbered, undecoded
from draftsmith.data.readers.textfile import Record
from draftsmith.errors import DraftsmithError
from draftsmith.files import atomic, writing

NAME = "the dataset"
_HASHED_ROWS = 256


def checked(dataset: Any) -> Any:
    """The dataset without its format. From a `DatasetDict`, this takes the only split, or else `train`."""
    import datasets

    if isinstance(dataset, datasets.DatasetDict):
        dataset = choose_split(NAME, dataset, None)
    if not isinstance(dataset, datasets.Dataset):
        raise DraftsmithError(
            f"Data is a path or a datasets.Dataset, not {type(dataset).__name__}. Rows are read more than once, so "
            "make one with `Dataset.from_list` or `Dataset.from_generator`."
        )
    if dataset.format["type"] == "custom":
        raise DraftsmithError("The dataset has a transform, which would not be applied. Apply it with `map`.")
    return dataset.with_format(None)


def dataset_records(dataset: Any) -> Iterator[Record]:
    return numbered(NAME, undecoded(checked(dataset)))


def saved_copy(dataset: Any, cache: Path) -> Path:
    """Save the dataset in a folder named by its hash, so that a run on it can be resumed and repeated."""
    dataset, content = checked(dataset), xxhash.xxh3_128()
    if not len(dataset):
        raise DraftsmithError("The dataset is empty.")
    content.update(repr(dataset.features).encode())
    for table in dataset.with_format("arrow").iter(_HASHED_ROWS):
        for batch in table.combine_chunks().to_batches():
            content.update(batch.serialize())
    folder = cache.expanduser().resolve() / "datasets" / content.hexdigest()
    with writing(folder):
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):  # every rank comes here with the same rows
            if not folder.exists():
                with atomic(folder) as partial:
                    dataset.save_to_disk(str(partial))
    return folder
