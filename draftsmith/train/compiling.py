"""Compiling the parts of a training step. Their shapes are fixed, so each part compiles once."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch

BACKEND: Any = "inductor"


@cache
def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    optimised = torch.compile(function, fullgraph=True, dynamic=False, backend=BACKEND)
    # DDP would split the graph at its buckets, to overlap the gradient exchange with the backward pass. A drafter has
    # too few layers for that to help.
    return torch._dynamo.config.patch(optimize_ddp=False)(optimised)
