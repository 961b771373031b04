"""The short causal convolution. Its state is a window of the last inputs, [tokens, channels]."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from transformers.activations import ACT2FN

from draftsmith.models.recurrent.layout import Group, Layout
from draftsmith.models.recurrent.states import StateShape, Tentative


def _at(history: Tensor, places: Tensor) -> Tensor:
    """From [batch, tokens, channels] and [batch, ...] to [batch, ..., channels]."""
    index = places.flatten(1)[:, :, None].expand(-1, -1, history.shape[2])
    return history.gather(1, index).unflatten(1, places.shape[1:])


@dataclass(frozen=True, slots=True)
class _Inputs:
    history: Tensor  # [batch, window + tentative nodes, channels]
    recent: Tensor  # [batch, new nodes, window + 1]

    def advance(self, states: Tensor, slots: Tensor, last: Tensor) -> None:
        states.index_copy_(0, slots, _at(self.history, _at(self.recent, last[:, None])[:, 0, 1:]))


@dataclass(frozen=True)
class Convolution:
    """One call of transformers' `causal_conv1d_fn`, which is `stock`."""

    stock: Callable[..., Tensor]
    inputs: Tensor  # [tokens, channels]
    weight: Tensor  # [channels, kernel size]
    bias: Tensor | None
    activation: str | None
    dilation: int

    @property
    def window(self) -> int:
        return (self.weight.shape[1] - 1) * self.dilation

    @property
    def shape(self) -> StateShape:
        return StateShape((self.window, self.inputs.shape[1]), self.inputs.dtype, self.inputs.device)

    def step(self, states: Tensor) -> tuple[Tensor, Tensor]:
        history = torch.cat([states, self.inputs[:, None]], dim=1)
        return self._convolved(history), history[:, 1:]

    def tree(self, layout: Layout, states: Tensor, earlier: Tentative | None) -> tuple[Tensor, Tentative]:
        before = earlier.history if isinstance(earlier, _Inputs) else states
        history = torch.cat([before, layout.packing.unpack(self.inputs)], dim=1)
        recent = layout.ancestry.recent(self.window)
        return self._convolved(_at(history, recent)), _Inputs(history, recent)

    def chunked(self, group: Group, states: Tensor | None) -> tuple[Tensor, Tensor | None]:
        history = group.unpack(self.inputs)
        if states is not None:
            history = torch.cat([states, history], dim=1)
            states = _at(history, group.counts[:, None] + torch.arange(self.window, device=history.device))
        options = {"dilation": self.dilation} if self.dilation > 1 else {}
        outputs = self.stock(history.mT, self.weight, self.bias, activation=self.activation, **options)
        return outputs.mT[:, -group.tokens.shape[1] :], states

    def _convolved(self, windows: Tensor) -> Tensor:
        """[..., window + 1, channels] -> [..., channels]."""
        outputs = (windows[..., :: self.dilation, :].float() * self.weight.T).sum(dim=-2)
        if self.bias is not None:
            outputs += self.bias
        return (ACT2FN[self.activation](outputs) if self.activation else outputs).to(self.inputs.dtype)
