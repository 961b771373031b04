"""The GPU's step and round, at any size and without a GPU. `meta_device.py` lists what stands in for CUDA."""

from contextlib import closing
from itertools import cycle

import pytest
import torch

from draftsmith.data.rows import Example
from draftsmith.decode.engine import Engine
from draftsmith.decode.proposals.calibration import BINS
from draftsmith.decode.proposals.lookup import CONTINUATIONS
from draftsmith.decode.sampling import SamplingMode
from draftsmith.decode.tree import Shape
from draftsmith.distill.store import Store
from draftsmith.distill.teacher import LocalTeacher
from draftsmith.models.model import Features
from draftsmith.options.decoding import Sampling, Speculation
from draftsmith.options.loading import Loading
from draftsmith.pipeline.planning.dry_run import Plan
from draftsmith.pipeline.planning.shapes import Shapes
from draftsmith.train.batches.corpus import Corpus
from draftsmith.train.checkpoints import Position
from draftsmith.train.distributed.ranks import Ranks
from draftsmith.train.loop import Loop
from tests import tiny
from tests.pipeline import large
from tests.pipeline.meta_device import Watcher, stand_in_for_cuda

HALF = Loading(dtype="bfloat16")
METHODS = *tiny.HEADS, "draft-model"
EVERY_KIND = [*({"method": each} for each in METHODS), {"method": "medusa", "target_adapter": {"heads_only_steps": 0}}]


class ServedShapes(LocalTeacher):
    """Gives features of the right shapes without running the target, as a server does."""

    def features(self, sequences, taps):
        states = (
            torch.empty(len(tokens), self.target.lm.width, dtype=torch.bfloat16, device="meta") for tokens in sequences
        )
        return [Features(hidden, hidden.repeat(1, len(taps))) for hidden in states]


def watch_steps(recipe, length, steps, folder):
    """The loop's own steps, with online features. Each is a list of examples: 0 is short, and 1 of `length`."""
    trainee = Shapes(recipe, HALF).trainee(recipe.with_keys({"train.compile": True}))
    examples = [Example((2,) * size, tuple(at >= 8 for at in range(size))) for size in (16, length)]
    Corpus.write(folder / "corpus", examples, examples[:1])
    store = Store((ServedShapes if recipe.teacher.endpoints else LocalTeacher)(trainee.target), None)
    store.keeps_features = False
    loop = Loop(trainee, Corpus(folder / "corpus"), store, Ranks(), folder)
    ahead = loop.feed.steps(cycle(steps))
    on_the_server = set(trainee.target.lm.layers.parameters() if recipe.teacher.endpoints else ())
    loaded = [weight for weight in trainee.target.lm.parameters() if weight not in on_the_server]
    with closing(ahead), Watcher([*trainee.parameters(), *loaded]) as watcher:
        for step in range(len(steps)):
            loop._step(ahead, Position(step, len(steps)))
    return watcher


@pytest.mark.parametrize("keys", EVERY_KIND, ids=str)
def test_a_training_step_leaves_no_tensor_on_the_host(keys, llama, tmp_path, monkeypatch):
    stand_in_for_cuda(monkeypatch)
    recipe = tiny.recipe(llama, tmp_path, train__micro_batch_tokens=128, **keys)
    watcher = watch_steps(recipe, length=50, steps=[[0, 1]], folder=tmp_path)
    assert watcher.operators > 200
    assert not watcher.on_host


