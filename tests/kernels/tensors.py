"""Inputs for the kernels, on the device under test."""

import torch

from tests.tiny import DEVICE

# Triton's interpreter has no arithmetic in bfloat16.
HALVES = [torch.float16] if DEVICE == "cpu" else [torch.float16, torch.bfloat16]
TOLERANCE = {torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}


def strided(*shape, dtype=torch.float32):
    """Random numbers in a slice of a larger tensor of NaN, so that a wrong stride or a missing mask shows."""
    larger = torch.full([size + 2 for size in shape], torch.nan, dtype=dtype, device=DEVICE)
    return larger[(slice(1, -1),) * len(shape)].copy_(torch.randn(shape))


def assert_matches(actual, expected, dtype=torch.float32):
    assert actual.dtype == dtype
    assert actual.is_contiguous()
    torch.testing.assert_close(actual.double().cpu(), expected.cpu(), atol=TOLERANCE[dtype], rtol=TOLERANCE[dtype])
