"""DFlash2: DFlash with short convolutions along the block, and a selector among each slot's likeliest tokens.

Candidate c after token p scores u[c] + Σⱼ A[p, j]·(P h)[j]·S[c, j], where h is the slot's state and u its logits.
"""

import math
from collections.abc import Callable
from functools import partial

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn
from torch.nn.functional import embedding, pad

from draftsmith.errors import DraftsmithError
from draftsmith.heads.base import GpuSize
from draftsmith.heads.methods.dflash import BlockHead
from draftsmith.heads.parts.codebooks import CodebookOptions, Codebooks
from draftsmith.heads.parts.layers import Attend, Layer, Rotation
from draftsmith.heads.priming.positional import prime_blocks
from draftsmith.heads.priming.sample import Sample
from draftsmith.models.loading.target import Target
from draftsmith.models.sizes import Sizes

_USUAL_GROUP = 16
_NO_CANDIDATE = 30.0  # how far below the candidates' logits the others lie


class DFlash2Options(CodebookOptions):
    conv_kernel_size: PositiveInt = Field(default=2, description="The length of the convolutions along the block.")
    conv_group_size: PositiveInt | None = Field(
        default=None,
        description="The channels that share a convolution's dynamic weight. By default 16, or as much of 16 as "
        "divides the hidden size.",
    )
    selector_top_k: PositiveInt = Field(default=16, description="The candidates among which the selector picks.")


