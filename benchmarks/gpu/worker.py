"""The process that holds the device.

A kernel that hangs cannot be interrupted, and after an illegal access every later CUDA call fails. So measurements run
apart from the report, and a failure ends the process. The next measurement gets a new one.
"""

import multiprocessing
import time
import traceback
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from pathlib import Path
from pkgutil import resolve_name
from tempfile import mkdtemp
from typing import Any

from benchmarks.gpu.sizes import FullSize
from draftsmith.errors import first_line
from draftsmith.options.loading import Loading


@dataclass(frozen=True)
class Failure:
    error: str


class Worker:
    def __init__(self, size: FullSize, device: str, scratch: Path) -> None:
        self._settings = size, device, scratch
        self._running: tuple[BaseProcess, Connection] | None = None

    def run(self, function: str, deadline: float) -> Any:
        """Call the function "module:name" on the worker's `Bench`. Returns its result, or a `Failure`."""
        process, connection = self._running = self._running or self._start()
        seconds = max(0.0, deadline - time.monotonic())
        try:
            connection.send(function)
            result = connection.recv() if connection.poll(seconds) else Failure(f"Not done within {seconds:.0f} s")
        except (EOFError, ConnectionError):
            process.join()
            result = Failure(f"The process ended with status {process.exitcode}")
        if isinstance(result, Failure):
            self.close()
        return result

    def close(self) -> None:
        if self._running:
            (process, connection), self._running = self._running, None
            process.kill()
            process.join()
            connection.close()

    def _start(self) -> tuple[BaseProcess, Connection]:
        ours, theirs = multiprocessing.Pipe()
        process = multiprocessing.get_context("spawn").Process(target=_serve, args=(theirs, *self._settings))
        with theirs:
            process.start()
        return process, ours


def _serve(connection: Connection, size: FullSize, device: str, scratch: Path) -> None:
    from draftsmith.doctor.bench import Bench  # here, so that only this process waits for torch to load

    # Each worker gets its own folder. In an earlier worker's, it would find the answers already cached.
    bench = Bench(size, Loading(device=device, dtype="bfloat16", execution="graph"), Path(mkdtemp(dir=scratch)))
    with suppress(EOFError, KeyboardInterrupt):  # the report has ended
        while function := connection.recv():
            try:
                bench.release_memory()
                result = resolve_name(function)(bench)
            except Exception as error:  # noqa: BLE001  # a compiler or a driver may raise anything
                traceback.print_exc()
                result = Failure(f"{type(error).__name__}: {first_line(error)}")
            connection.send(result)
