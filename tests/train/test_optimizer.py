from collections import Counter

import torch

from draftsmith.train import orthogonal
from draftsmith.train.distributed.ranks import Ranks
from draftsmith.train.optimizer import Optimizer
from tests.operators import Copies, Operators


def matrix_and_vector():
    return [torch.ones(16, 48, requires_grad=True), torch.ones(5, requires_grad=True)]


def ours_for(weights):
    groups = [{"params": weights[:1], "muon": True, "lr": 0.1}, {"params": weights[1:], "muon": False, "lr": 0.1}]
    return Optimizer(groups, 0.1, Ranks())


def test_steps_follow_torchs_muon_for_matrices_and_its_adamw_for_the_rest():
    torch.manual_seed(0)
    ours, theirs = matrix_and_vector(), matrix_and_vector()
    optimizers = [
        ours_for(ours),
        torch.optim.Muon(theirs[:1], lr=0.1, momentum=0.9, weight_decay=0.1, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(theirs[1:], lr=0.1, betas=(0.9, 0.95), weight_decay=0.1),
    ]
    for _ in range(3):
        for one, other in zip(ours, theirs, strict=True):
            one.grad = torch.randn_like(one)
            other.grad = one.grad.clone()
        for each in optimizers:
            each.step()
    assert (ours[0] - theirs[0]).norm() < 0.25 * (theirs[0] - 1).norm()  # torch's is only roughly orthogonal
    torch.testing.assert_close(ours[1], theirs[1])


def test_a_step_never_reads_the_device(monkeypatch):
    monkeypatch.setattr(orthogonal, "exact", orthogonal.newton_schulz)  # as on a GPU
    stepper = ours_for(weights := matrix_and_vector())
    for _ in range(2):
        for weight in weights:
            weight.grad = torch.ones_like(weight) / weight.numel()
        with Operators() as operators, Copies() as copies:
            stepper.step()
        assert operators.calls and (operators.waits, copies.count) == (0, 0)


def test_work_is_shared_out_by_its_cost():
    ranks, costs = Ranks(), [1, 6, 2, 3, 3, 1, 2]
    ranks.size, loads = 3, Counter()
    for owner, cost in zip(ranks.owners(costs), costs, strict=True):
        loads[owner] += cost
    assert loads == {0: 6, 1: 6, 2: 6}
