import pytest
import torch

from draftsmith.train.optimizer import Optimizer, newton_schulz, orthogonalised


@pytest.mark.parametrize("shape", [(12, 30), (30, 12)])
def test_an_update_keeps_the_gradients_directions_and_evens_out_their_sizes(shape):
    matrix = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    left, _, right = torch.linalg.svd(matrix, full_matrices=False)
    torch.testing.assert_close(orthogonalised(matrix), left @ right, atol=1e-4, rtol=0)
    sizes = (left.T @ newton_schulz(matrix / matrix.norm()) @ right.T).diagonal()
    assert sizes.min() > 0.6 and sizes.max() < 1.25
    assert not orthogonalised(torch.zeros(shape)).any()


def test_steps_follow_torchs_muon_for_matrices_and_its_adamw_for_the_rest():
    torch.manual_seed(0)
    ours, theirs = ([torch.zeros(16, 48, requires_grad=True), torch.zeros(5, requires_grad=True)] for _ in range(2))
    optimizers = [
        Optimizer([{"params": ours[:1], "muon": True}, {"params": ours[1:], "muon": False}], lr=0.1),
        torch.optim.Muon(theirs[:1], lr=0.1, momentum=0.9, weight_decay=0.01, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(theirs[1:], lr=0.1),
    ]
    for _ in range(3):
        for one, other in zip(ours, theirs, strict=True):
            one.grad = torch.randn_like(one)
            other.grad = one.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    assert (ours[0] - theirs[0]).norm() < 0.25 * theirs[0].norm()  # torch's is only roughly orthogonal
    torch.testing.assert_close(ours[1], theirs[1])
