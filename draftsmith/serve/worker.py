"""The one thread that drives the decoder. It hands out answers as they grow, and never waits for a reader."""

import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from queue import SimpleQueue

from draftsmith.data.images.tokens import has_images
from draftsmith.decode.engine import Engine
from draftsmith.decode.logprobs import Logprob
from draftsmith.decode.sequence import Generation, Request
from draftsmith.decode.stats import Stats
from draftsmith.models.vision import EncoderRefused
from draftsmith.serve.guard import Guard
from draftsmith.serve.metrics import Metrics


@dataclass(frozen=True)
class Progress:
    """A snapshot of an answer so far. Each snapshot replaces the previous one, so nothing queues for a slow reader."""

    text: str = ""
    logprobs: Sequence[Logprob] = ()  # only ever appended to
    finish_reason: str | None = None  # OpenAI's, or "cancelled" or "error"
    # The remaining fields are set once the answer has ended.
    tokens: int = 0
    cached: int = 0  # the prompt tokens that came from the prefix cache
    stats: Stats = field(default_factory=Stats)
    error: str | None = None  # why it failed, unless the whole step did


@dataclass(eq=False)
class Submission:
    request: Request
    streams: bool
    notify: Callable[[], object]  # called on the worker's thread, when `progress` is new
    progress: Progress = field(default_factory=Progress)
    arrived: float = field(default_factory=time.perf_counter)
    cancelled: bool = False


class Worker:
    def __init__(self, engine: Engine, guard: Guard | None, metrics: Metrics) -> None:
        self.engine, self.guard, self.metrics = engine, guard, metrics
        self.inbox: SimpleQueue[Submission | None] = SimpleQueue()  # None stops the worker.
        self._jobs: dict[Generation, Submission] = {}
        self._ended = Stats()
        self._publish()

    def run(self) -> None:
        while True:
            while not (self._jobs and self.inbox.empty()):
                if (job := self.inbox.get()) is None:
                    return
                self._jobs[self.engine.add(job.request)] = job
            try:
                self._step()
            except Exception:  # The server should survive a failed step, such as one that ran out of GPU memory.
                logging.getLogger(__name__).exception("Decoding failed, and the requests in progress with it.")
                for generation in list(self._jobs):
                    self._end(generation, "error")
                self.engine.reset()
                self._publish()

    def _step(self) -> None:
        engine = self.engine
        started = engine.clock()
        for generation in [generation for generation, job in self._jobs.items() if job.cancelled]:
            engine.remove(generation)
            self._end(generation, "cancelled")
        known = {generation: len(generation.times) for generation in self._jobs}
        if known:
            engine.paused = self.guard is not None and self.guard.state != "on"
            try:
                engine.step()
            except EncoderRefused as refusal:  # It comes before the step has changed anything.
                for generation in [generation for generation in known if has_images(generation.tokens)]:
                    generation.fail(str(refusal))
                    engine.remove(generation)
            if self.guard and engine.last_round:
                self.guard.record(engine.clock() - started, engine.last_round)
        self._publish()
        for generation, count in known.items():
            if len(generation.times) > count or generation.error:
                self._deliver(generation, count)

    def _deliver(self, generation: Generation, known: int) -> None:
        job, transcript = self._jobs[generation], generation.transcript
        if len(generation.times) > known:
            self.metrics.count_tokens(job.arrived, generation.times, known)
        if generation.finish_reason:
            self._end(generation, generation.finish_reason)
        elif job.streams:
            job.progress = Progress(transcript.text[: transcript.settled()], generation.logprobs)
            job.notify()

    def _end(self, generation: Generation, reason: str) -> None:
        job = self._jobs.pop(generation)
        self._ended += generation.stats
        self.metrics.requests.labels(reason).inc()
        counts = len(generation.sources), generation.cached, generation.stats
        text = generation.transcript.text if generation.finish_reason else ""
        job.progress = Progress(text, generation.logprobs, reason, *counts, generation.error)
        job.notify()

    def _publish(self) -> None:
        totals = sum((generation.stats for generation in self._jobs), self._ended)
        self.metrics.look_at(self.engine.scheduler, totals, self.guard)
