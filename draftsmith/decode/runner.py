"""Running rounds: eagerly, with the controller looking between the stages, or as one captured graph for each bucket."""

import time
from collections.abc import Callable, Hashable, Sequence, Sized
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from draftsmith.decode.control.controller import Controller, batch_bucket
from draftsmith.decode.outcome import Outcome, read_report
from draftsmith.decode.proposals.lookup import CONTINUATIONS, lookup_chains
from draftsmith.decode.round import Draft, Round
from draftsmith.decode.sampling import SamplingMode
from draftsmith.decode.sequence import Generation
from draftsmith.decode.state import Rows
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

_MOST_REPLAYS = 4  # of the captured catch-up. A longer backlog is quicker in one eager pass


def captures(target: Target, drafter: Drafter | None) -> bool:
    """Whether rounds run as graphs. If they were meant to and cannot, that is said once."""
    lm, execution = target.lm, target.loading.execution
    if execution == "eager" or (execution == "auto" and lm.device.type != "cuda"):
        return False
    if target.ranks > 1 or len({weight.device for weight in lm.parameters()}) > 1:
        run_eagerly(lm, "A target on several devices cannot be captured")
    models = [lm, *([drafter.lm] if isinstance(drafter, DraftModel) else ())]
    return all(map(can_capture, models + ([target.contrast.amateur] if target.contrast else [])))


@dataclass(frozen=True, slots=True)
class _Graph:
    inputs: list[Tensor | None]  # the slots, lookup's chains and the calibration, written before each replay
    replay: Callable[[], tuple[Tensor, Features]]
    draft_seconds: float  # timed once, since a graph cannot be timed in parts


