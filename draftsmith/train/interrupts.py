"""Turning Ctrl-C and SIGTERM into a request that the loop honours between steps."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


class Interrupted(KeyboardInterrupt):
    """Training saved a checkpoint and stopped because of a signal."""

    def __init__(self, number: int) -> None:
        self.number = number


@contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Collect signals in the yielded list instead of acting on them. A second Ctrl-C interrupts at once."""
    received: list[int] = []

    def note(number: int, _: object) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)

    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, note) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
