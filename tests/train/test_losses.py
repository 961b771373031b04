"""Each loss against a slow reference: its textbook formula in float64, one token at a time."""

import itertools
import math

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from draftsmith.data.rows import Example
from draftsmith.heads.base import Prediction
from draftsmith.heads.batch import Batch
from draftsmith.models.model import Features
from draftsmith.train.losses import LOSSES, TeacherDistribution
from draftsmith.train.objective import Objective
from draftsmith.train.trainee import Trainee
from tests import tiny


def batch_of(labels, supervised=None, anchor_share=1.0):
    example, nothing = (
        Example((0, *labels), (False, *(supervised or [True] * len(labels)))),
        torch.zeros(len(labels), 0),
    )
    return Batch.pack([example], Features(nothing, nothing), anchor_share)


def kl(p, q):
    return sum(a * torch.log(a / b) for a, b in zip(p, q, strict=True) if a > 0)


def reference(name, p, q, label):
    """p and q over the whole vocabulary; q is zero outside the draft vocabulary."""
    a = sum(min(one, other) for one, other in zip(p, q, strict=True))
    inside = p * (q > 0)
    forward = inside.sum() * kl(inside / inside.sum(), q)
    blend = torch.exp(-3 * a).item()
    return {
        "ce": lambda: -torch.log(q[label]) if q[label] > 0 else 0,
        "kl": lambda: forward,
        "reverse_kl": lambda: kl(q, p),
        "js": lambda: (kl(p, (p + q) / 2) + kl(q, (p + q) / 2)) / 2,
        "tv": lambda: (p - q).abs().sum() / 2,
        "lk_log": lambda: -torch.log(a),
        "lk_hybrid": lambda: blend * forward + (1 - blend) * (1 - a),
    }[name]()


@pytest.mark.parametrize("vocabulary", [list(range(7)), [1, 2, 5]])
@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("anchor_share", [1.0, 0.4])
def test_the_chunked_loss_has_the_references_value_and_gradients(name, vocabulary, anchor_share):
    torch.manual_seed(0)
    teacher, student, vocabulary = nn.Linear(4, 7), nn.Linear(4, len(vocabulary)), torch.tensor(vocabulary)
    hidden, labels, supervised = 2 * torch.randn(14, 4), [*range(7)] * 2, [at not in (0, 5, 6) for at in range(14)]
    batch = batch_of(labels, supervised, anchor_share)
    states = torch.randn(2, len(batch.anchors), 4, requires_grad=True)
    objective = Objective(
        teacher, lambda each, _: student(each), list(student.parameters()), vocabulary, LOSSES[name], 0.5, chunk=4
    )

    fast = objective.total(Prediction(states), batch, hidden)
    slow = 0
    for depth, (index, anchor) in itertools.product(range(2), enumerate(batch.anchors.tolist())):
        if (row := anchor + 1 + depth) >= 14 or not supervised[row]:
            continue
        p = teacher(hidden[row]).detach().double().softmax(0)
        q = torch.zeros(7).double().index_put((vocabulary,), student(states[depth, index]).double().softmax(0))
        slow = slow + 0.5**depth * reference(name, p, q, labels[row])

    inputs = [states, *student.parameters()]
    torch.testing.assert_close(fast, slow.float())
    torch.testing.assert_close(torch.autograd.grad(fast / 3, inputs), torch.autograd.grad(slow / 3, inputs))


def test_from_the_draft_vocabularys_logits_alone_kl_counts_the_rows_whose_token_is_in_it():
    p, q, vocabulary = torch.tensor([[0.2, 0.6, 0.2]] * 2), torch.tensor([[0.5, 0.5]] * 2), torch.tensor([1, 2])
    losses = LOSSES["kl"](q.log(), TeacherDistribution.narrow(p[:, vocabulary].log(), torch.tensor([1, 0]), vocabulary))
    assert losses.tolist() == pytest.approx([0.75 * math.log(1.5) + 0.25 * math.log(0.5), 0])


def test_acceptance_is_not_flattered_by_a_reduced_vocabulary():
    p, vocabulary = torch.tensor([[0.6, 0.3, 0.1], [0.2, 0.6, 0.2]]), torch.tensor([1, 2])
    objective = Objective(torch.log, lambda each, _: each.log(), [], vocabulary, LOSSES["tv"], 1.0, chunk=1)
    prediction = Prediction(torch.tensor([[[0.75, 0.25]] * 2]), first=0)
    guesses, _, matches, overlap = objective.sums(prediction, batch_of([0, 1]), p)[0].tolist()
    assert (guesses, matches, overlap) == pytest.approx((2, 1, 0.4 + 0.8))


def test_with_a_large_vocabulary_no_tensor_outgrows_the_chunk_and_none_is_kept():
    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            self.size = max(self.size, result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    size, chunk, rows = 150_000, 8, 64
    layer = nn.Linear(4, size)
    objective = Objective(
        layer, lambda each, _: layer(each), list(layer.parameters()), torch.arange(size), LOSSES["kl"], 1.0, chunk
    )
    prediction = Prediction(torch.randn(2, rows, 4, requires_grad=True))
    with Largest() as largest:
        loss = objective.total(prediction, batch_of([0] * rows), torch.randn(rows, 4))
    with Largest() as in_backward:
        loss.backward()
    assert largest.size == chunk * size
    assert in_backward.size == layer.weight.numel()


@pytest.mark.parametrize("method", ["dspark", "dflash2"])
def test_d_pace_and_a_side_loss_have_the_gradient_of_their_definitions(method, llama, target, tmp_path):
    keys = {"train__depth_weights": "d_pace", "train__loss": "ce", "train__chunk_tokens": 5}
    trainee = Trainee(tiny.recipe(llama, tmp_path, method=method, **keys), target)
    head, example = trainee.drafter, Example(tuple(tiny.random_tokens(15)), (False,) * 3 + (True,) * 12)
    batch = Batch.pack([example], target.lm.forward_full([example.tokens[:-1]], head.taps), head.anchor_share)
    weights = list(trainee.trained().values())
    ours = torch.autograd.grad(trainee(batch, step=0), weights)

    states, total = head(batch).states, 0
    for column, anchor in enumerate(batch.anchors.tolist()):
        rows = list(range(anchor + 1, 14))[:4]
        own = states[: len(rows), column]
        logits, p = head.trained_logits(own), (target.lm.output(batch.features.hidden[rows]) / 0.5).softmax(1)
        losses = torch.nn.functional.cross_entropy(logits, batch.labels[rows], reduction="none")
        reached = [math.prod((1 + math.exp(-each)) / 2 for each in losses.tolist()[: m + 1]) for m in range(len(rows))]
        paced = torch.tensor([sum(reached[depth:]) for depth in range(len(rows))])
        total = total + (paced * (losses + head.side_loss(own, logits, p))).sum()
    torch.testing.assert_close(ours, torch.autograd.grad(total, weights), atol=1e-4, rtol=1e-3)
