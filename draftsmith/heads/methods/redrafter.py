"""ReDrafter (Cheng et al., arXiv 2403.09919): a recurrent state over the drafted tokens, beside the target's last one.

Its beams are the decoder's tree, so prefixes are shared from the start. Its output matrix is the target's frozen one
after `project`, and the two multiply into the single matrix of the paper.
"""

from collections.abc import Sequence

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from draftsmith.heads.base import UNROLL, UNROLL_SIZES, Head, HeadOptions, Prediction
from draftsmith.heads.batch import Batch
from draftsmith.heads.parts.layers import ResidualBlock
from draftsmith.heads.parts.masks import Mask
from draftsmith.heads.priming.moments import Moments
from draftsmith.heads.priming.sample import Sample, Transitions
from draftsmith.models.attention.interface import Attention, KVCache
from draftsmith.models.loading.target import Target


class RedrafterOptions(HeadOptions):
    unroll: PositiveInt = Field(default=2, description=UNROLL)
    num_layers: PositiveInt = Field(default=2, description="The number of residual blocks.")


class Redrafter(Head):
    name = "redrafter"
    summary = "It reads the last token's final hidden state. A small RNN takes one step for each depth."
    Options = RedrafterOptions
    layout = "redrafter"
    gpu_sizes = UNROLL_SIZES
    learning_rate, optimizer = 5e-4, "muon"

    def __init__(self, target: Target, options: RedrafterOptions, vocabulary: Tensor) -> None:
        super().__init__(target, options, vocabulary)
        width = target.lm.width
        self.rnn_w, self.rnn_u = nn.Linear(width, width, bias=False), nn.Linear(width, width)
        # Embeddings are far smaller than hidden states, and at the default scale the token would go unheard.
        spread = self.embed(vocabulary[:1024].to(target.lm.device)).std()
        self.rnn_w.weight.data *= 4 / spread.to(self.rnn_w.weight)
        self.blocks = nn.Sequential(*(ResidualBlock(2 * width) for _ in range(options.num_layers)))
        self.project: nn.Module = nn.Identity() if options.train_output else nn.Linear(2 * width, width, bias=False)
        if options.train_output:
            weight = self.output.projection.weight.detach()
            self.output.projection.weight = nn.Parameter(torch.cat([weight, torch.zeros_like(weight)], dim=1))

    @property
    def widest_fit(self) -> int:
        return 0 if self.options.train_output else 2 * self.width

    def prime(self, sample: Sample) -> None:
        moments = Moments.zeros(2 * self.width, self.width, self.device)
        for rows in sample.parts(Transitions.of):
            _, state = self.step(rows.hidden, rows.next_token, torch.zeros_like(rows.hidden))
            moments.add(rows.hidden, state, rows.next_hidden)
        moments.pool(sample.sum)
        self.project.get_parameter("weight").copy_(moments.ridge())

    def step(self, hidden: Tensor, tokens: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """What the output layer reads, and the next recurrent state: each [tokens, width]."""
        state = nn.functional.silu(self.rnn_w(self.embed(tokens)) + self.rnn_u(state))
        return self.project(self.blocks(torch.cat([hidden, state], dim=-1))), state

    def predict(self, batch: Batch, masks: Sequence[Mask]) -> Prediction:
        hidden = self.cast(batch.at_anchors(batch.features.hidden))
        outputs, state = [], torch.zeros_like(hidden)
        for index in range(self.options.unroll):
            output, state = self.step(hidden, batch.at_anchors(batch.labels, index), state)
            outputs.append(output)
        return Prediction(torch.stack(outputs))

    def first(self, states: Tensor, roots: Tensor, cache: KVCache) -> tuple[Tensor, Tensor]:
        """A node's state is the target's last hidden state beside the recurrent one."""
        return self._after(nn.functional.pad(self.cast(states), (0, states.shape[1]))[:, None], roots[:, None])

    def extend(self, states: Tensor, tokens: Tensor, depth: int, attention: Attention) -> tuple[Tensor, Tensor]:
        return self._after(states.expand(*tokens.shape, -1), tokens)

    def _after(self, states: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
        hidden, recurrent = states.chunk(2, dim=-1)
        output, recurrent = self.step(hidden, tokens, recurrent)
        return self.logits(output), torch.cat([hidden, recurrent], dim=-1)
