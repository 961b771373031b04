"""What recurrent layers remember of each running sequence: a state of fixed size, in the row of its slot."""

import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor


@dataclass(frozen=True, slots=True)
class StateShape:
    """Of one sequence in one convolution or scan."""

    size: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    @property
    def bytes(self) -> int:
        return math.prod(self.size) * self.dtype.itemsize


class Tentative(Protocol):
    """What a layer kept of a tree's nodes. It is far smaller than a state for each of them would be."""

    def advance(self, states: Tensor, slots: Tensor, last: Tensor) -> None:
        """Take the path to node `last` [batch] into the rows `slots` [batch] of `states`."""


class StatePool:
    """A tree's pass leaves the states as they are, so rolling it back is doing nothing."""

    def __init__(self, shapes: Mapping[Hashable, StateShape], slots: int) -> None:
        self.shapes = shapes
        self.layers = {
            layer: torch.zeros(slots, *shape.size, dtype=shape.dtype, device=shape.device)
            for layer, shape in shapes.items()
        }
        self.tentative: dict[Hashable, Tentative] = {}  # of the latest tree

    def __bool__(self) -> bool:
        return bool(self.layers)

    def commit(self, slots: Tensor, last: Tensor) -> None:
        for layer, states in self.layers.items():
            self.tentative.pop(layer).advance(states, slots.to(states.device), last.to(states.device))
