"""Hidden states in eight bits: E4M3 numbers, with one fp32 scale for each token and layer."""

import torch
from torch import Tensor

_FLOAT8 = torch.float8_e4m3fn
SCALE_BYTES = 4


def encoded(states: Tensor, width: int) -> Tensor:
    """Map [tokens, layers * width] to the bytes [tokens, layers * (width + 4)]: all values, and then all scales."""
    layers = states.unflatten(1, (-1, width)).float()
    scales = (layers.abs().amax(dim=-1, keepdim=True) / torch.finfo(_FLOAT8).max).clamp_min(torch.finfo().tiny)
    values = (layers / scales).to(_FLOAT8)
    return torch.cat([values.flatten(1).view(torch.uint8), scales.flatten(1).view(torch.uint8)], dim=1)


def decoded(content: Tensor, width: int, dtype: torch.dtype) -> Tensor:
    layers = content.shape[1] // (width + SCALE_BYTES)
    values, scales = content.tensor_split([layers * width], dim=1)
    scales = scales.flatten().clone().view(torch.float32).view(-1, layers, 1)
    return values.view(_FLOAT8).float().unflatten(1, (layers, width)).mul_(scales).flatten(1).to(dtype)
