"""Running many multi-step jobs, such as a prompt and then each turn's answer, through one batch."""

from collections.abc import Generator, Iterable, Iterator
from typing import TypeVar

from draftsmith.decode.sequence import Generation, Request
from draftsmith.distill.teacher import Writer

T = TypeVar("T")

# A job yields a request, is sent the finished generation, and finally returns its result.
Job = Generator[Request, Generation, T]


def run_jobs(writer: Writer, jobs: Iterable[Job[T]]) -> Iterator[T]:
    """Yield the jobs' results as they finish. A job is taken from `jobs` only when a slot is free for it."""
    running: dict[Generation, Job[T]] = {}

    def advance(job: Job[T], finished: Generation | None) -> Iterator[T]:
        try:
            running[writer.add(next(job) if finished is None else job.send(finished))] = job
        except StopIteration as stop:
            yield stop.value

    pending = iter(jobs)
    while True:
        while len(writer) < writer.slots and (job := next(pending, None)):
            yield from advance(job, None)
        if not running:
            return
        for generation in writer.step():
            yield from advance(running.pop(generation), generation)
