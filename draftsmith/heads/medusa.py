"""Medusa heads (Cai et al., arXiv 2401.10774).

Head k, from 0, maps the last hidden state f[t] to x[t+k+2]; the target itself supplies x[t+1]. No head sees the
tokens drafted before its own, so one pass drafts every depth.
"""

from collections.abc import Sequence

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from draftsmith.heads.anchors import Anchors
from draftsmith.heads.base import Accepted, Batch, Head, HeadOptions, Node, Prediction
from draftsmith.heads.layers import ResidualBlock
from draftsmith.target.loading import Target


class MedusaOptions(HeadOptions):
    num_heads: PositiveInt = 4
    num_layers: PositiveInt = 1


class Medusa(Head):
    Options = MedusaOptions
    learning_rate = 2e-3

    def __init__(self, target: Target, options: MedusaOptions, vocabulary: Tensor) -> None:
        super().__init__(target, options, vocabulary)
        self.max_depth = options.num_heads
        self.heads = nn.ModuleList(
            nn.Sequential(*(ResidualBlock(target.lm.width) for _ in range(options.num_layers)))
            for _ in range(options.num_heads)
        )

    def forward(self, batch: Batch) -> Prediction:
        anchors = Anchors.of(batch)
        hidden = self.cast(batch.features.hidden[anchors.rows])
        return anchors.prediction([head(hidden) for head in self.heads])

    def session(self, slots: int) -> "MedusaSession":
        return MedusaSession(self)


class MedusaSession:
    def __init__(self, medusa: Medusa) -> None:
        self.medusa = medusa
        self.hidden: dict[int, Tensor] = {}  # by slot: [width]
        self.logits: dict[int, Tensor] = {}  # by slot: [heads, draft vocabulary]

    def observe(self, updates: Sequence[Accepted]) -> None:
        self.hidden |= {update.slot: update.features.hidden[-1] for update in updates}

    def first(self, slots: Sequence[int]) -> Tensor:
        hidden = self.medusa.cast(torch.stack([self.hidden[slot] for slot in slots]))
        logits = self.medusa.logits(torch.stack([head(hidden) for head in self.medusa.heads], dim=1))
        self.logits = dict(zip(slots, logits, strict=True))
        return logits[:, 0]

    def extend(self, nodes: Sequence[Node]) -> Tensor:
        return torch.stack([self.logits[node.slot][node.depth] for node in nodes])