class Runner:
    """`draft_room` is the most entries that a round may write after a sequence's tokens."""

    def __init__(self, round_: Round, target: Target, graph: bool, draft_room: int) -> None:
        self.round, self.state, self.graph, self.draft_room = round_, round_.state, graph, draft_room
        self.capture_seconds = 0.0
        self._failed: set[Hashable] = set()  # what could not be captured, and so runs eagerly
        self._has_captured = False
        self.forget_graphs()

    @property
    def replays(self) -> bool:
        """Whether rounds run as graphs, or at least some of them."""
        return self.graph and (self._has_captured or not self._failed)

    def forget_graphs(self) -> None:
        """When a tensor that they use has been reallocated."""
        self._graphs: dict[Hashable, Any] = {}
        self._capture = Capturer(self.state.device)

    def run(self, batch: Sequence[Generation], shape: Shape, controller: Controller) -> tuple[Outcome, Features]:
        """The features are those of each sequence's accepted nodes, padded to one length."""
        shape, mode = self._within_reach(batch, shape), SamplingMode.of([each.sampling for each in batch])
        key = self._bucket(batch), shape, mode
        graph = self._graph(key, lambda: self._captured(self._padded(self.inputs(batch, shape, controller)), *key[1:]))
        catching_up = self._catch_up(batch, shape, captured=graph is not None)
        started = time.perf_counter()
        inputs = self.inputs(batch, shape, controller)
        if graph:
            _fill(graph.inputs, self._padded(inputs))
            (report, features), steps, drafting = graph.replay(), shape.depth, graph.draft_seconds
        else:
            slots, lookup, ratios = self.on_device(inputs)
            rows = self.state.rows(slots, mode, batch)
            draft = self.round.draft(rows, shape, lookup, ratios, None if self.graph else controller)
            steps, drafting = (draft.beam.depth, time.perf_counter() - started) if draft else (0, 0.0)
            report, features = self.round.finish(rows, draft)
        features = features[: len(features) // len(report) * len(batch)] if len(report) > len(batch) else features
        verdicts, evidence = read_report(report.cpu().numpy()[: len(batch)], inputs[2] is not None)
        seconds = time.perf_counter() - started
        return Outcome(verdicts, evidence, steps, min(drafting, seconds), seconds, catching_up, bool(graph)), features

    def inputs(self, batch: Sequence[Generation], shape: Shape, controller: Controller) -> list[Any]:
        """What a round needs from the host: the slots, lookup's chains, and the calibration."""
        slots, lookup = np.array([each.slot for each in batch]), None
        # A graph verifies as many nodes whatever their chances, so it needs calibration only to rank two proposers'.
        calibrated = shape.depth and shape.lookup if self.graph else shape.nodes
        ratios = controller.ratios(batch) if calibrated else None
        lookups = [each.lookup for each in batch if each.lookup] if shape.lookup else []
        if lookups and (self.graph or any(each.matches() for each in lookups)):
            rooms, chains = [each.remaining - 1 for each in batch], min(shape.width, CONTINUATIONS)
            lookup = lookup_chains(lookups, rooms, ratios, shape.nodes, chains)
        return [slots, lookup, ratios]

    def _padded(self, inputs: list[Any]) -> list[Any]:
        """With idle rows, up to the size of the batch's graph."""
        slots, lookup, ratios = inputs
        if unused := self._bucket(slots) - len(slots):
            slots = np.pad(slots, (0, unused), constant_values=self.state.idle)
            lookup = lookup if lookup is None else np.pad(lookup, [(0, 0), (0, unused), (0, 0), (0, 0)])
            ratios = ratios if ratios is None else np.pad(ratios, [(0, unused), (0, 0)])
        return [slots, lookup, ratios]

    def on_device(self, inputs: Sequence[np.ndarray | None]) -> list[Any]:
        return [None if each is None else torch.as_tensor(each, device=self.state.device) for each in inputs]

    def timer(self, work: Callable[[], object]) -> Callable[[], float]:
        """Each call runs `work` as rounds are run, and returns its seconds."""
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

    def _within_reach(self, batch: Sequence[Generation], shape: Shape) -> Shape:
        """No drafting step is taken that no sequence has room for. A graph keeps its shape, or has no step at all."""
        if not (shape.depth and self.round.drafting):
            return shape
        reach = (self.round.drafting.drafter.context_length or 2**31) + 1 - min(len(each.tokens) for each in batch)
        if not self.graph:
            reach = min(reach, max(each.remaining for each in batch) - 1)
        if reach >= (1 if self.graph else shape.depth):
            return shape
        return replace(shape, depth=max(0, reach))

    def _catch_up(self, batch: Sequence[Generation], shape: Shape, captured: bool) -> float:
        """Give the drafter and lookup the tokens that they have missed, if it is time. Returns the seconds it took."""
        started = time.perf_counter() - self.capture_seconds
        for each in batch if shape.lookup else ():
            if each.lookup:
                each.lookup.index()
        most = self.state.ring - self.draft_room  # so that the ring holds this round's tokens too
        if shape.depth:
            most = shape.nodes + 1 if captured else self.draft_room
        if self.round.drafting and any(each.backlog > most for each in batch):
            self._feed([each for each in batch if each.backlog > 1], self._bucket(batch))
        return time.perf_counter() - self.capture_seconds - started

    def _feed(self, behind: Sequence[Generation], bucket: int) -> None:
        """The drafter takes in all but the newest position, which its next draft begins with."""
        counts = [each.backlog - 1 for each in behind]
        replays = -(-max(counts) // self.draft_room)
        if replays <= _MOST_REPLAYS and (graph := self._graph(bucket, lambda: self._captured_feed(bucket))):
            slots, replay = graph
            for done in range(0, max(counts), self.draft_room):
                waiting = [each.slot for each, count in zip(behind, counts, strict=True) if count > done]
                _fill([slots], [np.array(waiting + [self.state.idle] * (bucket - len(waiting)))])
                replay()
        else:
            rows = self.state.rows(self.state.slots_of(behind), SamplingMode(), behind)
            self.round.catch_up(rows, Packing(counts, self.state.device))
        for each, count in zip(behind, counts, strict=True):
            each.fed += count
        self._wait()

    def _graph(self, key: Hashable, capture: Callable[[], T]) -> T | None:
        """Captured on first use. Where that fails, only the work with this key runs eagerly."""
        if self.graph and key not in self._graphs and key not in self._failed:
            started = time.perf_counter()
            if graph := self._attempt(capture, key):
                self._graphs[key] = graph
            self.capture_seconds += time.perf_counter() - started
        return self._graphs.get(key)

    def _attempt(self, capture: Callable[[], T], key: Hashable = None) -> T | None:
        try:
            return capture()
        except Exception as error:  # noqa: BLE001  # a compiler or a driver may raise anything
            if not self._failed:
                warn(
                    f"Capturing a round failed ({first_line(error)}). Each batch size and draft shape that cannot be "
                    "captured runs eagerly instead, with the same output but more slowly."
                )
            self._failed.add(key)
            self._capture = Capturer(self.state.device)  # the failure may have left its stream or memory unusable
            return None

    def _captured_feed(self, bucket: int) -> tuple[Tensor, Callable[[], None]]:
        """Its slots, and a replay that feeds each of them up to `draft_room` positions."""
        round_, width, device = self.round, self.draft_room, self.state.device
        slots = torch.full([bucket], self.state.idle, device=device)

        def feed() -> None:
            round_.catch_up(round_.state.rows(slots, SamplingMode(), None), Packing([width] * bucket, device))

        return slots, self._capture(feed)

    def _captured(self, arrays: list[Any], shape: Shape, mode: SamplingMode) -> _Graph:
        slots, lookup, ratios = inputs = self.on_device(arrays)
        slots.fill_(self.state.idle)  # capturing runs the round, which must not advance any sequence
        round_ = self.round  # a replay that held the runner would keep the KV pool until the next garbage collection

        def draft() -> tuple[Rows, Draft | None]:
            rows = round_.state.rows(slots, mode, None)
            return rows, round_.draft(rows, shape, lookup, ratios, None)

        replay = self._capture(lambda: round_.finish(*draft()))
        replay()  # the first one also uploads the graph, which would make the controller think the shape slow
        self._wait()
        self._has_captured, timed = True, self.timer(draft) if shape.depth else float
        return _Graph(inputs, replay, min(timed(), timed()))


def _fill(tensors: Sequence[Tensor | None], arrays: Sequence[np.ndarray | None]) -> None:
    for tensor, array in zip(tensors, arrays, strict=True):
        if tensor is not None:
            tensor.copy_(torch.from_numpy(array))
