"""Sources of rows: naming one, reading it, and drawing from several."""

import json
import random
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import lru_cache
from os import PathLike, fspath
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from draftsmith.data.counts import skipped_rows
from draftsmith.data.images.image import NO_FILES, OWN_FILES, Files
from draftsmith.data.limits import MAX_ROW_CHARACTERS, TOO_LARGE, BrokenRow, CutOff, NothingSelected, UnusableRow
from draftsmith.data.readers import hub
from draftsmith.data.readers.containers import is_on_hub, records
from draftsmith.data.readers.in_memory import NAME, dataset_records
from draftsmith.data.readers.textfile import Record
from draftsmith.data.records.messages import UNKNOWN_ROLE
from draftsmith.data.records.shapes import Columns, to_row
from draftsmith.data.records.times import bound
from draftsmith.data.rows import Row
from draftsmith.data.selection import Census, Selection
from draftsmith.errors import DraftsmithError
from draftsmith.progress import warn
from draftsmith.schema import Schema

SHUFFLE_ROWS = 20_000
SHUFFLE_BYTES = 64 << 20
_MAX_REASONS = 20
_HALF_WRITTEN = "a half-written last line"
_PLACE_IN_FILE = re.compile(r", (line|row) \d+(, item \d+)?$")
_KEPT_FOR_EACH = 32  # From a stream of unknown length, up to this many rows are kept for each row that is wanted.
# These columns are read as the settings of a logged request, so they are not reported as ignored.
_SETTINGS = {
    "chat_template_kwargs",
    "temperature",
    "top_p",
    "model",
    "timestamp",
    "max_tokens",
    "max_completion_tokens",
    "usage",
}


class Source(Schema):
    """A file, a folder or a Hub dataset. As a string: the path, then any `,key=value` of the keys or the columns."""

    path: str = Field(min_length=1, description="A file, a folder or a Hub dataset.")
    split: str | None = Field(
        default=None, description="The split of a Hub dataset or a folder. By default it is `train`, or the only one."
    )
    config: str | None = Field(default=None, description="The configuration of a Hub dataset.")
    encoding: str | None = Field(
        default=None,
        description="The text encoding, if it is not UTF-8, UTF-16 or UTF-32. Legacy encodings are never guessed.",
    )
    columns: Columns = Field(
        default=Columns(),
        description="Maps a field to a column, or to a dotted path such as `response.choices.0.message`. An empty "
        "name leaves the field unread.",
    )
    roles: dict[str, Literal["system", "user", "assistant", "tool"]] = Field(
        default_factory=dict, description="Further names for roles, as in `{Qwen3-8B: assistant}`."
    )
    weight: float = Field(default=1, gt=0, description="Its weight in a mix of several sources.")
    where: dict[str, str] = Field(
        default_factory=dict,
        description="Read only the rows with these values, as in `where=model:support-8b`. A field is found at any "
        "depth of a logged request, or by its dotted path.",
    )
    since: str | None = Field(
        default=None, description="Read only the rows from this date or time on, or of at most an age such as `7d`."
    )
    until: str | None = Field(
        default=None, description="Read only the rows before this time or age. A date includes its day, in UTC."
    )
    on_broken: Literal["stop", "skip"] = Field(
        default="stop", description="Whether a broken row stops the command, or is skipped and counted."
    )

    @classmethod
    def from_string(cls, text: str) -> Self:
        """The source that a command-line argument names."""
        return cls.parse(_spelled_out(text), "data source")

    def pinned(self, earlier: str | None = None) -> Self:
        """Pin a Hub dataset to a commit, so that every pass reads the same rows. `earlier` is a path pinned before."""
        return self.model_copy(update={"path": hub.pinned(self.path, earlier)}) if is_on_hub(self.path) else self

    @model_validator(mode="before")
    @classmethod
    def _expand_string(cls, value: Any) -> Any:
        return _spelled_out(value) if isinstance(value, str) else value

    @field_validator("roles", mode="before")
    @classmethod
    def _from_pairs(cls, roles: Any) -> Any:
        """Parse the command line's form, such as `Qwen3-8B:assistant,Ann:user`."""
        return dict(pair.rpartition(":")[::2] for pair in roles.split(",")) if isinstance(roles, str) else roles

    @field_validator("where", mode="before")
    @classmethod
    def _from_conditions(cls, where: Any) -> Any:
        """Parse the command line's form. A value may hold colons, as some models' names do."""
        if isinstance(where, str):
            if not all(re.fullmatch("[^:]+:.*", pair) for pair in where.split(",")):
                raise ValueError(f"{where!r} is not FIELD:VALUE. Write it as in where=model:support-8b")
            return dict(pair.split(":", 1) for pair in where.split(","))
        if isinstance(where, dict):
            return {
                name: value if isinstance(value, str) else json.dumps(value, default=str)
                for name, value in where.items()
            }
        return where

    @field_validator("since", "until", mode="before")
    @classmethod
    def _a_time(cls, text: Any) -> Any:
        """YAML reads a date as an object."""
        if text is not None:
            bound(text := str(text))
        return text

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, encoding: str | None) -> str | None:
        try:
            "a".encode(encoding or "utf-8")
        except LookupError:
            raise ValueError(f"unknown encoding {encoding!r}. Use a name such as utf-8, cp1252 or shift_jis") from None
        return encoding


