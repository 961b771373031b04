"""The step at fixed shapes: its masks, its compiled parts, and what it asks of the device."""

import random
import threading
from contextlib import closing
from itertools import repeat

import pytest
import torch
from torch.nn.attention import flex_attention

from draftsmith.data.rows import Example
from draftsmith.distill.store import Store
from draftsmith.distill.teacher import LocalTeacher
from draftsmith.heads.batch import Batch, RowShape
from draftsmith.heads.parts import masks
from draftsmith.models.hardware import Gpu
from draftsmith.models.model import Features
from draftsmith.train import compiling, loop
from draftsmith.train.batches.corpus import Corpus, Examples
from draftsmith.train.checkpoints import Position
from draftsmith.train.distributed.ranks import Ranks
from draftsmith.train.trainee import Trainee
from tests import tiny
from tests.operators import Copies, Operators
from tests.teacher_server import eventually
from tests.tiny import HEADS

POSITION = Position(step=3, steps=10)


def examples(count, longest=60):
    """Of varied lengths, each with a prompt and some with a second one."""
    draws, made = random.Random(0), []
    for seed in range(count):
        length = draws.randint(6, longest)
        prompt, gap = draws.randint(1, length - 2), range(length // 2, length // 2 + 3 * (seed % 2))
        mask = tuple(at == length - 1 or (at >= prompt and at not in gap) for at in range(length))
        made.append(Example(tuple(tiny.random_tokens(length, seed)), mask))
    return made


@pytest.fixture
def graphs(monkeypatch):
    """Those that are compiled. On a CPU they run as they were traced."""
    found = []

    def backend(graph, inputs):
        found.append(graph)
        return graph if tiny.DEVICE == "cpu" else torch._dynamo.lookup_backend("inductor")(graph, inputs)

    monkeypatch.setattr(compiling, "BACKEND", backend)
    yield found
    compiling.compiled.cache_clear()
    torch._dynamo.reset()


@pytest.fixture
def new_loop(llama, target, tmp_path):
    Corpus.write(tmp_path / "corpus", examples(24), examples(2))

    def make(**overrides):
        sizes = {"train__micro_batch_tokens": 128, "train__chunk_tokens": 16, "drafter__draft_vocab_size": 100}
        if overrides.get("method") == "draft-model":
            del sizes["drafter__draft_vocab_size"]
        trainee = Trainee(tiny.recipe(llama, tmp_path, **sizes | overrides), target)
        return loop.Loop(
            trainee, Corpus(tmp_path / "corpus"), Store(LocalTeacher(target), keeps_features=False), Ranks(), tmp_path
        )

    return make


def take(training, *batches):
    with closing(training.feed.steps([*batches, batches[0]])) as steps:
        return [training._step(steps, POSITION) for _ in batches]


@pytest.mark.gpu
@pytest.mark.parametrize(
    "settings",
    [
        *({"method": method} for method in HEADS if method != "dflash"),
        {"method": "dflash", "drafter__sliding_window": 9, "drafter__head_dim": 16, "drafter__previous_token_rank": 2},
        {"method": "draft-model", "drafter__layers": 1, "train__loss": "lk_hybrid"},
        {"target_adapter": {"rank": 2, "heads_only_steps": 0}},
    ],
    ids=lambda settings: settings.get("method", "medusa-2"),
)
@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.exhaustive
def test_varied_batches_compile_once_read_the_device_once_and_train_as_unpadded_ones(settings, new_loop, graphs):
    if settings.get("method") in ("eagle", "eagle3", "mtp"):
        settings = settings | {"drafter__unroll": 3}
    plain, fixed = (new_loop(train__compile=each, train__precision="fp32", **settings) for each in (False, True))
    batches, at_the_start = (range(7), [8], range(9, 12)), len(graphs)
    assert fixed.feed.padded and at_the_start >= 2

    found, expected = take(fixed, *batches), take(plain, *batches)
    with torch.compiler.set_stance("force_eager"), Copies() as copies, Operators() as operators:
        take(fixed, *batches)

    assert len(graphs) == at_the_start
    assert copies.count + operators.waits == len(batches)
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours["loss"], ours["grad_norm"]) == pytest.approx((theirs["loss"], theirs["grad_norm"]), rel=2e-3)


@pytest.mark.parametrize("method", ["eagle3", "dflash"])
@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.exhaustive
def test_with_flex_attention_too_the_step_compiles_once_and_has_the_same_gradient(
    method, new_loop, graphs, monkeypatch
):
    """Only its CPU kernel lacks a backward pass. Traced and not lowered, it runs torch's slow reference."""

    def as_on_cuda(query, key, value):
        assert min(query.shape[-1], value.shape[-1]) >= 16

    monkeypatch.setattr(masks, "uses_flex", lambda batch: batch.is_padded)
    monkeypatch.setattr(flex_attention, "_validate_device", as_on_cuda)
    plain, fixed = (new_loop(train__compile=each, method=method) for each in (False, True))
    at_the_start, batches = len(graphs), ([8], range(7))

    norms = [[figures["grad_norm"] for figures in take(each, *batches)] for each in (fixed, plain)]
    with torch.compiler.set_stance("force_eager"), Copies() as copies, Operators() as operators:
        take(fixed, [8])

    assert fixed.trainee.drafter.sizes.head_size == 8 and copies.count + operators.waits == 1
    assert fixed.feed.padded and "flex_attention" in graphs[0].code and len(graphs) == at_the_start
    assert norms[0] == pytest.approx(norms[1], rel=2e-3)


