"""The parts of a step that run compiled. Their shapes are fixed, so each compiles once."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch

BACKEND: Any = "inductor"


@cache
def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    optimised = torch.compile(function, fullgraph=True, dynamic=False, backend=BACKEND)
    # DDP would cut the graph at its buckets, to overlap an exchange that a drafter's few layers leave no time for.
    return torch._dynamo.config.patch(optimize_ddp=False)(optimised)
