import pytest
import torch

from draftsmith.errors import DraftsmithError
from draftsmith.heads.priming.moments import Moments


@pytest.fixture(autouse=True)
def several_blocks(monkeypatch):
    monkeypatch.setattr("draftsmith.heads.priming.moments._BLOCK", 16)
    torch.manual_seed(0)


def moments_of(inputs, outputs, at_once=300):
    moments = Moments.zeros(inputs.shape[1], outputs.shape[1], inputs.device)
    for parts in zip(inputs.split(at_once), outputs.split(at_once), strict=True):
        moments.add(*parts)
    return moments


def textbook_ridge(inputs, outputs):
    inputs, outputs, (rows, width) = inputs.double(), outputs.double(), inputs.shape
    penalty = 0.4 * (width / rows) ** 0.5 * inputs.var(dim=0, correction=0) + 1e-6 * inputs.square().mean()
    return torch.linalg.solve(inputs.T @ inputs + rows * penalty.diag(), inputs.T @ outputs).T.float()


def like_hidden_states(rows=2000, width=70):
    """Correlated, of unequal scales, drifting, and in a few columns far from the origin."""
    inputs = (torch.randn(rows, 5) @ torch.randn(5, width) + 0.1 * torch.randn(rows, width)) * torch.randn(width).exp()
    inputs[:, ::20] += 1000 + torch.linspace(0, 3, rows)[:, None]
    return inputs, inputs @ torch.randn(width, 3) / 100 + torch.randn(rows, 3)


def test_ridge_recovers_a_linear_map_from_inputs_far_from_the_origin():
    inputs, weight = torch.randn(20_000, 8) + 10, torch.randn(3, 8)
    torch.testing.assert_close(moments_of(inputs, inputs @ weight.T).ridge(), weight, atol=0.03, rtol=0)


def test_ridge_equals_the_normal_equations_in_float64_and_leaves_the_moments_whole():
    inputs, outputs = like_hidden_states()
    moments = moments_of(inputs, outputs)
    for _ in range(2):
        torch.testing.assert_close(moments.ridge(), textbook_ridge(inputs, outputs), atol=2e-5, rtol=0)


def test_the_moments_of_a_linear_map_need_no_rows_even_after_a_solve():
    inputs, outputs = like_hidden_states()
    left, right, moments = torch.randn(20, 50), torch.randn(4, 73), moments_of(inputs, outputs)
    moments.ridge()
    rows = torch.cat([inputs[:, :50] @ left.T, torch.cat([inputs, outputs], dim=1) @ right.T], dim=1).double()
    mapped = moments.mapped(left, right)
    torch.testing.assert_close(mapped.variances().double(), rows[:, :20].var(dim=0, correction=0), atol=0, rtol=1e-4)
    torch.testing.assert_close(mapped.products().double(), rows[:, :20].T @ rows / len(rows), atol=0.1, rtol=1e-4)


def test_merged_moments_are_those_of_all_the_rows():
    inputs, outputs = like_hidden_states()
    moments = moments_of(inputs[:500], outputs[:500])
    moments.merge(moments_of(inputs[500:], outputs[500:]))
    torch.testing.assert_close(moments.ridge(), textbook_ridge(inputs, outputs), atol=2e-5, rtol=0)


def test_states_that_overflowed_are_named():
    inputs, outputs = like_hidden_states()
    inputs[7, 7] = torch.inf
    with pytest.raises(DraftsmithError, match=r"not finite.*bfloat16"):
        moments_of(inputs, outputs).pool(lambda alone: alone)
