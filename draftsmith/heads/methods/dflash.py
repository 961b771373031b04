"""DFlash (arXiv 2602.06036): drafts a whole block in one pass. The other block drafters build on it.

The block is the target's token x[t+1] and then mask tokens, at positions t+1 onward. It attends to itself in both
directions, and to keys made from the target's features up to t. In the fill-in layout each mask guesses the token at
its own position. In the anchor-first layout every slot guesses the one after it, which gives one more.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Self

import torch
from pydantic import Field, NonNegativeInt, PositiveInt, model_validator
from torch import Tensor, nn

from draftsmith.errors import DraftsmithError
from draftsmith.heads.base import TAPS, GpuSize, Head, LayerOptions, Prediction, choose_taps
from draftsmith.heads.batch import Batch
from draftsmith.heads.parts.layers import Layer, Rope, Rotation, attend_in, rms_norm
from draftsmith.heads.parts.mask_token import named_mask_token
from draftsmith.heads.parts.masks import Mask, draft_mask
from draftsmith.heads.priming.positional import prime_blocks
from draftsmith.heads.priming.sample import Sample
from draftsmith.models.anatomy import embedding_matrix, scales_embeddings
from draftsmith.models.attention.interface import Attention, KVCache
from draftsmith.models.attention.pool import KVShapes
from draftsmith.models.loading.target import Target
from draftsmith.models.sizes import final_gain

# From a layer's index and its queries, keys and values [blocks * block size, heads, head size] to what it attends to.
BlockAttend = Callable[[int, Tensor, Tensor, Tensor], Tensor]

BLOCK_SIZE = "The positions in a block. It drafts one token fewer, unless `sample_from_anchor` is set."
SAMPLE_FROM_ANCHOR = (
    "Each position predicts the next token. Otherwise each mask token predicts the token at its own position."
)


class BlockOptions(LayerOptions):
    block_size: int = Field(default=5, ge=2, description=BLOCK_SIZE)
    sample_from_anchor: bool = Field(default=False, description=SAMPLE_FROM_ANCHOR)
    num_layers: PositiveInt = Field(default=1, description="The number of transformer layers.")
    mask_token_id: NonNegativeInt | None = Field(
        default=None,
        description="The placeholder for the positions to be drafted. By default it is the tokenizer's mask or "
        "padding token, or a spare or reserved row of the embedding if that token also ends answers.",
    )
    taps: list[PositiveInt] | None = Field(default=None, min_length=1, description=TAPS)
    anchor_share: float = Field(
        default=0.5, gt=0, le=1, description="The share of the answers' tokens at which a block begins in training."
    )
    window_layers: list[NonNegativeInt] | None = Field(
        default=None, description="The layers, counted from 0, that use `sliding_window`. By default all do."
    )
    causal_layers: list[NonNegativeInt] = Field(
        default_factory=list, description="The layers that are causal within the block, as in some published heads."
    )
    bare_matrices: bool = Field(
        default=False,
        description="Use the target's embedding without its scale, and its output layer without its soft cap, as "
        "serving engines do. It is on for a new head if the target has either, as Gemma does.",
    )

    @model_validator(mode="after")
    def _window_holds_a_block(self) -> Self:
        self.require_window(self.block_size, "block_size")
        if max([0, *self.causal_layers, *(self.window_layers or ())]) >= self.num_layers:
            raise ValueError(f"window_layers and causal_layers count from 0, and num_layers is {self.num_layers}")
        return self

    def attention_of(self, layer: int) -> tuple[int | None, bool]:
        """Return the layer's window, and whether it is causal."""
        windowed = self.window_layers is None or layer in self.window_layers
        return self.sliding_window if windowed else None, layer in self.causal_layers


class DFlashOptions(BlockOptions):
    previous_token_rank: NonNegativeInt = Field(
        default=0, description="Above 0, add DSpark's bias with plain tables. The head is then exported as DSpark."
    )

    @property
    def has_weights_per_token(self) -> bool:
        return self.train_output or self.previous_token_rank > 0


