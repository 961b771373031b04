"""A watchdog that ends a job whose rank has died or hung, while letting the ranks wait for one that is only busy.

A collective's timeout cannot tell an hour of writing data from a frozen process, so each rank runs two threads. One
exchanges heartbeats through the process group's store. The other counts ticks, and ends the process if a heartbeat has
stopped or a training step stalls. The threads are separate because a call to the store hangs if the store's machine is
the one that died. Time is counted in ticks rather than read from a clock, so that a job which is suspended as a whole
can carry on.
"""

import math
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any

import torch.distributed as dist

from draftsmith.errors import DraftsmithError, RankLost
from draftsmith.progress import console, log

LIMIT_VARIABLE, _LIMIT_SECONDS = "DRAFTSMITH_RANK_TIMEOUT", 300
_TICKS = 30  # The time limit is divided into this many ticks.
_SLOW = 6  # Work that compiles or saves may take this many times the limit.
_RESUME = "Run the same command again to resume."


class Watchdog:
    def __init__(self, rank: int, size: int) -> None:
        self.rank, self.size, self.limit = rank, size, _limit()
        # Each rank's latest heartbeat holds a counter and the line of code that the rank is running.
        self._heartbeats = [b""] * size
        self._silent = [0] * size  # This counts the ticks since each heartbeat last changed.
        self._training, self._stalled, self._allowed = False, 0, _TICKS

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Watch the ranks inside the block. All of them must enter and leave it together."""
        if self.size == 1:
            yield
            return
        done = threading.Event()
        heart = threading.Thread(target=self._exchange, args=(done, threading.get_ident()), daemon=True)
        heart.start()
        threading.Thread(target=self._count, args=(done,), daemon=True).start()
        try:
            yield
        except RuntimeError as error:
            # gloo reports a closed connection as a plain RuntimeError.
            if not (isinstance(error, dist.DistNetworkError) or "by peer" in str(error)):
                raise
            raise RankLost(f"Rank {self.rank} lost another rank, whose own log may say why. {_RESUME}") from error
        finally:
            done.set()
            heart.join(self.limit / _TICKS)

    @contextmanager
    def training(self) -> Iterator[None]:
        """Inside this block, it is not enough for a rank to be alive. It must also report progress."""
        self.progress(slow=True)
        self._training = True
        try:
            yield
        finally:
            self._training = False

    @contextmanager
    def excused(self) -> Iterator[None]:
        """Inside this block a rank waits for something that has a time limit of its own, so it need only be alive."""
        was_training, self._training = self._training, False
        try:
            yield
        finally:
            self._training, self._stalled = was_training, 0

    def progress(self, slow: bool = False) -> None:
        """Report that a piece of work, such as a pass, begins. `slow` work may have to compile or wait for a disk."""
        self._allowed, self._stalled = _TICKS * (_SLOW if slow else 1), 0

    def _exchange(self, done: threading.Event, worker: int) -> None:
        keys = [f"heartbeat/{rank}" for rank in range(self.size)]
        with suppress(dist.DistError):  # If the store is gone, the heartbeats stop, and that ends the job.
            # This thread needs its own connection, since a connection serves one call at a time.
            shared: Any = dist.distributed_c10d._get_default_store()
            store = shared.clone()
            for beat in count():
                store.set(keys[self.rank], f"{beat} {_whereabouts(worker)}")
                for rank, heartbeat in enumerate(store.multi_get(keys)):
                    if heartbeat != self._heartbeats[rank]:
                        self._heartbeats[rank], self._silent[rank] = heartbeat, 0
                if done.wait(self.limit / _TICKS):
                    return

    def _count(self, done: threading.Event) -> None:
        while not done.wait(self.limit / _TICKS):
            self._stalled += 1
            for rank in range(self.size):
                self._silent[rank] += 1
            if verdict := self._verdict():
                console.quiet = False
                log(f"Error: {verdict} {_RESUME} If it was only slow, raise {LIMIT_VARIABLE}, which is in seconds.")
                os._exit(1)  # An exception cannot reach a thread that is waiting in a collective.

    def _verdict(self) -> str | None:
        stalled = self._training and self._stalled > self._allowed
        # A dead rank stalls the others too, and their stall may be noticed a little before its silence.
        enough = _TICKS // 2 if stalled else _TICKS
        if silent := [rank for rank in range(self.size) if rank != self.rank and self._silent[rank] > enough]:
            ranks = f"rank{'s' * (len(silent) > 1)} {', '.join(map(str, silent))}"
            return f"Rank {self.rank} no longer hears from {ranks}: a process or its machine is dead or frozen."
        if stalled:
            places = (f"rank {rank} in {beat.decode().partition(' ')[2]}" for rank, beat in enumerate(self._heartbeats))
            seconds = self.limit * self._allowed / _TICKS
            return f"Training has made no progress for {seconds:g} seconds, so a rank is stuck: {'; '.join(places)}."
        return None


def _whereabouts(thread: int) -> str:
    frame = sys._current_frames()[thread]
    return f"{frame.f_code.co_name} ({Path(frame.f_code.co_filename).name}:{frame.f_lineno})"


def _limit() -> float:
    given = os.environ.get(LIMIT_VARIABLE, _LIMIT_SECONDS)
    with suppress(ValueError):
        if 0 < float(given) < math.inf:
            return float(given)
    raise DraftsmithError(f"{LIMIT_VARIABLE} is {given!r}. Set it to a number of seconds, such as {_LIMIT_SECONDS}.")
