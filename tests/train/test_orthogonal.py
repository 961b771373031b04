import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from draftsmith.train.orthogonal import newton_schulz, orthogonalised


@pytest.mark.parametrize("shape", [(12, 30), (30, 12)])
def test_an_update_keeps_the_gradients_directions_and_evens_out_their_sizes(shape):
    matrix = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    left, _, right = torch.linalg.svd(matrix, full_matrices=False)
    torch.testing.assert_close(orthogonalised(matrix), left @ right, atol=1e-4, rtol=0)
    sizes = (left.T @ newton_schulz((matrix / matrix.norm())[None])[0].float() @ right.T).diagonal()
    assert sizes.min() > 0.6 and sizes.max() < 1.25
    assert not orthogonalised(torch.zeros(shape)).any()


class OnAGpu(torch.Tensor):
    is_cpu = False


@pytest.mark.parametrize("shape", [(16, 48), (48, 16)])
@pytest.mark.parametrize("scale", [1e-4, 1e3])
def test_on_a_gpu_any_scale_is_orthogonalised_without_an_eigendecomposition(shape, scale, monkeypatch):
    matrix = scale * torch.randn(shape, generator=torch.Generator().manual_seed(0))
    left, _, right = torch.linalg.svd(matrix, full_matrices=False)
    monkeypatch.delattr(torch.linalg, "eigh")  # which would wait for the device
    found = left.T @ orthogonalised(matrix.as_subclass(OnAGpu)).as_subclass(torch.Tensor).float() @ right.T
    assert found.diagonal().min() > 0.6 and found.diagonal().max() < 1.25
    assert (found - found.diagonal().diag()).abs().max() < 0.05


@pytest.mark.parametrize(("rows", "bands"), [(24, [8, 8, 8]), (20, [7, 7, 6]), (8, [8])])
def test_with_a_block_each_band_of_the_shorter_side_is_orthogonalised_alone(rows, bands):
    matrix = torch.randn(rows, 40, generator=torch.Generator().manual_seed(0))
    expected = torch.cat(
        [left @ right for left, _, right in (torch.linalg.svd(band, False) for band in matrix.split(bands))]
    )
    torch.testing.assert_close(orthogonalised(matrix, 8), expected, atol=1e-4, rtol=0)
    torch.testing.assert_close(orthogonalised(matrix.T, 8), expected.T, atol=1e-4, rtol=0)


def test_with_a_block_the_work_for_each_weight_does_not_grow_with_the_width():
    def work(width, block):
        with FlopCounterMode(display=False) as counter:
            orthogonalised(torch.ones(width, width).as_subclass(OnAGpu), block)
        return counter.get_total_flops() / width**2

    assert work(128, 8) <= work(32, 8) < work(128, None) / 10