def _spelled_out(text: str) -> dict[str, Any]:
    keys = [key for key in (*Source.model_fields, *Columns.model_fields) if key not in ("path", "columns")]
    path, *pairs = re.split(rf",({'|'.join(keys)})=", text)
    options = dict(zip(pairs[::2], pairs[1::2], strict=True))
    if conditions := [value for key, value in zip(pairs[::2], pairs[1::2], strict=True) if key == "where"]:
        options["where"] = ",".join(conditions)
    columns = {key: options.pop(key) for key in Columns.model_fields if key in options}
    return {"path": path, "columns": columns, **options}


class Reader:
    """A source's usable rows, streamed. Each pass starts from the top and counts afresh."""

    def __init__(self, source: Source, dataset: Any = None) -> None:
        """If a `dataset` is given, its records are read instead of those at the source's path."""
        self.source, self.dataset, self._is_on_hub = source, dataset, is_on_hub(source.path)
        self.shape: str | None = None
        self.rows = 0
        self.skipped: Counter[str] = Counter()
        self.first_skipped: dict[str, str] = {}  # reason -> the origin of the first row skipped for it
        self.ignored_columns: list[str] = []
        self.selection, self.census = Selection(source.where, source.since, source.until), Census()

    def __iter__(self) -> Iterator[Row]:
        source = self.source
        self.shape, self.rows, self.skipped, self.first_skipped = None, 0, Counter(), {}
        self.selection, self.census = Selection(source.where, source.since, source.until), Census()
        shapes: dict[str, None] = {}
        undecided: list[tuple[str, BrokenRow]] = []  # Until a row has been read, it is not known whether this is a log.
        for origin, record in self._records():
            try:
                if isinstance(record, BrokenRow):
                    raise record
                if not self.selection.takes(record):
                    continue
                shape, row = self._read(record, origin)
            except BrokenRow as problem:
                if isinstance(problem, CutOff) and not self.rows:
                    undecided.append((origin, problem))
                else:
                    self._reject(origin, problem)
                continue
            except UnusableRow as reason:
                self._skip(str(reason), origin)
                continue
            if shape not in shapes:
                shapes[shape] = None
                self.shape = " + ".join(shapes)
            self.rows += 1
            self.census.add(row.logged)
            yield row
        for origin, cut_off in undecided:
            self._reject(origin, cut_off)
        if not self.rows and self.selection.left_out:
            raise NothingSelected(
                f"No row of {source.path} is left by where=, since= and until=. They leave out "
                f"{self.selection.describe()}. Check them with `draftsmith inspect`."
            )
        if not self.rows:
            why = self.describe_skipped() or "It is empty"
            raise (DraftsmithError if self.skipped.keys() - {_HALF_WRITTEN} else NothingSelected)(
                f"{source.path} has no usable row. {why}. Each row needs a prompt, text or input_ids."
            )

    @property
    def is_log(self) -> bool:
        """Whether the rows read so far are logged requests in local files, which may grow or rotate at any time."""
        is_local = self.dataset is None and not self._is_on_hub
        signs = "log" in (self.shape or "").split(" + "), self.census.dates, self.census.models, self.selection.is_timed
        return is_local and any(signs)

    def report(self) -> None:
        """Warn of what was skipped so far, and of what makes these requests a poor sample of one model's traffic."""
        for remark in self.describe_skipped(), self.census.on_models(), self.census.on_structured_output():
            if remark:
                warn(f"{self.source.path}: {remark}")

    def describe_skipped(self) -> str:
        """One line that counts the rows skipped so far, or "" when there are none."""
        total = self.skipped.total()
        reasons = [
            f"{reason}: {count:,}, first at {self.first_skipped[reason]}" for reason, count in self.skipped.items()
        ]
        unknown = [reason.split(" ", 2)[2].strip("'") for reason in self.skipped if reason.startswith(UNKNOWN_ROLE)]
        remedy = f". Map a role after the path, as in PATH,roles={unknown[0]}:assistant" if unknown else ""
        return f"Skipped {total:,} {'row' if total == 1 else 'rows'} ({'; '.join(reasons)}){remedy}" if total else ""

    def _records(self) -> Iterator[Record]:
        if self.dataset is not None:
            return dataset_records(self.dataset)
        source = self.source
        return records(
            source.path, split=source.split, config=source.config, encoding=source.encoding, columns=source.columns
        )

    def _read(self, record: dict[str, Any], origin: str) -> tuple[str, Row]:
        columns = self.source.columns
        record = columns.with_paths(record)
        if record and not self.rows:
            columns.check(record)
        shape, row = to_row(record, columns, self.source.roles, origin, self._files(origin))
        if not self.rows and shape != "log":
            used = {*columns.match(record).values(), *(name.partition(".")[0] for name in columns.named.values())}
            self.ignored_columns = [column for column in record if column not in used | _SETTINGS]
        text = _serialised(row)
        if len(text) > MAX_ROW_CHARACTERS:
            raise BrokenRow(TOO_LARGE)
        try:
            (text + (row.category or "")).encode()
        except UnicodeEncodeError:
            raise UnusableRow("half of a Unicode surrogate pair") from None
        return shape, row

    def _files(self, origin: str) -> Files:
        """An image's path starts from the file that names it. A dataset on the Hub names none of this machine's."""
        if self.dataset is not None:
            return OWN_FILES
        return NO_FILES if self._is_on_hub else _beside(_PLACE_IN_FILE.sub("", origin))

    def _reject(self, origin: str, problem: BrokenRow) -> None:
        is_half_written = isinstance(problem, CutOff) and self.is_log
        if self.source.on_broken == "stop" and not is_half_written:
            remedy = " To skip such rows, add on_broken=skip after the path." * bool(self.rows)
            raise DraftsmithError(f"{origin}: {problem}.{remedy}") from None
        self._skip(_HALF_WRITTEN if is_half_written else "broken", origin)

    def _skip(self, reason: str, origin: str) -> None:
        if reason not in self.skipped and len(self.skipped) >= _MAX_REASONS:
            reason = "other reasons"
        self.skipped[reason] += 1
        self.first_skipped.setdefault(reason, origin)