@pytest.mark.parametrize("fault", ["failed", "gives another gradient"])
def test_a_compiled_step_that_fails_its_trial_is_not_used(fault, new_loop, graphs, monkeypatch, capsys):
    def backend(graph, inputs):
        assert fault != "failed"
        return lambda *given: [each * 2 if each.is_floating_point() else each for each in graph(*given)]

    monkeypatch.setattr(compiling, "BACKEND", backend)
    training = new_loop(train__compile=True)
    assert f"The compiled training step {fault}" in capsys.readouterr().err
    assert take(training, [0])[0]["loss"] == take(new_loop(train__compile=False), [0])[0]["loss"]


@pytest.mark.gpu
@pytest.mark.parametrize("window", [None, 200])
@pytest.mark.parametrize(("ahead", "own_keys"), [(range(1), 0), (range(2, 3), 2), (range(1, 4), 3)])
@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_attention_and_the_dense_reference_see_the_same_keys(ahead, own_keys, window, monkeypatch):
    some = [Example(tuple(range(size)), (False,) * 10 + (True,) * (size - 10)) for size in (40, 520, 30)]
    states = torch.zeros(587, 1, device=tiny.DEVICE)
    batch = Batch.pack(some, Features(states, states), 0.4, shape=RowShape(640, 256))

    def mask(flex):
        monkeypatch.setattr(masks, "uses_flex", lambda _: flex)
        return masks.draft_mask(batch, ahead, own_keys, window) if own_keys else masks.causal_mask(batch, window)

    flex, dense = mask(True), mask(False)
    count, length = flex.blocks.seq_lengths
    queries, keys, values = (
        torch.randn(size, heads, 16, device=tiny.DEVICE) for size, heads in [(count, 4), *[(length, 2)] * 2]
    )
    torch.testing.assert_close(
        flex.attend(queries, keys, values), dense.attend(queries, keys, values), atol=1e-4, rtol=0
    )

    def tiles(blocks, kind):
        counts, indices = (getattr(blocks, f"{kind}kv_{part}")[0, 0].tolist() for part in ("num_blocks", "indices"))
        return {(row, column) for row, count in enumerate(counts) for column in indices[row][:count]}

    # Uncompiled, FlexAttention ignores the tiles. So they are compared with those found by trying every pair.
    exact = flex_attention.create_block_mask(flex.blocks.mask_mod, None, None, count, length, device=tiny.DEVICE)
    needed, ours = (tiles(each, "") | tiles(each, "full_") for each in (exact, flex.blocks))
    assert needed == ours and tiles(flex.blocks, "full_") == tiles(exact, "full_")
    assert not tiles(flex.blocks, "") & tiles(flex.blocks, "full_")


def test_the_next_steps_examples_are_read_by_another_thread_before_they_are_asked_for(new_loop, monkeypatch):
    training, readers, read = new_loop(), [], Examples.__getitem__
    monkeypatch.setattr(Examples, "__getitem__", lambda *given: readers.append(threading.get_ident()) or read(*given))
    with closing(training.feed.steps(repeat([0]))) as steps:
        next(steps)
        assert eventually(lambda: len(readers) == 2)  # Closing cancels a read that has not begun.
    assert len(readers) == 2 and threading.get_ident() not in readers


def test_the_share_of_a_cards_peak_counts_the_products_of_the_drafter_and_the_target(new_loop, monkeypatch):
    monkeypatch.setattr(loop, "gpu_of", lambda _: Gpu("slow", 1, 1, flops=1e9))
    training = new_loop(drafter__num_heads=1)
    (figures,) = take(training, range(5))

    answers = sum(training.corpus.training.supervised) / sum(training.corpus.training.lengths)
    # A Medusa head's product and its weight's gradient; the teacher's logits, the student's and their gradient.
    head, layer = 2 * 2 * 32 * 32 + 3 * 2 * 32 * 100, 2 * (2 * 32 * 32 + 2 * 32 * 16 + 3 * 32 * 48)
    expected = (answers * head + 3 * layer) * figures["tokens_per_second"] / 1e9
    assert figures["share_of_peak"] == pytest.approx(expected, rel=0.02)


def test_a_step_follows_the_gradient_of_the_mean_loss_for_each_supervised_token(new_loop):
    training, (example,) = new_loop(), examples(1)
    trainee = training.trainee
    features = Features.join(trainee.target.lm.features([example.tokens[:-1]], trainee.drafter.taps))
    loss = trainee(Batch.pack([example], features, 1.0), POSITION.step) / sum(example.mask[1:])
    norm = torch.nn.utils.get_total_norm(torch.autograd.grad(loss, list(trainee.trained().values())))

    (figures,) = take(training, [0])
    assert (figures["loss"], figures["grad_norm"]) == pytest.approx((loss.item(), norm.item()), rel=1e-3)
