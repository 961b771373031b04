"""Medusa heads (Cai et al., arXiv 2401.10774).

Head k, from 0, maps the last hidden state f[t] to x[t+k+2]; the target itself supplies x[t+1]. No head sees the
tokens drafted before its own, so one pass drafts every depth.
"""

from collections.abc import Sequence
from typing import Any

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from draftsmith.heads.base import Head, HeadOptions, Prediction
from draftsmith.heads.batch import Batch
from draftsmith.heads.parts.layers import ResidualBlock
from draftsmith.heads.parts.masks import Mask
from draftsmith.models.attention.interface import Attention, KVCache
from draftsmith.models.loading.target import Target


class MedusaOptions(HeadOptions):
    num_heads: PositiveInt = Field(default=4, description="The number of heads, which is the longest draft.")
    num_layers: PositiveInt = Field(default=1, description="The number of residual blocks in each head.")


class Medusa(Head):
    name = "medusa"
    summary = "It reads the last token's final hidden state, and predicts all depths independently in one pass."
    Options = MedusaOptions
    layout = "medusa"
    learning_rate = 2e-3

    def __init__(self, target: Target, options: MedusaOptions, vocabulary: Tensor) -> None:
        super().__init__(target, options, vocabulary)
        self.max_depth = options.num_heads
        self.heads = nn.ModuleList(
            nn.Sequential(*(ResidualBlock(target.lm.width) for _ in range(options.num_layers)))
            for _ in range(options.num_heads)
        )
        own = options.num_heads - 1 if options.train_output else 0
        self.later_outputs = nn.ModuleList(target.lm.output.restricted(vocabulary, trained=True) for _ in range(own))

    def output_at(self, index: int) -> Any:
        return self.later_outputs[index - 1] if index and self.later_outputs else self.output

    def logits(self, states: Tensor, index: int = 0) -> Tensor:
        return self.output_at(index)(states)

    def output_parameters(self) -> list[nn.Parameter]:
        return [*self.output.parameters(), *self.later_outputs.parameters()]

    def predict(self, batch: Batch, masks: Sequence[Mask]) -> Prediction:
        hidden = self.cast(batch.at_anchors(batch.features.hidden))
        return Prediction(torch.stack([head(hidden) for head in self.heads]))

    def first(self, states: Tensor, roots: Tensor, cache: KVCache) -> tuple[Tensor, Tensor]:
        """The state is the logits of every depth."""
        outputs = [head(self.cast(states)) for head in self.heads]
        if self.later_outputs:
            logits = torch.stack([self.logits(output, index) for index, output in enumerate(outputs)], dim=1)
        else:
            logits = self.logits(torch.stack(outputs, dim=1))
        return logits[:, :1], logits[:, None]

    def extend(self, states: Tensor, tokens: Tensor, depth: int, attention: Attention) -> tuple[Tensor, Tensor]:
        return states[:, :, depth], states
