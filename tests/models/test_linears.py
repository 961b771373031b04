import copy

import pytest
import torch
from torch import nn

from draftsmith.models.fast_paths import linears
from draftsmith.models.fast_paths.linears import kernels_in_use, pack_linears

needs_fbgemm = pytest.mark.skipif("fbgemm" not in torch.backends.quantized.supported_engines, reason="x86 only")


def layer(dtype):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(64, 48)).to(dtype).float().requires_grad_(False)


@needs_fbgemm
@pytest.mark.parametrize(("checkpoint", "kernel"), [(torch.bfloat16, "fbgemm-fp16"), (torch.float32, "onednn-fp32")])
def test_a_target_gets_the_fastest_kernel_that_does_not_round_its_weights(checkpoint, kernel):
    model, inputs = layer(checkpoint), torch.randn(1, 5, 64)
    expected = model(inputs)
    pack_linears(model)
    assert kernels_in_use(model) == [kernel]
    torch.testing.assert_close(model(inputs), expected, atol=2e-6, rtol=0)


def test_without_the_private_kernels_the_stock_layer_stays(monkeypatch):
    def missing(weight, bias):
        raise AttributeError

    monkeypatch.setattr(linears, "_fbgemm_fp16", missing)
    monkeypatch.setattr(linears, "_onednn", missing)
    pack_linears(model := layer(torch.bfloat16))
    assert kernels_in_use(model) == ["stock"]


def test_gradients_pass_through_a_packed_layer_and_a_copy_is_stock():
    model, inputs = layer(torch.bfloat16), torch.randn(3, 64, requires_grad=True)
    pack_linears(model)
    model(inputs).sum().backward()
    torch.testing.assert_close(inputs.grad, model[0].weight.sum(dim=0).expand(3, -1))
    assert type(copy.deepcopy(model)[0]) is nn.Linear
