"""Running rounds, either eagerly or as one captured graph for each batch size, draft shape and sampling mode."""

import time
from collections.abc import Callable, Hashable, Sequence, Sized
from dataclasses import dataclass, replace
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from draftsmith.decode.control.controller import Controller, batch_bucket
from draftsmith.decode.outcome import Outcome
from draftsmith.decode.proposals.lookup import CONTINUATIONS, lookup_chains
from draftsmith.decode.round import Draft, Round, RoundResult
from draftsmith.decode.sampling import SamplingMode
from draftsmith.decode.sequence import Generation
from draftsmith.decode.state import RoundBatch
from draftsmith.decode.tree import Shape
from draftsmith.errors import first_line
from draftsmith.heads.base import Drafter
from draftsmith.heads.methods.draft_model import DraftModel
from draftsmith.models.attention.packing import Packing
from draftsmith.models.checks.support import can_capture, run_eagerly
from draftsmith.models.fast_paths.capture import Capturer
from draftsmith.models.loading.target import Target
from draftsmith.models.model import Features
from draftsmith.progress import warn

T = TypeVar("T")

_MOST_REPLAYS = 4  # A backlog that needs more replays of the captured catch-up is quicker in one eager pass.


def captures(target: Target, drafter: Drafter | None) -> bool:
    """Whether rounds run as graphs. If they were meant to and cannot, this warns once."""
    lm, execution = target.lm, target.loading.execution
    if execution == "eager" or (execution == "auto" and lm.device.type != "cuda"):
        return False
    if target.ranks > 1 or len({weight.device for weight in lm.parameters()}) > 1:
        run_eagerly(lm, "A target on several devices cannot be captured")
    models = [lm, *([drafter.lm] if isinstance(drafter, DraftModel) else ())]
    return all(map(can_capture, models + ([target.contrast.amateur] if target.contrast else [])))


class RoundInputs(NamedTuple, Generic[T]):
    """What a round needs from the host, as arrays or as tensors."""

    slots: T  # [batch]
    lookup: T | None  # [4, batch, depth, chains]
    factors: T | None  # [batch, bins], for calibration


@dataclass(frozen=True, slots=True)
class _Graph:
    inputs: RoundInputs[Tensor]  # written before each replay
    replay: Callable[[], RoundResult]
    draft_seconds: float  # measured once at capture, since a replay cannot be timed in parts


