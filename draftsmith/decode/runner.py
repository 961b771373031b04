"""Running rounds: eagerly, with the controller looking between the stages, or as one captured graph for each bucket."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from draftsmith.decode.control.controller import Controller, batch_bucket
from draftsmith.decode.lookup import CONTINUATIONS, lookup_chains
from draftsmith.decode.outcome import Outcome
from draftsmith.decode.round import Draft, Round
from draftsmith.decode.sampling import SamplingMode
from draftsmith.decode.sequence import Generation
from draftsmith.decode.state import Rows
from draftsmith.decode.tree import Shape
from draftsmith.errors import first_line
from draftsmith.heads.base import Drafter
from draftsmith.heads.draft_model import DraftModel
from draftsmith.models.capture import Capturer
from draftsmith.models.loading import Target
from draftsmith.models.model import Features
from draftsmith.models.packing import Packing
from draftsmith.models.support import can_capture, run_eagerly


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
    def __init__(self, round_: Round, target: Target, graph: bool) -> None:
        self.round, self.state, self.lm, self.graph = round_, round_.state, target.lm, graph
        self.capture_seconds = 0.0
        self.forget_graphs()

    def forget_graphs(self) -> None:
        """When a tensor that they use has been reallocated."""
        self._graphs: dict[tuple[int, Shape, SamplingMode], _Graph] = {}
        self._capture = Capturer(self.state.device)

    def run(self, batch: Sequence[Generation], shape: Shape, controller: Controller) -> tuple[Outcome, Features]:
        """The features are those of each sequence's accepted nodes, padded to one length."""
        shape, mode = self._within_reach(batch, shape), SamplingMode.of([each.sampling for each in batch])
        self._catch_up(batch, shape)
        graph = self._graph(batch, shape, mode, controller) if self.graph else None
        started = time.perf_counter()
        inputs = self.inputs(batch, shape, controller)
        if graph:
            _fill(graph.inputs, inputs)
            (report, features), steps, drafting = graph.replay(), shape.depth, graph.draft_seconds
        else:
            slots, lookup, ratios = self.on_device(inputs)
            rows = self.state.rows(slots, mode, batch)
            draft = self.round.draft(rows, shape, lookup, ratios, controller)
            steps, drafting = (draft.beam.depth, time.perf_counter() - started) if draft else (0, 0.0)
            report, features = self.round.finish(rows, draft)
        features = features[: len(features) // len(report) * len(batch)] if len(report) > len(batch) else features
        on_host, seconds = report.cpu().numpy()[: len(batch)], time.perf_counter() - started
        return Outcome.read(on_host, inputs[2] is not None, steps, min(drafting, seconds), seconds), features

    def inputs(self, batch: Sequence[Generation], shape: Shape, controller: Controller) -> list[Any]:
        """What a round needs from the host: the slots, lookup's chains, and the calibration. A graph's are padded."""
        slots, lookup = np.array([each.slot for each in batch]), None
        ratios = controller.ratios(batch) if shape.nodes else None
        lookups = [each.lookup for each in batch if each.lookup] if shape.lookup else []
        if lookups and (self.graph or any(each.matches() for each in lookups)):
            rooms, chains = [each.remaining - 1 for each in batch], min(shape.width, CONTINUATIONS)
            lookup = lookup_chains(lookups, rooms, ratios, shape.nodes, chains)
        if self.graph and (unused := self._bucket(batch) - len(batch)):
            slots = np.pad(slots, (0, unused), constant_values=self.state.idle)
            lookup = lookup if lookup is None else np.pad(lookup, [(0, 0), (0, unused), (0, 0), (0, 0)])
            ratios = ratios if ratios is None else np.pad(ratios, [(0, unused), (0, 0)])
        return [slots, lookup, ratios]

    def on_device(self, inputs: Sequence[np.ndarray | None]) -> list[Any]:
        return [None if each is None else torch.as_tensor(each, device=self.state.device) for each in inputs]

    def timer(self, work: Callable[[], object]) -> Callable[[], float]:
        """Each call runs `work` as rounds are run, and returns its seconds."""
        run = self._capture(work) if self.graph else work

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

    def _bucket(self, batch: Sequence[Generation]) -> int:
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

    def _catch_up(self, batch: Sequence[Generation], shape: Shape) -> None:
        """Feed the drafter all but the newest position, where the backlog is more than this round or the ring takes."""
        most = shape.nodes + 1 if self.graph and shape.depth else self.state.ring // 2
        if self.round.drafting and any(each.backlog > most for each in batch):
            behind = [each for each in batch if each.backlog > 1]
            rows = self.state.rows(self.state.slots_of(behind), SamplingMode(), behind)
            self.round.drafting.feed(rows, Packing([each.backlog - 1 for each in behind], self.state.device))
            self.state.advance(rows, 0, rows.context.lengths - 1, rows.roots)
            for each in behind:
                each.fed += each.backlog - 1
            self._wait()

    def _graph(
        self, batch: Sequence[Generation], shape: Shape, mode: SamplingMode, controller: Controller
    ) -> _Graph | None:
        if (key := (self._bucket(batch), shape, mode)) not in self._graphs:
            started = time.perf_counter()
            try:
                self._graphs[key] = self._captured(self.on_device(self.inputs(batch, shape, controller)), shape, mode)
            except Exception as error:  # noqa: BLE001  # a compiler or a driver may raise anything
                run_eagerly(self.lm, f"Capturing a round failed ({first_line(error)})")
                self.graph = False
                self.forget_graphs()
            self.capture_seconds += time.perf_counter() - started
        return self._graphs.get(key)

    def _captured(self, inputs: list[Any], shape: Shape, mode: SamplingMode) -> _Graph:
        slots, lookup, ratios = inputs
        slots.fill_(self.state.idle)  # capturing runs the round, which must not advance any sequence
        round_ = self.round  # a replay that held the runner would keep the KV pool until the next garbage collection

        def draft() -> tuple[Rows, Draft | None]:
            rows = round_.state.rows(slots, mode, None)
            return rows, round_.draft(rows, shape, lookup, ratios, None)

        replay = self._capture(lambda: round_.finish(*draft()))
        timed = self.timer(draft) if shape.depth else float
        return _Graph(inputs, replay, min(timed(), timed()))


def _fill(tensors: Sequence[Tensor | None], arrays: Sequence[np.ndarray | None]) -> None:
    for tensor, array in zip(tensors, arrays, strict=True):
        if tensor is not None:
            tensor.copy_(torch.from_numpy(array))
