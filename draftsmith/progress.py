"""What the user sees on stderr while work goes on."""

import re
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import timedelta
from importlib import import_module
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True, force_jupyter=False)

# Control characters except tab and newline, bidirectional overrides, and halves of surrogate pairs.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_SECONDS_BETWEEN_LOG_LINES = 30


def printable(text: str) -> str:
    """Escape whatever a terminal would obey instead of showing."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


@contextmanager
def quiet_unless(speaks: bool) -> Iterator[None]:
    before = console.quiet
    console.quiet = before or not speaks
    try:
        yield
    finally:
        console.quiet = before


def log(message: str) -> None:
    console.print(printable(message))


_warned: ContextVar[set[str] | None] = ContextVar("warned", default=None)


@contextmanager
def warning_once() -> Iterator[None]:
    """Around a command's work, whose phases may load the same drafter or read the same rows several times."""
    outer = _warned.get()
    token = _warned.set(set() if outer is None else outer)
    try:
        yield
    finally:
        _warned.reset(token)


def warn(message: str) -> None:
    if (warned := _warned.get()) is not None:
        if message in warned:
            return
        warned.add(message)
    console.print(printable(f"Warning: {message}"), style="yellow")


def clock(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


def _notebook_line(text: str) -> Callable[[str], None] | None:
    """In a notebook, which has no cursor to move, what rewrites one line of a cell's output."""
    ipython: Any = sys.modules.get("IPython")
    if not (ipython and hasattr(ipython.get_ipython(), "kernel")):
        return None
    handle = import_module("IPython.display").display({"text/plain": text}, raw=True, display_id=True)
    return lambda line: handle.update({"text/plain": line}, raw=True)


@contextmanager
def progress_bar(title: str) -> Iterator[Callable[[float, str], None]]:
    """Yield `update(share done, detail)`: a bar with the time left on a terminal or in a notebook, lines in a log."""
    columns = TextColumn(title), BarColumn(24), TaskProgressColumn(), TextColumn("{task.description}", markup=False)
    cell = None if console.quiet else _notebook_line(title)
    live = console.is_terminal and not (console.quiet or cell)
    with Progress(*columns, console=console, transient=True, disable=not live, refresh_per_second=1) as bar:
        task = bar.add_task("", total=1)
        logged = time.monotonic()
        # The pace is taken from the first update on, since resumed work starts part of the way through.
        first: tuple[float, float] | None = None

        def update(share: float, detail: str) -> None:
            nonlocal logged, first
            now, share = time.monotonic(), min(share, 1)
            first = first or (now, share)
            if share > first[1]:
                detail += f", {clock((now - first[0]) / (share - first[1]) * (1 - share))} left"
            bar.update(task, completed=share, description=detail)
            if cell:
                if now - logged >= 1 or share == 1 or first == (now, share):
                    cell(f"{title} {'█' * round(24 * share):░<24} {share:.0%} {printable(detail)}")
                    logged = now
            elif not live and now - logged >= _SECONDS_BETWEEN_LOG_LINES:
                log(f"{title} {share:.0%}: {detail}")
                logged = now

        yield update


def with_interval(value: float | None, bounds: list[float] | None, unit: str = "") -> str:
    if value is None:
        return ""
    return f"{value:.2f}{unit}" + (f" [{bounds[0]:.2f}, {bounds[1]:.2f}]" if bounds else "")
