"""Several servers as one. A request goes to the least busy, and is sent again if its server fails."""

import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait

import torch

from draftsmith.distill.endpoint import NoImageRoute, RowRefused
from draftsmith.distill.served.server import Question, Reply, Server
from draftsmith.distill.served.shared_folder import BadServer
from draftsmith.errors import DraftsmithError, TeacherLost
from draftsmith.progress import log, warn

_ATTEMPTS, _ATTEMPTS_IF_NOT_FINITE = 10, 3
_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 5.0  # These are the seconds between looks at a server that is down.
_IDLE_SECONDS = 10.0  # After so long without a request, a server may have been restarted with other settings.
_PULSE_SECONDS = (
    30.0  # A request that takes longer has its server's health checked, and this is the limit for that too.
)
_RESUME = "Once a server is up, run the same command again to resume."


class Pool:
    """It is thread-safe. `admit` checks a server that returns, and raises unless it is the right teacher."""

    def __init__(self, servers: Sequence[Server], admit: Callable[[Server], None], patience: float) -> None:
        self._admit, self._patience = admit, patience
        self._busy = dict.fromkeys(servers, 0)  # This counts each server's open requests.
        self._heard = dict.fromkeys(servers, time.monotonic())
        self._down: dict[Server, str] = {}  # This says why each of these gets no requests.
        self._checking: set[Server] = set()  # These were idle, and are being admitted again.
        self._give_up_at = 0.0  # This applies while all are down.
        self._changed, self._closed = threading.Condition(), threading.Event()

    def close(self) -> None:
        with self._changed:
            self._closed.set()
            self._changed.notify_all()
        for server in self._busy:
            server.endpoint.close()

    def submit(self, question: Question) -> Future[Reply]:
        return _in_a_thread(lambda: self._ask(question))

    def lose(self, server: Server, problem: str) -> None:
        """Send the server nothing more until it has passed its checks again."""
        with self._changed:
            self._checking.discard(server)
            if server in self._down or self._closed.is_set():
                return
            self._down[server], self._give_up_at = problem, time.monotonic() + self._patience
            self._changed.notify_all()
        warn(f"{problem}. Its requests wait, or go to another server.")
        threading.Thread(target=self._await_return, args=[server], daemon=True).start()

    def _ask(self, question: Question) -> Reply:
        problem, not_finite = "", 0
        for _ in range(_ATTEMPTS):
            server = self._take_server()
            try:
                reply = _while_alive(server, question)
            except NoImageRoute:
                raise
            except (BadServer, DraftsmithError) as error:
                self.lose(server, problem := described(server, error))
                continue
            finally:
                with self._changed:
                    self._busy[server] -= 1
                    self._heard[server] = time.monotonic()
            if all(states.sum(dtype=torch.float32).isfinite() for states in reply.states.values()):
                return reply
            if (not_finite := not_finite + 1) == _ATTEMPTS_IF_NOT_FINITE:
                raise RowRefused("hidden states that are not finite")
        raise TeacherLost(f"One request failed {_ATTEMPTS} times. Last, {problem}. See that server's log. {_RESUME}")

    def _take_server(self) -> Server:
        with self._changed:
            while not self._closed.is_set():
                now = time.monotonic()
                if ready := [server for server in self._busy if server not in {*self._down, *self._checking}]:
                    server = min(ready, key=lambda server: (self._busy[server], self._heard[server]))
                    if self._busy[server] or now < self._heard[server] + _IDLE_SECONDS:
                        self._busy[server] += 1
                        return server
                    self._checking.add(server)
                    threading.Thread(target=self._check_again, args=[server], daemon=True).start()
                elif self._checking:
                    self._changed.wait()
                elif now < self._give_up_at:
                    self._changed.wait(self._give_up_at - now)
                else:
                    problems = "; ".join(self._down.values())
                    raise TeacherLost(
                        f"No server of the teacher is left after teacher.wait_minutes: {problems}. {_RESUME}"
                    )
        raise TeacherLost("The teacher has been closed.")

    def _check_again(self, server: Server) -> None:
        if problem := self._readmit(server):
            self.lose(server, problem)

    def _await_return(self, server: Server) -> None:
        pause = _FIRST_PAUSE
        while not self._closed.wait(pause):
            if not (problem := self._readmit(server)):
                log(f"{server.name} is back.")
                return
            self._down[server], pause = problem, min(2 * pause, _LONGEST_PAUSE)

    def _readmit(self, server: Server) -> str | None:
        """Return what keeps the server out, or else let it have requests again."""
        try:
            self._admit(server)
        except (BadServer, DraftsmithError, RowRefused) as error:
            return described(server, error)
        with self._changed:
            self._down.pop(server, None)
            self._checking.discard(server)
            self._heard[server] = time.monotonic()
            self._changed.notify_all()
        return None


def _in_a_thread(ask: Callable[[], Reply]) -> Future[Reply]:
    """The thread is a daemon, so that a long answer cannot hold up the end of the process."""
    future: Future[Reply] = Future()

    def work() -> None:
        try:
            future.set_result(ask())
        except Exception as error:  # noqa: BLE001  # Whoever reads the result gets the error.
            future.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    return future


def _while_alive(server: Server, question: Question) -> Reply:
    """An answer may take hours, and a machine that dies closes no connection, so only asking tells the two apart."""
    attempt = _in_a_thread(lambda: server.ask(question))
    while not wait([attempt], _PULSE_SECONDS).done:
        server.endpoint.check_health(_PULSE_SECONDS)
    return attempt.result()


def described(server: Server, error: Exception) -> str:
    if isinstance(error, BadServer):
        return f"{server.name} {error}"
    return f"{server.name} failed with {getattr(error, 'problem', error)}".rstrip(".")
