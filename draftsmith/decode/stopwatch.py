"""Timing the stages of a round separately. They run as graphs wherever the decoder's rounds do."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from statistics import median

import torch

from draftsmith.data.images.tokens import with_placeholders
from draftsmith.decode.control.controller import Controller
from draftsmith.decode.engine import Engine
from draftsmith.decode.round import Draft
from draftsmith.decode.sampling import SamplingMode
from draftsmith.decode.sequence import Request
from draftsmith.decode.state import RoundBatch
from draftsmith.decode.tree import Shape
from draftsmith.heads.base import Drafter
from draftsmith.models.loading.target import Target
from draftsmith.options.decoding import Sampling, Speculation

Timer = Callable[[], float]  # runs a stage, and returns its seconds
_FEWEST_REPEATS, _FEWEST_RUNS = 3, 18


class Stopwatch:
    """Holds `sequences` copies of `context`, for chains of up to `longest`. No token is ever committed."""

    def __init__(
        self, target: Target, drafter: Drafter | None, context: Sequence[int], sequences: int, longest: int = 1
    ) -> None:
        endless = replace(target, eos_ids=frozenset())
        self.engine = Engine(endless, drafter, Speculation(num_speculative_tokens=longest, lookup=True), sequences)
        context = with_placeholders(context[: max(1, (target.context_length or 2**31) - longest - 2)])
        added = [self.engine.add(Request(context, Sampling(max_new_tokens=longest + 2))) for _ in range(sequences)]
        while not all(generation.sources or generation.error for generation in added) and not self.engine.last_round:
            self.engine.step()
        self.generations = self.engine.scheduler.running  # as many as fit in memory
        self.slots = self.engine.state.slots_of(self.generations)

    @torch.inference_mode()
    def verify(self, nodes: int) -> Timer:
        """Time the target's pass over a chain of this many draft tokens."""
        draft = None
        if nodes:
            chain = self.slots.new_zeros(4, len(self.generations), nodes, 1, dtype=torch.float32)
            chain[1] = 0.5  # the probabilities
            draft = self.engine.round.draft(self._batch(), Shape(nodes, lookup=True), chain)
        return self._timer(lambda: self.engine.round.verify(self._batch(), draft))

    @torch.inference_mode()
    def draft(self, depth: int) -> Timer:
        """Time the drafting of a chain this long: by the drafter, or by lookup if there is none."""
        runner, drafter = self.engine.runner, self.engine.drafter
        controller = Controller(shape := Shape(depth, depth if drafter else 0, lookup=not drafter))
        lookup = runner.on_device(runner.inputs(self.generations, shape, controller)).lookup

        def work() -> Draft | None:
            return self.engine.round.draft(self._batch(), shape, lookup)

        return self._timer(work)

    @staticmethod
    def medians(timers: Sequence[Timer]) -> list[float]:
        """Each timer's median. The timers take turns, so that a drift in the machine's speed affects them alike."""
        repeats = range(max(_FEWEST_REPEATS, _FEWEST_RUNS // len(timers)))
        return list(map(median, zip(*([timer() for timer in timers] for _ in repeats), strict=True)))

    def _batch(self) -> RoundBatch:
        if self.engine.runner.graph:
            return self.engine.state.captured_batch(self.slots, SamplingMode())
        return self.engine.state.eager_batch(self.generations, SamplingMode())

    def _timer(self, work: Callable[[], object]) -> Timer:
        return torch.inference_mode()(self.engine.runner.timer(work))