@lru_cache(maxsize=1)
def _beside(file: str) -> Files:
    return Files(Path(file) if Path(file).is_dir() else Path(file).parent)


def reader_of(data: Any) -> Reader:
    """A reader for a `datasets.Dataset`, or for a source that is named as on the command line."""
    if isinstance(data, str | PathLike):
        return Reader(Source.from_string(fspath(data)))
    return Reader(Source(path=NAME), data)


def skipped_in_reading(readers: Sequence[Reader]) -> dict[str, Any]:
    """The results' entry for the rows that these readers have skipped so far."""
    reasons = sum((reader.skipped for reader in readers), Counter[str]())
    return skipped_rows("reading", sum(reader.rows for reader in readers) + reasons.total(), reasons)


def mix(readers: Sequence[Reader], seed: int) -> Iterator[Row]:
    """Shuffled rows in the proportions of the sources' weights, at every point of the stream.

    It ends when a source whose turn it is has run out: going on would repeat rows or abandon the proportions.
    """
    streams = [
        _shuffled(reader, random.Random(f"{seed}/{index}"), len(readers)) for index, reader in enumerate(readers)
    ]
    taken = [0] * len(readers)
    while streams:
        # Unlike random draws, Sainte-Laguë's rule for apportioning seats keeps even small samples in proportion.
        turn = min(range(len(readers)), key=lambda index: (taken[index] + 0.5) / readers[index].source.weight)
        if (row := next(streams[turn], None)) is None:
            if any(next(stream, None) for stream in streams):
                warn(
                    f"{readers[turn].source.path} ran out after {taken[turn]:,} rows, which ends the mix at "
                    f"{sum(taken):,}. To use more of the other sources, lower its weight."
                )
            return
        taken[turn] += 1
        yield row


def evenly_spaced(reader: Reader | list[Row], limit: int | None) -> list[Row]:
    """`limit` evenly spaced rows, or all of them. A local source is read twice, so that only those are in memory."""
    if limit is None:
        return list(reader)
    if limit < 1:
        raise DraftsmithError(f"The limit must be at least 1, not {limit}.")
    if isinstance(reader, Reader) and is_on_hub(reader.source.path):
        reader = _thinned(reader, _KEPT_FOR_EACH * limit)
    total = sum(1 for _ in reader)
    count = min(limit, total)
    wanted = {step * total // count for step in range(count)}
    return [row for index, row in enumerate(reader) if index in wanted]


def _thinned(reader: Reader, most: int) -> list[Row]:
    """Every n-th row, in one pass. n doubles whenever there are more than `most`."""
    kept, stride = list[Row](), 1
    for index, row in enumerate(reader):
        if index % stride == 0:
            kept.append(row)
            if len(kept) > most:
                kept, stride = kept[::2], 2 * stride
    return kept


def _shuffled(reader: Reader, rng: random.Random, sharers: int) -> Iterator[Row]:
    buffer: list[tuple[Row, int]] = []
    held = 0
    for row in reader:
        # In memory each token id is a Python object, which takes several times the bytes of its digits.
        size = 48 * len(row.input_ids) if row.input_ids else len(_serialised(row).encode())
        buffer.append((row, size))
        held += size
        while len(buffer) * sharers > SHUFFLE_ROWS or held * sharers > SHUFFLE_BYTES:
            index = rng.randrange(len(buffer))
            buffer[index], buffer[-1] = buffer[-1], buffer[index]
            drawn, size = buffer.pop()
            held -= size
            yield drawn
    rng.shuffle(buffer)
    yield from (row for row, _ in buffer)


def _serialised(row: Row) -> str:
    try:
        return json.dumps(row.to_json(), ensure_ascii=False)
    except TypeError:
        raise UnusableRow("tools or arguments that are not JSON") from None
