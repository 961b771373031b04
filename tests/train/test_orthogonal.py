import pytest
import torch

from draftsmith.train.orthogonal import newton_schulz, orthogonalised


@pytest.mark.parametrize("shape", [(12, 30), (30, 12)])
def test_an_update_keeps_the_gradients_directions_and_evens_out_their_sizes(shape):
    matrix = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    left, _, right = torch.linalg.svd(matrix, full_matrices=False)
    torch.testing.assert_close(orthogonalised(matrix), left @ right, atol=1e-4, rtol=0)
    sizes = (left.T @ newton_schulz(matrix / matrix.norm()) @ right.T).diagonal()
    assert sizes.min() > 0.6 and sizes.max() < 1.25
    assert not orthogonalised(torch.zeros(shape)).any()
