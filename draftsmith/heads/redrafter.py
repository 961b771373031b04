"""ReDrafter (Cheng et al., arXiv 2403.09919): a recurrent state over the drafted tokens, beside the target's last one.

Its beams are the decoder's tree, so prefixes are shared from the start. Its output matrix is the target's frozen one
after `project`, and the two multiply into the single matrix of the paper.
"""

from collections.abc import Sequence

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from draftsmith.heads.anchors import Anchors
from draftsmith.heads.base import Accepted, Batch, Head, HeadOptions, Node, Prediction
from draftsmith.heads.layers import ResidualBlock
from draftsmith.heads.priming import Sample, ridge
from draftsmith.models.loading import Target


class RedrafterOptions(HeadOptions):
    unroll: PositiveInt = 2  # steps of each draft in training
    num_layers: PositiveInt = 2


class Redrafter(Head):
    Options = RedrafterOptions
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

    def prime(self, batch: Batch) -> None:
        if isinstance(self.project, nn.Linear):
            sample = Sample.of(batch)
            _, state = self.step(hidden := sample.hidden(0), sample.tokens(1), torch.zeros_like(hidden))
            self.project.weight.copy_(ridge(torch.cat([hidden, state], dim=1), sample.hidden(1)))

    def step(self, hidden: Tensor, tokens: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """What the output layer reads, and the next recurrent state: each [tokens, width]."""
        state = nn.functional.silu(self.rnn_w(self.embed(tokens)) + self.rnn_u(state))
        return self.project(self.blocks(torch.cat([hidden, state], dim=-1))), state

    def forward(self, batch: Batch) -> Prediction:
        anchors = Anchors.of(batch)
        hidden = self.cast(batch.features.hidden[anchors.rows])
        outputs, state = [], torch.zeros_like(hidden)
        for index in range(self.options.unroll):
            output, state = self.step(hidden, anchors.tokens(index), state)
            outputs.append(output)
        return anchors.prediction(outputs)

    def session(self, slots: int) -> "RedrafterSession":
        return RedrafterSession(self)


class RedrafterSession:
    cache = None

    def __init__(self, head: Redrafter) -> None:
        self.head = head
        self.roots: dict[int, tuple[Tensor, int]] = {}  # by slot: the last hidden state, and the token after it
        self.states: dict[int, list[Tensor]] = {}  # by slot: the root's recurrent state, and then each node's

    def observe(self, updates: Sequence[Accepted]) -> None:
        self.roots |= {each.slot: (self.head.cast(each.features.hidden[-1]), each.tokens[-1]) for each in updates}

    def first(self, slots: Sequence[int]) -> Tensor:
        self.states = {slot: [] for slot in slots}
        roots = [self.roots[slot] for slot in slots]
        return self._step(slots, [token for _, token in roots], [torch.zeros_like(hidden) for hidden, _ in roots])

    def extend(self, nodes: Sequence[Node]) -> Tensor:
        parents = [self.states[node.slot][node.parent + 1] for node in nodes]
        return self._step([node.slot for node in nodes], [node.token for node in nodes], parents)

    def _step(self, slots: Sequence[int], tokens: Sequence[int], parents: list[Tensor]) -> Tensor:
        hidden = torch.stack([self.roots[slot][0] for slot in slots])
        outputs, states = self.head.step(hidden, torch.tensor(tokens, device=hidden.device), torch.stack(parents))
        for slot, state in zip(slots, states, strict=True):
            self.states[slot].append(state)
        return self.head.logits(outputs)
