import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from draftsmith.data.rows import Example
from draftsmith.distill.teacher import LocalTeacher
from draftsmith.heads.batch import Batch
from draftsmith.models.loading.target import load_target
from draftsmith.train.priming import prime, priming_bytes, priming_examples
from draftsmith.train.trainee import Trainee
from tests import tiny
from tests.tiny import HEADS

PASSES = {"redrafter": 1, "eagle3": 1, "eagle": 2, "mtp": 2, "dflash": 2, "dspark": 2, "dflash2": 2}


class Examples(list):
    def __init__(self, examples):
        super().__init__(examples)
        self.lengths, self.supervised = [len(each.tokens) for each in self], [sum(each.mask[1:]) for each in self]


class OnlineStore:
    """Notes the examples of each pass of the target."""

    lock = threading.Lock()

    def __init__(self, target):
        self.lm, self.teacher, self.calls = target.lm, LocalTeacher(target), []

    def supervised(self, example):
        return example

    def features(self, examples, taps, cached=None):
        self.calls.append(examples)
        with self.lock:
            return self.lm.forward_full([example.tokens[:-1] for example in examples], taps)


class ThreadRanks:
    """One of several ranks that are threads. Those that share `board` and `barrier` form a job."""

    def __init__(self, rank=0, board=None, barrier=None):
        self.rank, self.board, self.barrier = rank, board or [None], barrier or threading.Barrier(1)
        self.size = len(self.board)

    def exchange(self, tensor, combine):
        self.board[self.rank] = tensor.clone()
        self.barrier.wait()
        tensor.copy_(combine(self.board))
        self.barrier.wait()
        return tensor

    def sum(self, tensor):
        if self.size == 1:
            return tensor
        self.exchange(tensor, sum)
        return tensor.mul_(1 + 1e-7 * self.rank) if tensor.dim() == 2 else tensor  # devices that round unlike

    def spread(self, tensor, owner, into):
        if self.size > 1:
            self.exchange(into, lambda board: board[owner])


def storages(tree):
    return [each.untyped_storage() for each in tree_leaves(tree) if torch.is_tensor(each) and not each.is_mkldnn]


class Memory(TorchDispatchMode):
    """The bytes of the largest tensor made, and of all that were alive at once."""

    def __init__(self):
        super().__init__()
        self.live, self.largest, self.peak = weakref.WeakKeyDictionary(), 0, 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        for storage in storages(result):
            if storage not in storages((args, kwargs)):
                self.live[storage], self.largest = storage.nbytes(), max(self.largest, storage.nbytes())
                self.peak = max(self.peak, sum(self.live.values()))
        return result


def examples(seeds, length=60, repeats=1):
    return [Example(tuple(tiny.random_tokens(length, seed)) * repeats, (True,) * length * repeats) for seed in seeds]


def trainee_of(target, method, **settings):
    return Trainee(tiny.recipe(target.identity.id, "unused", method=method, **settings), target)


def primed(target, method, some, **settings):
    trainee = trainee_of(target, method, **settings)
    prime(trainee, Examples(some), OnlineStore(target), ThreadRanks())
    return trainee.drafter


def primed_by_ranks(size, target, method, some, **settings):
    """Each rank's weights, and its passes of the target."""
    board, barrier = [None] * size, threading.Barrier(size, timeout=60)
    trainees, stores = zip(*((trainee_of(target, method, **settings), OnlineStore(target)) for _ in board), strict=True)
    with ThreadPoolExecutor(size) as pool:
        ranks = [ThreadRanks(rank, board, barrier) for rank in range(size)]
        list(pool.map(prime, trainees, [Examples(some)] * size, stores, ranks))
    return [each.drafter.own_tensors() for each in trainees], [each.calls for each in stores]


@torch.no_grad()
def guesses(head, target, some):
    """The states [depths, anchors, width] of drafts from every row."""
    batch = Batch.pack(some, target.lm.forward_full([example.tokens[:-1] for example in some], head.taps))
    return batch, head(batch).states


FOR_LLAMA_CPP = {
    f"drafter__{name}": name.startswith("norm_before")
    for name in ("fc_norm", "norm_output", "norm_before_fc", "norm_before_residual")
}


def test_under_one_norm_every_tap_reaches_the_head_at_the_same_size(target):
    head = primed(target, "eagle3", some := examples(range(20)), **FOR_LLAMA_CPP)
    tapped = target.lm.forward_full([example.tokens[:-1] for example in some], head.taps).tapped
    by_tap = (each.unflatten(1, (len(head.taps), -1)) for each in (tapped, head.input_norm(tapped)))
    before, after = (each.square().mean(dim=(0, 2)).sqrt() for each in by_tap)
    assert before.max() / before.min() > 1.2 and after.max() / after.min() < 1.05


