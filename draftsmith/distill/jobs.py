"""Running many multi-step jobs, such as a prompt and then each turn's answer, through one batch."""

from collections.abc import Generator, Iterable, Iterator
from typing import TypeVar

from draftsmith.decode.engine import Engine
from draftsmith.decode.sequence import Generation, Request

T = TypeVar("T")

# A job yields a request, is sent the finished generation, and finally returns its result.
Job = Generator[Request, Generation, T]


def run_jobs(engine: Engine, jobs: Iterable[Job[T]]) -> Iterator[T]:
    """Yield the jobs' results as they finish. A job is taken from `jobs` only when a slot is free for it."""
    running: dict[Generation, Job[T]] = {}

    def advance(job: Job[T], finished: Generation | None) -> Iterator[T]:
        try:
            running[engine.add(next(job) if finished is None else job.send(finished))] = job
        except StopIteration as stop:
            yield stop.value

    pending = iter(jobs)
    while True:
        while len(engine) < engine.slots and (job := next(pending, None)):
            yield from advance(job, None)
        if not running:
            return
        for generation in engine.step():
            yield from advance(running.pop(generation), generation)
