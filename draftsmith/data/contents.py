"""What can be known of a whole source without parsing it all: whether it has changed, and about how long it is.

These functions expect a source that a `Reader` has already opened without an error.
"""

from contextlib import suppress
from pathlib import Path

from draftsmith.data.digests import sha256_of_files
from draftsmith.data.readers import hub
from draftsmith.data.readers.arrow import open_parquet, open_saved
from draftsmith.data.readers.containers import (
    Unfinished,
    data_files,
    is_parquet,
    is_saved_dataset,
    may_be_data,
    open_records,
)
from draftsmith.data.source import Source
from draftsmith.errors import DraftsmithError, first_line

# An estimate parses at most this much text, and assumes that the rest has as many records per byte.
SAMPLED_BYTES, SAMPLED_RECORDS = 32 << 20, 100_000


def file_digests(source: Source) -> list[str]:
    """A digest of each of the source's files."""
    path = Path(source.path).expanduser()
    try:
        if not path.exists():
            files = hub.file_ids(source.path)
            return [files[name] for name in sorted(files) if may_be_data(Path(name))]
        if is_saved_dataset(path):
            return sha256_of_files([Path(file["filename"]) for file in open_saved(path, source.split).cache_files])
        return sha256_of_files(_files(path, source))
    except OSError as error:
        raise DraftsmithError(f"Cannot read {source.path}: {first_line(error)}.") from None


def estimate_records(source: Source) -> float | None:
    """The count is exact for Arrow and Parquet. It is None for a Hub dataset whose size the Hub does not report."""
    path = Path(source.path).expanduser()
    if not path.exists():
        return hub.row_count(source.path, source.config, source.split)
    if is_saved_dataset(path):
        return len(open_saved(path, source.split))

    tabled, texts = 0, []
    for file in _files(path, source):
        if is_parquet(file):
            with open_parquet(file) as table:
                tabled += table.metadata.num_rows
        else:
            texts.append(file)
    return tabled + _text_records(texts, source)


def _files(path: Path, source: Source) -> list[Path]:
    return data_files(path, source.split) if path.is_dir() else [path]


def _text_records(files: list[Path], source: Source) -> float:
    count, before = 0, 0
    for file in files:
        # A file that is cut off is the reader's to report.
        with suppress(Unfinished), open_records(file, source.encoding, source.columns) as (text, records):
            for _ in records:
                count, read = count + 1, before + text.raw.tell()
                if count >= SAMPLED_RECORDS or read >= SAMPLED_BYTES:
                    return count * sum(path.stat().st_size for path in files) / read
        before += file.stat().st_size
    return count
