"""What EAGLE, EAGLE-3 and MTP share: a transformer step from a token and a state to the next state.

Step 0 pairs x[t+1] with the target's features at t, at position t, and guesses x[t+2]. Each further step pairs the
drafted token with the head's own state, one position later. It attends to step 0 at every position up to t, and to
the earlier steps of its own draft.
"""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import torch
from pydantic import Field, PositiveInt, model_validator
from torch import Tensor

from draftsmith.heads.base import UNROLL, UNROLL_SIZES, GpuSize, Head, LayerOptions, Prediction
from draftsmith.heads.batch import Batch
from draftsmith.heads.parts.layers import Attend, Rope, Rotation, attending
from draftsmith.heads.parts.masks import Mask, causal_mask, draft_mask
from draftsmith.models.attention.interface import Attention, KVCache
from draftsmith.models.attention.pool import KVShapes
from draftsmith.models.loading.target import Target
from draftsmith.models.model import Features


class UnrolledOptions(LayerOptions):
    unroll: PositiveInt = Field(default=2, description=UNROLL)

    @model_validator(mode="after")
    def _window_holds_a_draft(self) -> Self:
        self.require_window(self.unroll, "unroll")
        return self


class UnrolledHead(Head):
    learning_rate, optimizer = 1.5e-3, "muon"
    gpu_sizes: ClassVar[tuple[GpuSize, ...]] = UNROLL_SIZES
    layers_per_step = 1

    def __init__(self, target: Target, options: Any, vocabulary: Tensor) -> None:
        super().__init__(target, options, vocabulary)
        self.sizes = options.sizes(target)
        self.rope = Rope(self.sizes, target.lm.device)
        self.window = options.sliding_window
        self.reach = self.window and self.window * getattr(options, "num_layers", 1)
        self.image_embeddings = getattr(options, "image_embeddings", False)
        self.taps = (0,) * self.image_embeddings

    def inputs(self, features: Features) -> Tensor:
        """With `image_embeddings`, they begin with what entered the target at the next position."""
        if not self.image_embeddings:
            return super().inputs(features)
        embedded, tapped = features.tapped.tensor_split([self.width], dim=1)
        return torch.cat([embedded.roll(-1, 0), tapped if tapped.shape[1] else features.hidden], dim=1)

    def _entry(self, tokens: Tensor, in_image: Tensor | None, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Return the embeddings and the states of step 0."""
        if in_image is None:
            return self.embed(tokens), self.enter(inputs)
        images, inputs = inputs.tensor_split([self.width], dim=1)
        return torch.where(in_image[:, None], self.cast(images), self.embed(tokens.clamp_min(0))), self.enter(inputs)

    def enter(self, inputs: Tensor) -> Tensor:
        """The state of step 0, from the target's features."""
        return self.cast(inputs)

    @abstractmethod
    def step(self, index: int, embedded: Tensor, state: Tensor, at: Rotation, attend: Attend) -> tuple[Tensor, Tensor]:
        """What the output layer reads, and the state for the next step: each [tokens, width]."""

    def masks(self, batch: Batch) -> Sequence[Mask]:
        window, later = self.options.sliding_window, range(1, self.options.unroll)
        return [causal_mask(batch, window), *(draft_mask(batch, range(at, at + 1), at, window) for at in later)]

    def first_step(self, batch: Batch, mask: Mask | None = None) -> tuple[Tensor, Tensor, list[tuple[Tensor, Tensor]]]:
        """Step 0 at every row, with each layer's keys and values."""
        causal, context = mask or causal_mask(batch, self.options.sliding_window), []

        def attend(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
            context.append((keys, values))
            return causal.attend(queries, keys, values)

        entry = self._entry(
            batch.labels, batch.in_image if self.image_embeddings else None, self.inputs(batch.features)
        )
        return *self.step(0, *entry, self.rope.at(batch.positions), attend), context

    def predict(self, batch: Batch, masks: Sequence[Mask]) -> Prediction:
        output, state, context = self.first_step(batch, masks[0])
        drafted: list[tuple[Tensor, Tensor]] = []  # by step and then layer: the later steps' keys and values

        def attend_later(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
            step, layer = len(drafted) // len(context), len(drafted) % len(context)
            drafted.append((keys, values))
            own = [torch.stack([pair[at] for pair in drafted[layer :: len(context)]], 1).flatten(0, 1) for at in (0, 1)]
            return masks[1 + step].attend(queries, *(torch.cat([context[layer][at], own[at]]) for at in (0, 1)))

        outputs, state, positions = (
            [batch.at_anchors(output)],
            batch.at_anchors(state),
            batch.at_anchors(batch.positions),
        )
        for index in range(1, self.options.unroll):
            embedded, at = self.embed(batch.at_anchors(batch.labels, index)), self.rope.at(positions + index)
            output, state = self.step(index, embedded, state, at, attend_later)
            outputs.append(output)
        return Prediction(torch.stack(outputs))

    @property
    def kv_shapes(self) -> KVShapes:
        return self.layer_shapes(self.sizes, self.layers_per_step)

    def prefill(self, tokens: Tensor, inputs: Tensor, attention: Attention) -> Tensor:
        """Accepted positions are computed again, now from the target's true features."""
        entry = self._entry(tokens, tokens < 0 if self.image_embeddings else None, inputs)
        return torch.stack(self._cached_step(0, *entry, attention), dim=1)

    def first(self, states: Tensor, roots: Tensor, cache: KVCache) -> tuple[Tensor, Tensor]:
        output, state = states.split(1, dim=1)
        return self.logits(output), state

    def extend(self, states: Tensor, tokens: Tensor, depth: int, attention: Attention) -> tuple[Tensor, Tensor]:
        parents = states.expand(*tokens.shape, -1).flatten(0, 1)
        output, state = self._cached_step(depth, self.embed(tokens.flatten()), parents, attention)
        return self.logits(output).unflatten(0, tokens.shape), state.unflatten(0, tokens.shape)

    def _cached_step(self, index: int, embedded: Tensor, state: Tensor, attention: Attention) -> tuple[Tensor, Tensor]:
        attend = attending(attention, self.options.sliding_window)
        return self.step(index, embedded, state, self.rope.at(attention.positions), attend)
