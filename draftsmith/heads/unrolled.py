"""What EAGLE, EAGLE-3 and MTP share: a transformer step from a token and a state to the next state.

Step 0 pairs x[t+1] with the target's features at t, at position t, and guesses x[t+2]. Each further step pairs the
drafted token with the head's own state, one position later. It attends to step 0 at every position up to t, and to
the earlier steps of its own draft.
"""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from pydantic import PositiveInt
from torch import Tensor

from draftsmith.heads.anchors import Anchors
from draftsmith.heads.base import Accepted, Batch, Head, LayerOptions, Node, Prediction, as_segments
from draftsmith.heads.layers import Attend, Rope, Rotation
from draftsmith.models.attention import attend_through
from draftsmith.models.cache import KVCache
from draftsmith.models.layout import Layout, Segment
from draftsmith.models.loading import Target
from draftsmith.models.model import Features


class UnrolledOptions(LayerOptions):
    unroll: PositiveInt = 2  # steps of each draft in training


class UnrolledHead(Head):
    learning_rate, optimizer = 1.5e-3, "muon"

    def __init__(self, target: Target, options: Any, vocabulary: Tensor) -> None:
        super().__init__(target, options, vocabulary)
        self.sizes = options.sizes(target)
        self.rope = Rope(self.sizes)

    def enter(self, features: Features) -> Tensor:
        """The state of step 0, from the target's features."""
        return self.cast(features.hidden)

    @abstractmethod
    def step(self, index: int, embedded: Tensor, state: Tensor, at: Rotation, attend: Attend) -> tuple[Tensor, Tensor]:
        """What the output layer reads, and the state for the next step: each [tokens, width]."""

    def first_step(self, batch: Batch) -> tuple[Tensor, Tensor, list[tuple[Tensor, Tensor]]]:
        """Step 0 at every row, with each layer's keys and values."""
        layout, context = Layout([Segment(*each) for each in enumerate(batch.sequences)], None, self.device), []

        def attend(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
            context.append((keys, values))
            return _through(layout)(queries, keys, values)

        embedded, at = self.embed(batch.labels), self.rope.at(batch.positions)
        return *self.step(0, embedded, self.enter(batch.features), at, attend), context

    def forward(self, batch: Batch) -> Prediction:
        anchors, (output, state, context) = Anchors.of(batch), self.first_step(batch)
        drafted: list[tuple[Tensor, Tensor]] = []  # by step and then layer: those of the later steps, by anchor

        def attend_later(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
            layer = len(drafted) % len(context)
            drafted.append((keys, values))
            own_keys, own_values = (torch.stack(each, 1) for each in zip(*drafted[layer :: len(context)], strict=True))
            return anchors.attend(queries[:, None], context[layer], (own_keys, own_values))[:, 0]

        outputs, state = [output[anchors.rows]], state[anchors.rows]
        for index in range(1, self.options.unroll):
            embedded, at = self.embed(anchors.tokens(index)), self.rope.at(anchors.positions(index))
            output, state = self.step(index, embedded, state, at, attend_later)
            outputs.append(output)
        return anchors.prediction(outputs)

    def session(self, slots: int) -> "UnrolledSession":
        return UnrolledSession(self, slots)


def _through(layout: Layout) -> Attend:
    def attend(*tensors: Tensor) -> Tensor:
        queries, keys, values = (each.transpose(0, 1)[None] for each in tensors)
        return attend_through(layout, queries, keys, values)[0]

    return attend


class UnrolledSession:
    def __init__(self, head: UnrolledHead, slots: int) -> None:
        self.head = head
        self.cache = KVCache(slots)
        self.outputs: dict[int, Tensor] = {}  # by slot: step 0's, at the last accepted position
        self.states: dict[int, list[Tensor]] = {}  # by slot: step 0's, and then each node's

    def observe(self, updates: Sequence[Accepted]) -> None:
        # Accepted positions are computed again, now from the target's true features.
        for update in updates:
            self.cache.truncate(update.slot, update.start)
        state = self.head.enter(Features.join([update.features for update in updates]))
        outputs, states = self._step(0, [Segment(update.slot, update.tokens[1:]) for update in updates], state)
        last = -1
        for update in updates:
            last += len(update.features)
            self.outputs[update.slot], self.states[update.slot] = outputs[last], [states[last]]

    def first(self, slots: Sequence[int]) -> Tensor:
        return self.head.logits(torch.stack([self.outputs[slot] for slot in slots]))

    def extend(self, nodes: Sequence[Node]) -> Tensor:
        parents = torch.stack([self.states[node.slot][node.parent + 1] for node in nodes])
        outputs, states = self._step(nodes[0].depth, as_segments(nodes), parents)
        for node, state in zip(nodes, states, strict=True):
            self.states[node.slot].append(state)
        return self.head.logits(outputs)

    def _step(self, index: int, segments: Sequence[Segment], state: Tensor) -> tuple[Tensor, Tensor]:
        head, layout = self.head, Layout(segments, self.cache, state.device)
        return head.step(index, head.embed(layout.tokens), state, head.rope.at(layout.positions), _through(layout))
