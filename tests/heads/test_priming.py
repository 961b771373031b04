import pytest
import torch

from draftsmith.data.rows import Example
from draftsmith.distill.store import Store
from draftsmith.heads import HEADS
from draftsmith.heads.base import Batch
from draftsmith.heads.priming import ridge
from draftsmith.models.loading import load_target
from draftsmith.train.trainee import Trainee
from tests import tiny


def examples(seeds, length=60, repeats=1):
    return [Example(tuple(tiny.random_tokens(length, seed)) * repeats, (True,) * length * repeats) for seed in seeds]


def primed(target, folder, method, prime=True):
    trainee = Trainee(tiny.recipe(target.identity.id, folder, method=method, drafter__prime=prime), target)
    trainee.prime(examples(range(60)), Store(target, keeps_features=False))
    return trainee.drafter


@torch.no_grad()
def guesses(head, target, some):
    batch = Batch.pack(some, target.lm.forward_full([example.tokens[:-1] for example in some], head.taps))
    return batch, head(batch)


def test_ridge_recovers_a_linear_map_from_inputs_far_from_the_origin():
    torch.manual_seed(0)
    inputs, weight = torch.randn(20_000, 8) + 10, torch.randn(3, 8)
    torch.testing.assert_close(ridge(inputs, inputs @ weight.T), weight, atol=0.03, rtol=0)


@pytest.mark.parametrize("settings", [{"num_key_value_heads": 2}, {"num_key_value_heads": 4}])
def test_a_primed_eagle3_copies_from_its_context_before_any_training(settings, tmp_path):
    sizes = {"hidden_size": 128, "head_dim": 64, "initializer_range": 0.02, "rope_parameters": {"rope_theta": 1e5}}
    target = load_target(tiny.build(tmp_path, **sizes, **settings))

    def copied(prime):
        head = primed(target, tmp_path, "eagle3", prime)
        batch, prediction = guesses(head, target, examples(range(100, 104), length=20, repeats=2))
        right = head.logits(prediction.states).argmax(dim=-1) == batch.labels
        return right[:, batch.positions > 22].float().mean(dim=1)

    assert copied(True).min() > 0.7 and copied(False).max() < 0.1


@pytest.mark.parametrize("method", [method for method in HEADS if method != "medusa"])
def test_priming_brings_a_head_closer_to_the_targets_states_on_unseen_text(method, tmp_path, monkeypatch):
    monkeypatch.setattr(f"draftsmith.heads.{method}._BOOST", 0.0, raising=False)  # copying aims at tokens, not states
    target = load_target(tiny.build(tmp_path, hidden_size=64, initializer_range=0.05))
    # Text that can be foreseen from the last token, as random tokens cannot.
    cycles = [Example(tuple((start + 7 * at) % 40 + 2 for at in range(50)), (True,) * 50) for start in range(40)]

    def likeness(prime):
        trainee = Trainee(tiny.recipe(target.identity.id, tmp_path, method=method, drafter__prime=prime), target)
        trainee.prime(cycles[4:], Store(target, keeps_features=False))
        batch, prediction = guesses(trainee.drafter, target, cycles[:4])
        return torch.cosine_similarity(prediction.states[0], batch.features.hidden)[prediction.mask[0]].mean()

    assert likeness(True) > likeness(False) + 0.2