@pytest.mark.parametrize("method", METHODS)
def test_a_captured_round_leaves_no_tensor_on_the_host(method, llama, tmp_path):
    recipe = tiny.recipe(llama, tmp_path, method=method)
    trainee = Shapes(recipe, HALF).trainee(recipe)
    drafter, lm = trainee.drafter.to(torch.bfloat16).requires_grad_(False), trainee.target.lm
    drafter.tune("fp16")
    tree, chain = Shape(6, 3, 2, lookup=True), Shape(3, 3)
    drawn = Sampling(temperature=0.7, top_p=0.9, repetition_penalty=1.1)
    for shape, sampling, speculation in (
        (tree, Sampling(temperature=0), Speculation(tree_size=6, lookup=True)),
        (chain, drawn, Speculation(num_speculative_tokens=3, lookup=False)),
    ):
        engine = Engine(trainee.target, drafter, speculation, slots=2)
        state = engine.state
        # What a prefill would have left.
        state.widen_table(4)
        state.backlog_inputs = drafter.inputs(lm.forward_full([[2] * len(state.backlog_tokens)], drafter.taps))
        for pool in engine.pools:
            pool.grow(4)
        chains = min(shape.width, CONTINUATIONS)
        lookup = torch.zeros(4, 2, shape.nodes, chains, device="meta") if shape.lookup else None
        slots, factors = torch.arange(2, device="meta"), torch.ones(2, BINS, device="meta") if shape.lookup else None
        with torch.inference_mode(), Watcher() as watcher:
            batch = state.captured_batch(slots, SamplingMode.of([sampling]))
            result = engine.round.finish(batch, engine.round.draft(batch, shape, lookup, factors))
        report = result.report.joined
        assert (report.is_meta, result.features.hidden.is_meta, len(report)) == (True, True, 2)
        assert not watcher.on_host


def test_the_watcher_sees_a_tensor_on_the_host_and_counts_only_live_bytes():
    with Watcher() as watcher:
        kept = torch.empty(100, device="meta")
        for _ in range(3):
            kept.view(10, 10).exp()
        kept[torch.tensor([1, 2])]
    assert (watcher.on_host, watcher.peak, watcher.live) == ({"aten.index.Tensor"}, 800, 400)


def tracked_and_estimated(name, gpus, root, monkeypatch, **keys):
    """One rank's peak in a step of full rows, after a short one has made the optimiser's state."""
    plan = Plan.of(large.recipe(root, name, **keys), "h100", gpus)
    footprint, recipe = plan.footprint, plan.shapes.from_scratch(plan.footprint.recipe)
    rows = 1 if recipe.train.batch_tokens <= gpus * footprint.row else 2
    if (shards := footprint.shards) > 1:  # the target has one rank's shapes, and the head those of the whole
        sizes = footprint.trainee.drafter.sizes
        own = {
            "target": large.folder(root, large.LLAMA_70B, shards),
            "drafter.intermediate_size": sizes.intermediate,
            "drafter.num_attention_heads": sizes.heads,
            "drafter.num_key_value_heads": sizes.kv_heads,
        }
        recipe = recipe.with_keys(own)
    stand_in_for_cuda(monkeypatch)
    length = recipe.data.max_length
    watcher = watch_steps(recipe, length, [[0], [1] * (rows * footprint.row // length)], root)
    assert not watcher.on_host
    # DDP does not run here. While gradients accumulate, its buckets are a second copy of them.
    buckets = sum(each.nbytes for each in footprint.trainee.trained().values()) if gpus > 1 and rows > 1 else 0
    return watcher.peak + buckets, sum(footprint.training().values())


@pytest.mark.parametrize(
    "name",
    [name if name == "qwen3-8b-1gpu" else pytest.param(name, marks=pytest.mark.slow) for name in large.GPU_RECIPES],
)
@pytest.mark.exhaustive
def test_a_bundled_recipe_s_step_fits_80_gb_as_the_dry_run_says(name, tmp_path, monkeypatch):
    tracked, estimated = tracked_and_estimated(name, large.gpus(name), tmp_path, monkeypatch)
    assert tracked <= 80e9
    assert tracked == pytest.approx(estimated, rel=0.2)


@pytest.mark.slow
@pytest.mark.parametrize("keys", EVERY_KIND, ids=str)
@pytest.mark.exhaustive
def test_the_dry_run_knows_what_each_method_adds_to_the_target(keys, tmp_path, monkeypatch):
    tracked, estimated = tracked_and_estimated(large.LLAMA, 1, tmp_path, monkeypatch, data__rows=4000, **keys)
    target = 2 * 8_030_261_248
    assert tracked - target == pytest.approx(estimated - target, rel=0.2)
