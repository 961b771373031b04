"""Records from Arrow tables: Parquet files, `save_to_disk` folders and any other dataset."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from draftsmith.data.readers.textfile import Record
from draftsmith.errors import DraftsmithError

_BATCH_ROWS = 64


@contextmanager
def open_parquet(path: Path) -> Iterator[Any]:
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            yield file
    except pyarrow.ArrowException as error:
        raise DraftsmithError(f"{path} is not a readable Parquet file. Save or download it again. ({error})") from None


def parquet_records(path: Path) -> Iterator[Record]:
    with open_parquet(path) as file:
        yield from numbered(str(path), (row for rows in file.iter_batches(_BATCH_ROWS) for row in rows.to_pylist()))


def open_saved(folder: Path, split: str | None) -> Any:
    import datasets

    try:
        dataset = datasets.load_from_disk(str(folder))
    except (OSError, ValueError, KeyError) as error:
        raise DraftsmithError(f"{folder} is not a complete `save_to_disk` dataset. Save it again. ({error})") from None
    if isinstance(dataset, dict):
        return choose_split(str(folder), dataset, split)
    if split:
        raise DraftsmithError(f"{folder} has no splits. Leave out split={split}.")
    return dataset


def saved_records(folder: Path, split: str | None) -> Iterator[Record]:
    yield from numbered(str(folder), undecoded(open_saved(folder, split)))


def undecoded(dataset: Any) -> Any:
    """A copy with plain rows. Audio, video and images stay bytes, which need no decoder and take no time."""

    def visit(feature: Any) -> None:
        if hasattr(feature, "embed_storage"):  # Only features that stand for a file have this.
            feature.decode = False
        for inner in (
            feature.values() if isinstance(feature, dict) else filter(None, [getattr(feature, "feature", None)])
        ):
            visit(inner)

    visit((plain := dataset.with_format(None)).info.features)
    return plain


def choose_split(name: str, splits: dict[str, Any], split: str | None) -> Any:
    chosen = split or (next(iter(splits)) if len(splits) == 1 else "train")
    if chosen not in splits:
        raise DraftsmithError(
            f"{name} has no split {chosen!r}. Choose among {', '.join(splits)}, as in {name},split=NAME."
        )
    return splits[chosen]


def numbered(name: str, rows: Iterable[dict[str, Any]]) -> Iterator[Record]:
    for number, row in enumerate(rows, 1):
        yield f"{name}, row {number}", {column: _without_nulls(value) for column, value in row.items()}


def _without_nulls(value: Any) -> Any:
    """Arrow gives every object in a column the keys of all the others, and a template would print those."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value
