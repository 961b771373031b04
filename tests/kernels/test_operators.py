import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

pytest.importorskip("triton")

from draftsmith.kernels import attention, elementwise
from tests.kernels.tensors import DEVICE, strided

pytestmark = pytest.mark.gpu


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.names.append(operator.name())
        return operator(*args, **(kwargs or {}))


def example(name):
    torch.manual_seed(0)
    table, lengths, starts = (torch.tensor(data, device=DEVICE) for data in ([[0]], [1], [0, 2]))
    cache, rows = (strided(1, 16, 8), strided(1, 16, 12)), strided(8, 2).T
    return {
        "paged_attention": (strided(2, 3, 8), *cache, table, lengths, starts, 2, None, None, None, 1.0, None, None),
        "store_keys_and_values": (*cache, starts, strided(2, 1, 8), strided(2, 1, 12)),
        "add_rms_norm": (rows, rows, strided(8), 1e-6),
        "rotate": (strided(3, 2, 8).transpose(0, 1), strided(2, 1, 8), strided(2, 1, 8), None, 1e-6),
        "swiglu": (rows,),
    }[name]


def layouts(outputs):
    return tree_map_only(torch.Tensor, lambda tensor: (tensor.shape, tensor.stride(), tensor.dtype), outputs)


@pytest.mark.parametrize(
    "module, name",
    [(attention, name) for name in ("paged_attention", "store_keys_and_values")]
    + [(elementwise, name) for name in ("add_rms_norm", "rotate", "swiglu")],
)
def test_a_kernel_is_one_operator_whose_fake_gives_the_real_layout(module, name):
    operator, arguments = getattr(module, name), example(name)
    with Operators() as seen:
        real = operator(*arguments)
    assert seen.names == [f"draftsmith::{name}"]
    fake = operator(*tree_map_only(torch.Tensor, lambda tensor: tensor.to("meta"), arguments))
    assert layouts(fake) == layouts(real)
