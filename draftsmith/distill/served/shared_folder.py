"""The folder through which servers hand over hidden states. Nothing outside it is ever read or deleted.

vLLM names a file after its request, and every request of ours carries the mark of its process. That is how the files
of a killed process are found, even those whose reply never arrived, while other runs share the folder.
"""

import re
import secrets
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import IO

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from draftsmith.distill.served import janitor
from draftsmith.errors import first_line
from draftsmith.files import writing

_MARK = re.compile("draftsmith-[0-9a-f]{16}")
_APPEAR_SECONDS = 10.0  # A network file system may show another machine's file late.
_WRITE_SECONDS = 600.0
_POLL_SECONDS = 0.01


class BadServer(Exception):
    """A server is not the teacher that the run needs. The message completes a sentence that begins with its URL."""


class SharedFolder:
    """One process's use of the folder. It is thread-safe."""

    def __init__(self, path: Path) -> None:
        self.path, self._mark, self._numbers = path.resolve(), f"draftsmith-{secrets.token_hex(8)}", count()
        self._unanswered: set[str] = set()  # A file may still arrive for each of these requests.
        with writing(path):
            self.path.mkdir(parents=True, exist_ok=True)
            # Holding this lock tells other processes that the mark is in use. The file gets its name only once it is
            # locked, so that nobody can take it for a dead process's.
            self._alive = (unnamed := self.path / f".{secrets.token_hex(8)}").open("wb")
            _lock(self._alive, exclusive=True)
            unnamed.rename(self._lock_file(self._mark))
        self._janitor = subprocess.Popen(
            [sys.executable, "-I", "-S", janitor.__file__, str(self.path), self._mark],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        self._sweep_after_the_dead()

    def close(self) -> None:
        janitor.sweep(self.path, self._mark)
        self._alive.close()
        last_word = b"" if self._unanswered else janitor.FINISHED
        (waiting := threading.Thread(target=self._janitor.communicate, args=[last_word], daemon=True)).start()
        if last_word:
            waiting.join()

    @contextmanager
    def request(self) -> Iterator[str]:
        """Yield the id for a new request. If the request fails, whatever its server wrote is removed."""
        self._unanswered.add(name := f"{self._mark}-{next(self._numbers):08x}")
        try:
            yield name
        except BaseException:
            janitor.sweep(self.path, name)
            raise
        self._unanswered.remove(name)

    def take(self, named: str) -> dict[str, Tensor]:
        """Return the tensors in the file that a server has named, and delete the file and its lock.

        The tensors are mapped from the file, so those that wait for the trainer take disk space and not memory.
        """
        file, lock = Path(named), Path(f"{named}.lock")
        if file.suffix != ".safetensors" or not all(path.resolve().is_relative_to(self.path) for path in (file, lock)):
            raise BadServer(f"wrote {named}, which is not a safetensors file in teacher.shared_dir ({self.path})")
        try:
            self._await(file, lock)
            return load_file(file)
        except PermissionError:
            raise BadServer(f"wrote {named}, which only its own user can read, so it must run as yours") from None
        except (OSError, SafetensorError) as error:
            raise BadServer(f"wrote {named}, which cannot be read ({first_line(error)})") from None
        finally:
            for path in file, lock:
                with suppress(OSError):
                    path.unlink()

    def _await(self, file: Path, lock: Path) -> None:
        """The server replies before it has written the file, and holds the lock until it has."""
        appear_by, written_by = (time.monotonic() + seconds for seconds in (_APPEAR_SECONDS, _WRITE_SECONDS))
        while _is_held(lock):
            if time.monotonic() > written_by:
                raise BadServer(f"did not finish writing {file}")
            time.sleep(_POLL_SECONDS)
            appear_by = time.monotonic() + _APPEAR_SECONDS
        while not file.is_file():
            if time.monotonic() > appear_by:
                raise BadServer(f"named {file}, which does not exist here. The folder must be shared with its machine")
            time.sleep(_POLL_SECONDS)
        if _is_held(lock):  # The lock itself appeared late.
            self._await(file, lock)

    def _sweep_after_the_dead(self) -> None:
        """A janitor does not outlive its machine, so each new process looks for files that have no owner left."""
        for mark in {mark for file in self.path.iterdir() for mark in _MARK.findall(file.name)} - {self._mark}:
            with suppress(PermissionError):
                if not _is_held(self._lock_file(mark)):
                    janitor.sweep(self.path, mark)

    def _lock_file(self, mark: str) -> Path:
        return self.path / f".{mark}.alive"


def _is_held(lock_file: Path) -> bool:
    with suppress(FileNotFoundError), lock_file.open("rb") as handle:
        return not _lock(handle, exclusive=False)
    return False


def _lock(handle: IO[bytes], exclusive: bool) -> bool:
    """Try to take the kind of lock that vLLM uses. It lasts until the handle is closed."""
    import fcntl  # Windows lacks it, and only a served teacher needs it.

    with suppress(BlockingIOError):
        fcntl.flock(handle, (fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH) | fcntl.LOCK_NB)
        return True
    return False