class BlockConvolution(nn.Module):
    """A causal filter on a sublayer's input and one on its output. The input moves both, in groups of channels."""

    def __init__(self, width: int, taps: int, group: int, block_size: int) -> None:
        super().__init__()
        self.taps, self.group, self.block_size = taps, group, block_size
        self.base_kernel = nn.Parameter(pad(torch.ones(2, 1, width), (0, 0, 0, taps - 1)))  # the identity
        self.kernel_projection = nn.Linear(width, 2 * taps * width // group, bias=False)
        nn.init.zeros_(self.kernel_projection.weight)

    def forward(self, normed: Tensor, sublayer: Callable[[Tensor], Tensor]) -> Tensor:
        """`normed` is [blocks * block size, width]."""
        offsets = self.kernel_projection(normed).view(
            -1, self.block_size, 2, self.taps, normed.shape[1] // self.group, 1
        )
        return self._filtered(sublayer(self._filtered(normed, offsets, 0)), offsets, 1)

    def _filtered(self, values: Tensor, offsets: Tensor, side: int) -> Tensor:
        grouped = values.reshape(*offsets.shape[:2], -1, self.group)
        base = self.base_kernel[side].view(self.taps, -1, self.group)
        total = (base[0] + offsets[:, :, side, 0]) * grouped
        for tap in range(1, min(self.taps, self.block_size)):
            total = total + (base[tap] + offsets[:, :, side, tap]) * pad(grouped[:, :-tap], (0, 0, 0, 0, tap, 0))
        return total.reshape(values.shape)


class ConvolvedLayer(Layer):
    def __init__(self, sizes: Sizes, taps: int, group: int, block_size: int) -> None:
        super().__init__(sizes, qk_norm=True)
        self.attention_conv, self.mlp_conv = (BlockConvolution(sizes.width, taps, group, block_size) for _ in range(2))

    def forward(
        self, stream: Tensor, rotation: Rotation, attend: Attend, attention_input: Tensor | None = None
    ) -> Tensor:
        stream = stream.to(self.post_attention_layernorm.weight.dtype)
        attention = partial(self.self_attn, rotation=rotation, attend=attend)
        stream = stream + self.attention_conv(self.input_layernorm(stream), attention)
        return stream + self.mlp_conv(self.post_attention_layernorm(stream), self.mlp)


class DFlash2(BlockHead):
    name = "dflash2"
    summary = (
        "It is `dflash` with short convolutions along the block. A selector picks among each position's likeliest "
        "tokens, given the previous one."
    )
    Options = DFlash2Options
    unexportable = "sample_from_anchor", "draft_vocab_size", "train_output"
    auto_rank = 4
    gpu_sizes = (
        GpuSize({"num_layers": 5, "block_size": 8, "factored": False}, least_tokens=100e6),
        GpuSize({"num_layers": 2, "block_size": 8}, least_tokens=20e6),
        GpuSize({"num_layers": 1, "block_size": 8}),
    )
    drafts_whole_vocabulary = True  # as the engines' selectors do

    def __init__(self, target: Target, options: DFlash2Options, vocabulary: Tensor) -> None:
        super().__init__(target, options, vocabulary)
        self.codebooks, self.top_k = Codebooks(self), min(options.selector_top_k, len(vocabulary))
        self.hidden_projection = nn.Linear(self.width, self.codebooks.rank, bias=False)

    @property
    def group(self) -> int:
        return self.options.conv_group_size or math.gcd(_USUAL_GROUP, self.width)

    def new_layer(self) -> Layer:
        if self.width % self.group:
            raise DraftsmithError(f"drafter.conv_group_size must divide the target's width, which is {self.width}.")
        return ConvolvedLayer(self.sizes, self.options.conv_kernel_size, self.group, self.block_size)

    @property
    def widest_fit(self) -> int:
        return max(super().widest_fit, self.sizes.heads * self.sizes.head_size + self.width)

    def prime(self, sample: Sample) -> None:
        """The gate P h starts near 1, by reading the direction that all states share."""
        change, mean = prime_blocks(self, sample, with_previous=True, alone=True)
        self.codebooks.prime(self, change)
        self.hidden_projection.weight.mul_(0.05).add_(mean / mean.square().sum())

    def after(self, states: Tensor, previous: Tensor) -> Tensor:
        gated = self.codebooks.code(previous) * self.hidden_projection(states)
        return torch.cat([states, gated.to(states.dtype)], dim=-1)

    def trained_logits(self, states: Tensor, index: int = 0) -> Tensor:
        return self.output(states[..., : self.width])

    def logits(self, states: Tensor, index: int = 0) -> Tensor:
        unary, columns = self.trained_logits(states).topk(self.top_k)
        return self._spread(self._scores(unary, columns, states[..., self.width :]), columns)

    def output_parameters(self) -> list[nn.Parameter]:
        return [*self.output.parameters(), *self.codebooks.next.parameters()]

    def side_loss(self, states: Tensor, logits: Tensor, p: Tensor) -> Tensor:
        """The selector's cross-entropy over the candidates, weighted by the mass of p that lies on them."""
        unary, columns = logits.topk(self.top_k)
        log_q = self._scores(unary, columns, states[..., self.width :]).log_softmax(dim=-1)
        return -(p.gather(1, columns) * log_q).sum(dim=-1)

    def kept(self, block: Tensor) -> Tensor:
        """Each slot's candidates, their logits and its gate. fp32 holds the columns exactly."""
        unary, columns = self.output(block).topk(self.top_k)
        return torch.cat([unary, columns.float(), self.hidden_projection(block).float()], dim=-1)

    def guess(self, kept: Tensor, previous: Tensor) -> Tensor:
        unary, columns, gate = kept.tensor_split([self.top_k, 2 * self.top_k], dim=-1)
        codes = self.codebooks.code(previous)
        scores = self._scores(unary, columns.long(), codes * gate.to(codes.dtype))
        return self._spread(scores, columns.long().expand_as(scores))

    def _scores(self, unary: Tensor, columns: Tensor, gated: Tensor) -> Tensor:
        """[..., candidates], from `gated` [..., rank], which is A[p] ⊙ P h."""
        table = self.codebooks.next.weight
        if self.codebooks.factored:
            table, gated = self.output.projection.weight, self.codebooks.next(gated)
        return unary + (embedding(columns, table) @ gated.to(table.dtype)[..., None])[..., 0].float()

    def _spread(self, scores: Tensor, columns: Tensor) -> Tensor:
        floor = scores.amin(dim=-1, keepdim=True) - _NO_CANDIDATE
        return floor.expand(*scores.shape[:-1], len(self.vocabulary)).scatter(-1, columns, scores)