class BlockHead(Head):
    layout = "block"
    learning_rate, optimizer = 2e-3, "muon"

    def __init__(self, target: Target, options: Any, vocabulary: Tensor) -> None:
        super().__init__(target, options, vocabulary)
        self.sizes = sizes = options.sizes(target)
        self.rope = Rope(sizes, target.lm.device)
        self.first_slot = int(not options.sample_from_anchor)  # that guesses a token
        self.taps, self.max_depth = choose_taps(target, options.taps), options.block_size - self.first_slot
        self.kinds = [options.attention_of(layer) for layer in range(options.num_layers)]
        self.block_size = options.block_size
        # All layers make their keys from the target's features, so further layers see no further back.
        self.window = self.reach = options.sliding_window if all(window for window, _ in self.kinds) else None
        if options.bare_matrices:
            self.output.softcap = None
            if scales_embeddings(target.lm):
                self._embed = partial(nn.functional.embedding, weight=embedding_matrix(target.lm))
        self.mask_token = named_mask_token(target) if options.mask_token_id is None else options.mask_token_id
        if self.mask_token >= self.vocab_size:
            raise DraftsmithError(
                f"The mask token {self.mask_token} is outside the target's vocabulary. Choose a lower one."
            )
        self.fc = nn.Linear(len(self.taps) * sizes.width, sizes.width, bias=False)
        self.hidden_norm = rms_norm(sizes)
        self.layers = nn.ModuleList(self.new_layer() for _ in range(options.num_layers))
        self.norm = rms_norm(sizes, final_gain(target.lm))

    @classmethod
    def options_for_engines(cls, target: Target) -> dict[str, Any]:
        return {"bare_matrices": True} if scales_embeddings(target.lm) or target.lm.output.softcap else {}

    def new_layer(self) -> Layer:
        return Layer(self.sizes, qk_norm=True)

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
        """From each block's first token and position [blocks] to its states [blocks, depths, width]."""
        stream, at = self.slots(tokens, positions)
        for index, layer in enumerate(self.layers):
            stream = layer(stream, at, partial(attend, index))
        return self.norm(stream).unflatten(0, (-1, self.block_size))[:, self.first_slot :]

    def after(self, states: Tensor, previous: Tensor) -> Tensor:
        """The states, with what `logits` needs of the token before each."""
        return states

    def kept(self, block: Tensor) -> Tensor:
        """What drafting keeps of a block's states [..., depths, width]."""
        return block

    def guess(self, kept: Tensor, previous: Tensor) -> Tensor:
        """From what was `kept` of one slot [batch, 1, ...] to the logits after each of `previous` [batch, width]."""
        return self.output(kept)

    @property
    def anchor_share(self) -> float:
        return self.options.anchor_share

    def masks(self, batch: Batch) -> Sequence[Mask]:
        ahead = range(1, 1 + self.block_size)
        built = {kind: draft_mask(batch, ahead, self.block_size, *kind) for kind in set(self.kinds)}
        return [built[kind] for kind in self.kinds]

    def predict(self, batch: Batch, masks: Sequence[Mask]) -> Prediction:
        context = self.context(batch.features.tapped, batch.positions)

        def attend(layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
            row_keys, row_values = context[layer]
            return masks[layer].attend(queries, torch.cat([row_keys, keys]), torch.cat([row_values, values]))

        tokens = torch.stack(
            [batch.at_anchors(batch.labels, ahead) for ahead in range(self.block_size - self.first_slot)]
        )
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
        whole = slots.new_ones(*slots.shape, self.block_size, dtype=torch.bool)
        passes = {causal: cache.tree(whole.tril() if causal else whole, slots) for _, causal in set(self.kinds)}

        def attend(layer: int, *tensors: Tensor) -> Tensor:
            window, causal = self.kinds[layer]
            return attend_in(passes[causal], layer, window, *tensors)

        kept = self.kept(self.blocks(roots, cache.context.lengths, attend)[:, None])
        return self.guess(kept[:, :, 0], roots[:, None]), kept

    def extend(self, states: Tensor, tokens: Tensor, depth: int, attention: Attention) -> tuple[Tensor, Tensor]:
        return self.guess(states[:, :, depth], tokens), states


class DFlash(BlockHead):
    name = "dflash"
    summary = "It reads three layers' hidden states, of all tokens. One transformer pass predicts a whole block."
    Options = DFlashOptions
    unexportable = ("sample_from_anchor",)
    auto_rank = 6
    gpu_sizes = (
        GpuSize({"num_layers": 5, "block_size": 16}, least_tokens=100e6),
        GpuSize({"num_layers": 2, "block_size": 8}, least_tokens=20e6),
        GpuSize({"num_layers": 1, "block_size": 8}),
    )

    def __init__(self, target: Target, options: DFlashOptions, vocabulary: Tensor) -> None:
        super().__init__(target, options, vocabulary)
        if rank := options.previous_token_rank:
            self.bias_in, self.bias_out = nn.Embedding(self.vocab_size, rank), nn.Linear(rank, len(vocabulary), False)
            nn.init.zeros_(self.bias_out.weight)

    def after(self, states: Tensor, previous: Tensor) -> Tensor:
        return torch.cat([states, self.bias_in(previous)], dim=-1) if self.options.previous_token_rank else states

    def logits(self, states: Tensor, index: int = 0) -> Tensor:
        logits = self.output(states[..., : self.width])
        return logits + self.bias_out(states[..., self.width :]) if self.options.previous_token_rank else logits

    def output_parameters(self) -> list[nn.Parameter]:
        return [*self.output.parameters(), *(self.bias_out.parameters() if self.options.previous_token_rank else ())]

    def guess(self, kept: Tensor, previous: Tensor) -> Tensor:
        logits = self.output(kept)
        return logits + self.bias_out(self.bias_in(previous)) if self.options.previous_token_rank else logits
