"""The entry point of monitoring a live engine."""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from os import PathLike
from pathlib import Path

from draftsmith.decode.model_pair import drafter_name
from draftsmith.errors import DraftsmithError
from draftsmith.formats.folder import CONFIG
from draftsmith.formats.locate import fetch_record
from draftsmith.health.expectation import EXPECTED, Expectation
from draftsmith.health.replica import Replica
from draftsmith.health.watch import Interval, Watch
from draftsmith.progress import log, warn, with_interval

USUAL_INTERVAL = 30.0


def monitor_drafter(
    drafter: str | PathLike[str],
    *,
    endpoint: str | Sequence[str],
    interval: float | None = None,
    seconds: float | None = None,
) -> Iterator[Interval]:
    """Read the counters of the servers that run a drafter, as `draftsmith monitor` does, and yield each interval.

    It reads them every `interval` seconds, for `seconds` or else without end. It sends no prompt and loads no model.
    """
    urls = [endpoint] if isinstance(endpoint, str) else list(dict.fromkeys(endpoint))
    if not urls or not all(number is None or 0 < number < math.inf for number in (interval, seconds)):
        raise DraftsmithError("Name a server with --endpoint. --interval and --for take seconds, above 0.")
    return _intervals(
        name := drafter_name(drafter), Watch(_expectation(name)), urls, interval or USUAL_INTERVAL, seconds or math.inf
    )


def _expectation(name: str) -> Expectation | None:
    if Path(name).is_dir() and not (Path(name) / CONFIG).is_file():
        raise DraftsmithError(f"{name} holds no finished drafter. Name the folder of a run or an export.")
    if found := Expectation.read(Path(name) if Path(name).is_dir() else fetch_record(name, EXPECTED)):
        costs = f" The break-even point is by {found.basis}." if found.basis else ""
        recorded = with_interval(found.mean_accepted_length, found.interval)
        log(f"In training, a chain of {found.length} made {recorded} tokens per round.{costs}")
    else:
        warn(f"{name} records no acceptance, so a drift cannot be told. Only a broken deployment can.")
    return found


def _intervals(name: str, watch: Watch, urls: Sequence[str], interval: float, seconds: float) -> Iterator[Interval]:
    with ExitStack() as stack:
        replicas = [stack.enter_context(closing(Replica(url))) for url in urls]
        for replica in replicas:
            replica.read()
        problems = [replica.problem for replica in replicas if replica.problem]
        if len(problems) == len(replicas):  # At the start, that is more likely a wrong address than an outage.
            raise problems[0]
        due = time.monotonic()
        end = due + seconds
        while due < end:
            due = min(end, max(due + interval, time.monotonic()))
            time.sleep(max(0.0, due - time.monotonic()))
            readings = {replica.endpoint.name: replica.read() for replica in replicas}
            if any(reading.state == "restarted" for reading in readings.values()):  # It may serve a newer generation.
                watch.expectation = _expectation(name)
            yield watch.judge(readings)
