"""The target's pass, over prompts or over drafts, up to the tokens that it chooses."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from draftsmith.models.attention.interface import Attention
from draftsmith.models.attention.metadata import AttentionMetadata
from draftsmith.models.attention.pool import KVPool
from draftsmith.models.loading.target import Target
from draftsmith.models.model import Features
from draftsmith.models.vision import ImageInputs


class Verifier:
    """Runs the target. In contrastive decoding it also runs the amateur on the same tokens, with a second KV pool."""

    def __init__(self, target: Target, taps: Sequence[int], slots: int) -> None:
        self.lm, self.contrast, self.taps = target.lm, target.contrast, taps
        models = [self.lm, *([self.contrast.amateur] if self.contrast else ())]
        self.pools: list[KVPool] = [model.new_pool(slots) for model in models]
        # With M-RoPE, a slot's text is this far from its plain positions, because of the images before it.
        has_mrope = self.lm.vision and self.lm.vision.has_mrope
        self._shifts = torch.zeros(slots, dtype=torch.long, device=self.lm.device) if has_mrope else None

    def images(self, slots: Tensor, sequences: Sequence[Sequence[int]], starts: Sequence[int]) -> ImageInputs | None:
        """Prepare a prefill of each sequence from its start on."""
        images = self.lm.image_inputs(sequences, starts)
        if self.lm.vision and self._shifts is not None:
            self._shifts[slots] = slots.new_tensor([self.lm.vision.shift(tokens) for tokens in sequences])
        return images

    def __call__(
        self,
        slots: Tensor,  # [batch]
        tokens: Tensor,  # [tokens]
        metadata: AttentionMetadata,
        choose: Callable[[Tensor], Tensor],  # from logits [scored, vocabulary] to tokens [scored]
        scored: Tensor | slice = slice(None),  # the tokens whose successors are wanted
        images: ImageInputs | None = None,  # They come with the positions of their whole pass.
    ) -> tuple[Features, Tensor]:
        positions, own = None, metadata
        if images:
            own = replace(metadata, ahead=images.ahead)
        elif self._shifts is not None:
            positions = metadata.positions + self._shifts[slots[metadata.packing.places[0]]]
        features = self.lm(tokens, Attention(own, self.pools[0], self.lm.triton), self.taps, positions, images)
        logits = self.lm.output(features.hidden[scored]).to(tokens.device)
        if self.contrast:
            amateur = self.contrast.amateur
            hidden = amateur(amateur.readable(tokens), Attention(metadata, self.pools[1], amateur.triton)).hidden
            logits = self.contrast(logits, hidden[scored])
        return features, choose(logits)