class Runner:
    """`lookahead` is the most cache entries that a round may write after a sequence's tokens."""

    def __init__(self, round_: Round, target: Target, graph: bool, lookahead: int) -> None:
        self.round, self.state, self.graph, self.lookahead = round_, round_.state, graph, lookahead
        self.capture_seconds = 0.0
        self._failed: set[Hashable] = set()  # the keys of work that could not be captured, and so runs eagerly
        self._has_captured = False
        self.forget_graphs()

    @property
    def replays(self) -> bool:
        """Whether at least some rounds run as graphs."""
        return self.graph and (self._has_captured or not self._failed)

    def forget_graphs(self) -> None:
        """Call this when a tensor that the graphs use has been reallocated."""
        self._graphs: dict[Hashable, Any] = {}
        self._capture = Capturer(self.state.device)

    def run(self, generations: Sequence[Generation], shape: Shape, controller: Controller) -> tuple[Outcome, Features]:
        """Run one round. The features are those of each sequence's accepted nodes, padded to a common length."""
        shape = self._within_reach(generations, shape)
        sampling = SamplingMode.of([generation.sampling for generation in generations])
        graph = self._graph(
            (self._bucket(generations), shape, sampling),
            lambda: self._captured(self._padded(self.inputs(generations, shape, controller)), shape, sampling),
        )
        catch_up_seconds = self._catch_up(generations, shape, captured=graph is not None)
        started = time.perf_counter()
        inputs = self.inputs(generations, shape, controller)
        if graph:
            _fill(graph.inputs, self._padded(inputs))
            result, steps, draft_seconds = graph.replay(), shape.depth, graph.draft_seconds
        else:
            batch = self.state.eager_batch(generations, sampling)
            lookup, factors = self._upload(inputs.lookup), self._upload(inputs.factors)
            draft = self.round.draft(batch, shape, lookup, factors, None if self.graph else controller)
            steps, draft_seconds = (draft.beam.depth, time.perf_counter() - started) if draft else (0, 0.0)
            result = self.round.finish(batch, draft)
        features = result.features
        if (rows := len(result.report.joined)) > len(generations):
            features = features[: len(features) // rows * len(generations)]
        verdicts, evidence = result.report.read(len(generations))
        seconds = time.perf_counter() - started
        failed = self.graph and not graph
        outcome = Outcome(verdicts, evidence, steps, min(draft_seconds, seconds), seconds, catch_up_seconds, failed)
        return outcome, features

    def inputs(
        self, generations: Sequence[Generation], shape: Shape, controller: Controller
    ) -> RoundInputs[np.ndarray]:
        slots, chains = np.array([generation.slot for generation in generations]), None
        # A graph verifies a fixed number of nodes, so it needs calibration only to rank the drafter's against lookup's.
        calibrated = shape.depth and shape.lookup if self.graph else shape.nodes
        factors = controller.calibration_factors(generations) if calibrated else None
        lookups = [generation.lookup for generation in generations if generation.lookup] if shape.lookup else []
        if lookups and (self.graph or any(lookup.matches() for lookup in lookups)):
            longest = [generation.remaining - 1 for generation in generations]  # The bonus token takes the last place.
            chains = lookup_chains(lookups, longest, factors, shape.nodes, min(shape.width, CONTINUATIONS))
        return RoundInputs(slots, chains, factors)

    def _padded(self, inputs: RoundInputs[np.ndarray]) -> RoundInputs[np.ndarray]:
        """Add idle rows, up to the batch size of the graph."""
        slots, lookup, factors = inputs
        if unused := self._bucket(slots) - len(slots):
            slots = np.pad(slots, (0, unused), constant_values=self.state.idle)
            lookup = lookup if lookup is None else np.pad(lookup, [(0, 0), (0, unused), (0, 0), (0, 0)])
            factors = factors if factors is None else np.pad(factors, [(0, unused), (0, 0)])
        return RoundInputs(slots, lookup, factors)

    def on_device(self, inputs: RoundInputs[np.ndarray]) -> RoundInputs[Tensor]:
        slots = torch.as_tensor(inputs.slots, device=self.state.device)
        return RoundInputs(slots, self._upload(inputs.lookup), self._upload(inputs.factors))

    def _upload(self, array: np.ndarray | None) -> Tensor | None:
        return None if array is None else torch.as_tensor(array, device=self.state.device)

    def timer(self, work: Callable[[], object]) -> Callable[[], float]:
        """Returns a function that runs `work`, as a graph if rounds are graphs, and returns the seconds it took."""
        replay = self._attempt(lambda: self._capture(work)) if self.graph else None
        run = replay or work

        def timed() -> float:
            self._wait()
            started = time.perf_counter()
            run()
            self._wait()
            return time.perf_counter() - started

        return timed

    def _wait(self) -> None:
        if self.state.device.type != "cpu":
            torch.accelerator.synchronize(self.state.device)

    def _bucket(self, batch: Sized) -> int:
        return min(batch_bucket(len(batch)), self.state.idle)

    def _within_reach(self, generations: Sequence[Generation], shape: Shape) -> Shape:
        """Drop drafting steps that would pass the end of every answer, or of the drafter's context.

        Each new depth would need a new capture, so a graph either keeps all its steps or takes none.
        """
        if not (shape.depth and self.round.drafting):
            return shape
        shortest = min(len(generation.tokens) for generation in generations)
        reach = (self.round.drafting.drafter.context_length or 2**31) + 1 - shortest
        if not self.graph:
            reach = min(reach, max(generation.remaining for generation in generations) - 1)
        if reach >= (1 if self.graph else shape.depth):
            return shape
        return replace(shape, depth=max(0, reach))

    def _catch_up(self, generations: Sequence[Generation], shape: Shape, captured: bool) -> float:
        """Give the drafter and lookup the tokens that they missed while paused, if needed. Returns the seconds."""
        started = time.perf_counter() - self.capture_seconds
        for generation in generations if shape.lookup else ():
            if generation.lookup:
                generation.lookup.index()
        if shape.depth:  # The round's first drafting step reads a backlog of up to this length itself.
            longest = shape.nodes + 1 if captured else self.lookahead
        else:  # The ring must also hold this round's tokens.
            longest = self.state.ring_size - self.lookahead
        if self.round.drafting and any(generation.backlog > longest for generation in generations):
            self._feed([generation for generation in generations if generation.backlog > 1], self._bucket(generations))
        return time.perf_counter() - self.capture_seconds - started

    def _feed(self, behind: Sequence[Generation], bucket: int) -> None:
        """Feed the drafter each backlog except its newest position, with which the next draft begins."""
        counts = [generation.backlog - 1 for generation in behind]
        replays = -(-max(counts) // self.lookahead)
        if replays <= _MOST_REPLAYS and (graph := self._graph(bucket, lambda: self._captured_feed(bucket))):
            slots, replay = graph
            for done in range(0, max(counts), self.lookahead):
                waiting = [generation.slot for generation, count in zip(behind, counts, strict=True) if count > done]
                _fill([slots], [np.array(waiting + [self.state.idle] * (bucket - len(waiting)))])
                replay()
        else:
            self.round.catch_up(self.state.eager_batch(behind, SamplingMode()), Packing(counts, self.state.device))
        for generation, count in zip(behind, counts, strict=True):
            generation.draft_cache_length += count
        self._wait()

    def _graph(self, key: Hashable, capture: Callable[[], T]) -> T | None:
        """The graph for `key`, captured on first use. If that fails, only the work with this key runs eagerly."""
        if self.graph and key not in self._graphs and key not in self._failed:
            started = time.perf_counter()
            if graph := self._attempt(capture, key):
                self._graphs[key] = graph
            self.capture_seconds += time.perf_counter() - started
        return self._graphs.get(key)

    def _attempt(self, capture: Callable[[], T], key: Hashable = None) -> T | None:
        try:
            return capture()
        except Exception as error:  # noqa: BLE001  # A compiler or a driver may raise anything.
            if not self._failed:
                warn(
                    f"Capturing a round failed ({first_line(error)}). Each batch size and draft shape that cannot be "
                    "captured runs eagerly instead, with the same output but more slowly."
                )
            self._failed.add(key)
            self._capture = Capturer(self.state.device)  # The failure may have left the old stream or memory unusable.
            return None

    def _captured_feed(self, bucket: int) -> tuple[Tensor, Callable[[], None]]:
        """Returns a tensor of slots to fill in, and a replay that feeds each of them up to `lookahead` positions."""
        round_, width, device = self.round, self.lookahead, self.state.device
        slots = torch.full([bucket], self.state.idle, device=device)

        def feed() -> None:
            round_.catch_up(round_.state.captured_batch(slots, SamplingMode()), Packing([width] * bucket, device))

        return slots, self._capture(feed)

    def _captured(self, arrays: RoundInputs[np.ndarray], shape: Shape, sampling: SamplingMode) -> _Graph:
        inputs = self.on_device(arrays)
        inputs.slots.fill_(self.state.idle)  # Capturing runs the round, which must not advance any sequence.
        round_ = self.round  # A replay that held `self` would keep the KV pool until the next garbage collection.

        def draft() -> tuple[RoundBatch, Draft | None]:
            batch = round_.state.captured_batch(inputs.slots, sampling)
            return batch, round_.draft(batch, shape, inputs.lookup, inputs.factors)

        replay = self._capture(lambda: round_.finish(*draft()))
        replay()  # The first replay also uploads the graph, which would make the controller think the shape slow.
        self._wait()
        self._has_captured = True
        if not shape.depth:
            return _Graph(inputs, replay, draft_seconds=0.0)
        timed = self.timer(draft)
        return _Graph(inputs, replay, draft_seconds=min(timed(), timed()))


def _fill(tensors: Sequence[Tensor | None], arrays: Sequence[np.ndarray | None]) -> None:
    for tensor, array in zip(tensors, arrays, strict=True):
        if tensor is not None:
            tensor.copy_(torch.from_numpy(array))