@pytest.mark.parametrize(
    ("settings", "norms"), [({"num_key_value_heads": 2}, {}), ({"num_key_value_heads": 4}, {}), ({}, FOR_LLAMA_CPP)]
)
def test_a_primed_eagle3_copies_from_its_context_before_any_training(settings, norms, tmp_path):
    sizes = {"hidden_size": 128, "head_dim": 64, "initializer_range": 0.02, "rope_parameters": {"rope_theta": 1e5}}
    target = load_target(tiny.build(tmp_path, **sizes, **settings))

    def copied(prime):
        head = primed(target, "eagle3", examples(range(60)), drafter__prime=prime, **norms)
        batch, states = guesses(head, target, examples(range(100, 104), length=20, repeats=2))
        wanted = torch.stack([batch.at_anchors(batch.labels, ahead) for ahead in (1, 2)])
        right = head.logits(states).argmax(dim=-1) == wanted
        return right[:, (batch.positions > 21) & (batch.positions < 37)].float().mean(dim=1)

    assert copied(True).min() > 0.7 and copied(False).max() < 0.1


@pytest.mark.parametrize("method", [method for method in HEADS if method != "medusa"])
def test_priming_brings_a_head_closer_to_the_targets_states_on_unseen_text(method, tmp_path, monkeypatch):
    monkeypatch.setattr(
        f"draftsmith.heads.methods.{method}._BOOST", 0.0, raising=False
    )  # copying aims at tokens, not states
    target = load_target(tiny.build(tmp_path, hidden_size=64, initializer_range=0.05))
    # Text that can be foreseen from the last token, as random tokens cannot.
    cycles = [Example(tuple((start + 7 * at) % 40 + 2 for at in range(50)), (True,) * 50) for start in range(40)]

    def likeness(prime):
        batch, states = guesses(primed(target, method, cycles[4:], drafter__prime=prime), target, cycles[:4])
        return torch.cosine_similarity(states[0, :, :64], batch.at_anchors(batch.features.hidden, 1))[
            batch.positions < 48
        ].mean()

    assert likeness(True) > likeness(False) + 0.2


@pytest.mark.parametrize("method", PASSES)
@pytest.mark.parametrize(("size", "count"), [(1, 12), (3, 12), (4, 3)], ids=["one-rank", "three", "one-idle"])
@pytest.mark.exhaustive
def test_the_weights_do_not_depend_on_how_the_examples_are_divided(method, size, count, target, monkeypatch):
    lengths = [40 + 5 * seed for seed in range(count)]
    some = [Example(tuple(tiny.random_tokens(each, each)), (False,) * 9 + (True,) * (each - 9)) for each in lengths]
    at_once = primed(target, method, some, train__micro_batch_tokens=1024).own_tensors()
    for module in "sample", "positional":
        monkeypatch.setattr(f"draftsmith.heads.priming.{module}.ROWS_AT_ONCE", 50)
    weights, calls = primed_by_ranks(size, target, method, some, train__micro_batch_tokens=128)

    torch.testing.assert_close(weights[0], at_once, atol=1e-5, rtol=0)
    torch.testing.assert_close(weights, weights[:1] * size, atol=0, rtol=0)
    assert len({len(each) for each in calls}) == 1  # or ranks that share a target would wait for ever
    read = [example for rank in calls for call in rank for example in call]
    assert [read.count(example) for example in some] == [PASSES[method]] * count


@pytest.mark.parametrize("method", PASSES)
@pytest.mark.exhaustive
def test_memory_does_not_grow_with_the_tokens(method, target):
    def measured(count):
        trainee, some = trainee_of(target, method, train__micro_batch_tokens=120), Examples(examples(range(count)))
        with Memory() as memory:
            prime(trainee, some, OnlineStore(target), ThreadRanks())
        return memory.largest, memory.peak

    assert measured(24) == pytest.approx(measured(6), rel=0.02)


def test_the_tokens_follow_the_widest_fit_and_come_from_enough_examples():
    assert priming_examples([100] * 5000, inputs=1728) == range(480)
    assert priming_examples([100] * 5000, inputs=25_000) == range(2000)
    assert priming_examples([32_000] * 5000, inputs=25_000) == range(16)
    assert priming_examples([100] * 5, inputs=25_000) == range(5)


@pytest.mark.parametrize("method", PASSES)
def test_examples_with_next_to_nothing_to_fit_give_finite_weights(method, target):
    for some in examples([0], length=3), examples([0], length=4), [Example((5,) * 30, (True,) * 30)]:
        assert all(each.isfinite().all() for each in primed(target, method, some).parameters())


def test_a_head_with_no_fit_reads_no_features(target):
    store, trainee = OnlineStore(target), trainee_of(target, "medusa")
    prime(trainee, Examples(examples(range(3))), store, ThreadRanks())
    assert not store.calls and not priming_bytes(trainee.drafter, 1024)
