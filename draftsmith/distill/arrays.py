"""A cache of small arrays by key, in a folder that any number of processes can append to without a lock.

A process writes only to its own files. It appends each array to its log at once, so killing the process loses nothing
that was finished. A full log becomes an Arrow shard, sorted by key, which readers memory-map and search in place.

Each array has a checksum, so damage costs only the arrays that it touches. A file stores only the first half of each
key, and the checksum covers the whole key.
"""

import struct
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pyarrow as pa
from xxhash import xxh3_64_hexdigest, xxh3_64_intdigest

from draftsmith.data.shards import list_column, read_shard, write_shard
from draftsmith.files import Damage, atomic, read_record, remove, write_record, writing
from draftsmith.progress import warn

FORMAT_VERSION = 2
LOG_ROWS, LOG_BYTES = 1 << 15, 64 << 20  # These limit a log's size, because every reader holds the log in memory.
_HEADER = struct.Struct("<QQI")  # In a log, each array follows its key, its checksum and its size in bytes.

_Stored = tuple[int, bytes]  # This is a checksum and the bytes of the array that should match it.


@dataclass(frozen=True)
class _Summary:
    rows: int
    values: int
    checksum: str  # This covers the keys and the arrays' own checksums.


@dataclass(frozen=True)
class _Manifest:
    """Lists the shards of one writer."""

    shards: dict[str, _Summary]


@dataclass
class _Log:
    arrays: dict[int, _Stored] = field(default_factory=dict)
    size: int = 0  # This counts the bytes up to the end of the last whole array.

    def get(self, key: int) -> _Stored | None:
        return self.arrays.get(key)

    def extend(self, content: bytes) -> None:
        """Parse the log's bytes from `size` on. The last array may be cut short by a kill, or be only half written."""
        start = 0
        while (body := start + _HEADER.size) <= len(content):
            key, checksum, size = _HEADER.unpack_from(content, start)
            if body + size > len(content):
                break
            start = body + size
            self.arrays[key] = checksum, content[body:start]
        self.size += start


class _Shard:
    def __init__(self, batch: pa.RecordBatch) -> None:
        batch.validate(full=True)
        keys, checksums, arrays = batch.columns
        self.keys, self.checksums = keys.to_numpy(), checksums.to_numpy()
        self.offsets, self.values = arrays.offsets.to_numpy(), arrays.values.to_numpy()

    def get(self, key: int) -> _Stored | None:
        at = self.keys.searchsorted(np.uint64(key))
        if at == len(self.keys) or int(self.keys[at]) != key:
            return None
        return int(self.checksums[at]), self.values[self.offsets[at] : self.offsets[at + 1]].tobytes()

    def summary(self) -> _Summary:
        checksum = xxh3_64_hexdigest(self.keys.tobytes() + self.checksums.tobytes())
        return _Summary(len(self.keys), len(self.values), checksum)


class ArrayCache:
    """A cache whose keys are hexadecimal digests. Any thread may use it."""

    def __init__(self, folder: Path, column: str, dtype: type[np.integer]) -> None:
        self.folder, self._column, self._dtype = folder, column, dtype
        self.writer = f"{time.time_ns():x}{uuid.uuid4().hex[:8]}"  # This name sorts after those of earlier runs.
        self._manifest = _Manifest({})
        self._files: dict[str, _Log | _Shard] = {}  # The files are keyed by name, and the newest comes first.
        self._damaged: set[str] = set()
        self._listed = False
        self._lock = threading.RLock()

    def find(self, key: str) -> Iterator[np.ndarray]:
        """Yield each array that is stored under the key, newest first."""
        with self._lock:
            if not self._listed:
                self.refresh()
            short = _short(key)
            found = [(name, stored) for name, file in self._files.items() if (stored := file.get(short))]
        for name, (checksum, content) in found:
            if checksum == _checksum(key, content):
                yield np.frombuffer(content, self._dtype)
            else:
                self.report(name, "An entry does not match its checksum")

    def append(self, key: str, array: np.ndarray) -> None:
        content = array.astype(self._dtype).tobytes()
        record = _HEADER.pack(_short(key), _checksum(key, content), len(content)) + content
        with self._lock:
            path = self._own(".log")
            with writing(path):
                self.folder.mkdir(parents=True, exist_ok=True)
                with path.open("ab") as file:
                    file.write(record)
            if not isinstance(log := self._files.get(path.name), _Log):
                self._files = {path.name: (log := _Log())} | self._files
            log.extend(record)
            if len(log.arrays) >= LOG_ROWS or log.size >= LOG_BYTES:
                self.seal()

    def seal(self) -> None:
        """Turn this writer's log into a shard."""
        with self._lock:
            path, log_path = self._own(".arrow"), self._own(".log")
            if not isinstance(log := self._files.get(log_path.name), _Log):
                return
            keys, stored = zip(*sorted(log.arrays.items()), strict=True)
            checksums, contents = zip(*stored, strict=True)
            arrays = list_column([np.frombuffer(content, self._dtype) for content in contents])
            columns = [pa.array(keys, pa.uint64()), pa.array(checksums, pa.uint64()), arrays]
            batch = pa.record_batch(columns, names=["key", "checksum", self._column])
            # With the writes in this order, a reader can find every array at every moment, and never sees a shard
            # before its manifest.
            self._manifest.shards[path.name] = _Shard(batch).summary()
            write_record(self.folder / f"{self.writer}.json", FORMAT_VERSION, self._manifest)
            with atomic(path) as partial:
                write_shard(partial, batch.schema, [batch])
            remove(log_path)
            self.refresh()

    def refresh(self) -> None:
        """Pick up what other processes have written since the last call."""
        with self._lock:
            own, files = self._own(".log").name, {}
            names = {own, *(path.name for path in self.folder.glob("*"))}
            for name in sorted(names, reverse=True):
                file = self._files.get(name)
                if name.endswith(".arrow") and not (file or name in self._damaged):
                    file = self._open_shard(name)
                elif name.endswith(".log") and name != own:
                    file = self._read_log(name, file if isinstance(file, _Log) else _Log())
                if file:
                    files[name] = file
            self._files, self._listed = files, True

    def report(self, name: str, problem: str) -> None:
        """Warn about a damaged file in the folder, once for each file."""
        if name not in self._damaged:
            self._damaged.add(name)
            warn(f"The cache's {self.folder / name} is damaged. {problem}. What it has lost is computed again.")

    def _own(self, suffix: str) -> Path:
        return self.folder / f"{self.writer}-{len(self._manifest.shards):05d}{suffix}"

    def _read_log(self, name: str, log: _Log) -> _Log:
        with suppress(OSError), (self.folder / name).open("rb") as file:  # The log may just have become a shard.
            file.seek(log.size)
            log.extend(file.read())
        return log

    def _open_shard(self, name: str) -> _Shard | None:
        try:
            (batch,) = read_shard(self.folder / name)
            shard = _Shard(batch)
        except (OSError, ValueError, pa.ArrowException):
            self.report(name, "It is cut off, or is no longer an Arrow file")
            return None
        manifest = f"{name.partition('-')[0]}.json"
        try:
            if read_record(self.folder / manifest, FORMAT_VERSION, _Manifest).shards.get(name) != shard.summary():
                self.report(name, f"It is not as {manifest} describes it")
        except Damage as damage:
            self.report(manifest, damage.problem)
        return shard


def _short(key: str) -> int:
    return int(key[:16], 16)


def _checksum(key: str, content: bytes) -> int:
    return xxh3_64_intdigest(key.encode() + content)
