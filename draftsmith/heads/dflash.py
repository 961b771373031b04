"""DFlash (arXiv 2602.06036): drafts a whole block in one pass, with DSpark's previous-token bias as an option.

The block is the target's token x[t+1] and then mask tokens, at positions t+1 onward. It attends to itself in both
directions, and to keys made from the target's features up to t. Slot j guesses the token at its own position.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Self

import torch
from pydantic import Field, NonNegativeInt, PositiveInt, model_validator
from torch import Tensor, nn

from draftsmith.errors import DraftsmithError
from draftsmith.heads.base import Head, LayerOptions, Prediction, choose_taps
from draftsmith.heads.batch import Batch
from draftsmith.heads.layers import Layer, Rope, Rotation, attending, rms_norm
from draftsmith.heads.masks import Mask, draft_mask
from draftsmith.heads.priming.positional import prime_blocks
from draftsmith.heads.priming.sample import Sample
from draftsmith.models.attention import Attention, KVCache
from draftsmith.models.loading import Target
from draftsmith.models.pool import KVShapes
from draftsmith.models.sizes import final_gain

# From a layer's index and its queries, keys and values [blocks * block size, heads, head size] to what it attends to.
BlockAttend = Callable[[int, Tensor, Tensor, Tensor], Tensor]


class DFlashOptions(LayerOptions):
    block_size: int = Field(default=5, ge=2)  # one more than the tokens drafted
    num_layers: PositiveInt = 1
    mask_token_id: NonNegativeInt | None = None
    taps: list[PositiveInt] | None = Field(default=None, min_length=1)
    anchor_share: float = Field(default=0.5, gt=0, le=1)  # of the answers' tokens, at which a block begins in training
    previous_token_rank: NonNegativeInt = 0  # above 0, DSpark's bias

    @model_validator(mode="after")
    def _window_holds_a_block(self) -> Self:
        self.require_window(self.block_size, "block_size")
        return self

    @property
    def has_weights_per_token(self) -> bool:
        return self.train_output or self.previous_token_rank > 0


class DFlash(Head):
    Options = DFlashOptions
    learning_rate, optimizer = 2e-3, "muon"

    def __init__(self, target: Target, options: DFlashOptions, vocabulary: Tensor) -> None:
        super().__init__(target, options, vocabulary)
        self.sizes = sizes = options.sizes(target)
        self.rope = Rope(sizes, target.lm.device)
        self.taps, self.max_depth = choose_taps(target, options.taps), options.block_size - 1
        self.block_size, tokenizer = options.block_size, target.tokenizer
        self.mask_token = next(
            each
            for each in (options.mask_token_id, tokenizer.mask_token_id, tokenizer.pad_token_id, 0)
            if each is not None
        )
        if self.mask_token >= self.vocab_size:
            raise DraftsmithError(
                f"The mask token {self.mask_token} is outside the target's vocabulary. Choose a lower one."
            )
        self.fc = nn.Linear(len(self.taps) * sizes.width, sizes.width, bias=False)
        self.hidden_norm = rms_norm(sizes)
        self.layers = nn.ModuleList(Layer(sizes, qk_norm=True) for _ in range(options.num_layers))
        self.norm = rms_norm(sizes, final_gain(target.lm))
        if rank := options.previous_token_rank:
            self.bias_in, self.bias_out = (
                nn.Embedding(target.lm.vocab_size, rank),
                nn.Linear(rank, len(vocabulary), False),
            )
            nn.init.zeros_(self.bias_out.weight)

    @property
    def widest_fit(self) -> int:
        return max(self.fc.in_features, self.sizes.heads * self.sizes.head_size)

    def prime(self, sample: Sample) -> None:
        prime_blocks(self, sample)

    def fused(self, tapped: Tensor) -> Tensor:
        """[tokens, taps * width] -> [tokens, width]."""
        return self.hidden_norm(self.cast(self.fc(self.cast(tapped))))

    def slots(self, tokens: Tensor, positions: Tensor) -> tuple[Tensor, Rotation]:
        """From each block's first token and position [blocks] to its embeddings [blocks * block size, width]."""
        padded = nn.functional.pad(tokens[:, None], (0, self.block_size - 1), value=self.mask_token)
        own = positions[:, None] + torch.arange(self.block_size, device=positions.device)
        return self.embed(padded.flatten()), self.rope.at(own.flatten())

    def context(self, tapped: Tensor, positions: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Each layer's keys and values for the target's features: [tokens, kv heads, head size]."""
        fused, at = self.fused(tapped), self.rope.at(positions)
        return [layer.self_attn.keys_and_values(fused, at) for layer in self.layers if isinstance(layer, Layer)]

    def blocks(self, tokens: Tensor, positions: Tensor, attend: BlockAttend) -> Tensor:
        """From each block's first token and position [blocks] to its states [blocks, block size − 1, width]."""
        stream, at = self.slots(tokens, positions)
        for index, layer in enumerate(self.layers):
            stream = layer(stream, at, partial(attend, index))
        return self.norm(stream).unflatten(0, (-1, self.block_size))[:, 1:]

    def after(self, states: Tensor, previous: Tensor) -> Tensor:
        """The states, with what the bias needs of the token before each."""
        return torch.cat([states, self.bias_in(previous)], dim=-1) if self.options.previous_token_rank else states

    def logits(self, states: Tensor, index: int = 0) -> Tensor:
        logits = self.output(states[..., : self.width])
        return logits + self.bias_out(states[..., self.width :]) if self.options.previous_token_rank else logits

    def output_parameters(self) -> list[nn.Parameter]:
        return [*self.output.parameters(), *(self.bias_out.parameters() if self.options.previous_token_rank else ())]

    @property
    def anchor_share(self) -> float:
        return self.options.anchor_share

    def masks(self, batch: Batch) -> Sequence[Mask]:
        return [draft_mask(batch, range(1, 1 + self.block_size), self.block_size, self.options.sliding_window)]

    def predict(self, batch: Batch, masks: Sequence[Mask]) -> Prediction:
        context = self.context(batch.features.tapped, batch.positions)

        def attend(layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
            row_keys, row_values = context[layer]
            return masks[0].attend(queries, torch.cat([row_keys, keys]), torch.cat([row_values, values]))

        tokens = torch.stack([batch.at_anchors(batch.labels, ahead) for ahead in range(self.block_size - 1)])
        states = self.blocks(tokens[0], batch.at_anchors(batch.positions) + 1, attend)
        return Prediction(self.after(states.transpose(0, 1), tokens))

    @property
    def kv_shapes(self) -> KVShapes:
        return self.layer_shapes(self.sizes, len(self.layers))

    def prefill(self, tokens: Tensor, inputs: Tensor, attention: Attention) -> Tensor:
        for layer, (keys, values) in enumerate(self.context(inputs, attention.positions)):
            attention.store(layer, keys.transpose(0, 1)[None], values.transpose(0, 1)[None])
        return inputs[:, :0]

    def first(self, states: Tensor, roots: Tensor, cache: KVCache) -> tuple[Tensor, Tensor]:
        slots = torch.arange(self.block_size, device=roots.device).expand(len(roots), -1)
        whole = cache.tree(slots.new_ones(*slots.shape, self.block_size, dtype=torch.bool), slots)
        attend = attending(whole, self.options.sliding_window)
        block = self.blocks(roots, cache.context.lengths, lambda _, *tensors: attend(*tensors))[:, None]
        return self.logits(self.after(block[:, :, 0], roots[:, None])), block

    def extend(self, states: Tensor, tokens: Tensor, depth: int, attention: Attention) -> tuple[Tensor, Tensor]:
        logits = self.output(states[:, :, depth])
        return logits + self.bias_out(self.bias_in(tokens)) if self.options.previous_token_rank else logits, states
