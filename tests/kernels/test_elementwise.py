import pytest
import torch
from torch.nn.functional import rms_norm, silu

pytest.importorskip("triton")

from draftsmith.kernels.elementwise import add_rms_norm, rotate, swiglu
from tests.kernels.tensors import DEVICE, HALVES, assert_matches, strided

pytestmark = pytest.mark.gpu

each_dtype = pytest.mark.parametrize("dtype", [torch.float32, *HALVES])


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@each_dtype
@pytest.mark.parametrize("width", [12, 2880])
def test_add_rms_norm_equals_torch_and_leaves_its_inputs(width, dtype):
    stream, update = strided(3, width, dtype=dtype), strided(width, 3, dtype=dtype).T
    gain = strided(width, dtype=dtype)
    before = stream.clone(), update.clone()
    summed, normed = add_rms_norm(stream, update, gain, 0.1)
    torch.testing.assert_close((stream, update), before, atol=0, rtol=0)
    assert torch.equal(summed, stream + update)
    assert_matches(normed, rms_norm(summed.double(), [width], gain.double(), 0.1), dtype)


def test_add_rms_norm_normalises_the_rounded_sum():
    stream, update = (strided(2, 256, dtype=torch.float16).contiguous() for _ in range(2))
    gain = torch.ones(256, dtype=torch.float16, device=DEVICE)
    summed, normed = add_rms_norm(stream, update, gain, 1e-6)
    assert torch.equal(normed, add_rms_norm(summed, torch.zeros_like(summed), gain, 1e-6)[1])


@each_dtype
@pytest.mark.parametrize("normalise", [False, True])
@pytest.mark.parametrize("count, size", [(3, 7), (5, 12), (11, 96), (10, 128)])
def test_rotate_equals_torch(count, size, normalise, dtype):
    heads = strided(3, count, size, dtype=dtype)
    cos, sin = strided(3, 1, size, dtype=dtype), strided(3, 1, size, dtype=dtype).contiguous()
    gains = strided(count, size, dtype=dtype) if normalise else None
    x = rms_norm(heads.double(), [size], eps=0.1) * gains if normalise else heads.double()
    assert_matches(rotate(heads, cos, sin, gains, 0.1), x * cos + x.roll(size // 2, -1) * sin, dtype)


@each_dtype
@pytest.mark.parametrize("inner", [12, 2100])
def test_swiglu_equals_torch(inner, dtype):
    gate_up = strided(3, 2 * inner, dtype=dtype).mul_(4)
    gate, up = gate_up.double().chunk(2, -1)
    assert_matches(swiglu(gate_up), silu(gate) * up, dtype)
