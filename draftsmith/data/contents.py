"""What can be known of a whole source without parsing it all: whether it has changed, and about how long it is.

Both are asked of a source that a `Reader` has already opened, and so has found no fault with.
"""

from pathlib import Path

from draftsmith.data.digests import sha256_of_files
from draftsmith.data.readers import hub
from draftsmith.data.readers.arrow import open_parquet, open_saved
from draftsmith.data.readers.containers import data_files, is_parquet, is_saved_dataset, may_be_data, open_records
from draftsmith.data.source import Source
from draftsmith.errors import DraftsmithError, first_line

# So much text is parsed, and the rest is taken to have as many records for each byte.
SAMPLED_BYTES, SAMPLED_RECORDS = 32 << 20, 100_000


def file_digests(source: Source) -> list[str]:
    """One for each of its files."""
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
    """Exact for Arrow and Parquet. None for a Hub dataset that neither its card nor the Hub counts."""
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
        with open_records(file, source.encoding, source.columns) as (text, records):
            for _ in records:
                count, read = count + 1, before + text.raw.tell()
                if count >= SAMPLED_RECORDS or read >= SAMPLED_BYTES:
                    return count * sum(each.stat().st_size for each in files) / read
        before += file.stat().st_size
    return count
