"""The training rows: the loop's own steps, from reading the corpus to the optimiser, without validation or saves."""

from contextlib import closing
from itertools import repeat
from statistics import harmonic_mean
from typing import Any

from benchmarks.gpu.bench import Bench
from benchmarks.gpu.figures import Figure
from benchmarks.gpu.limits import block_position, eagle3_token
from benchmarks.gpu.sizes import ANCHOR_SHARE, BLOCK_LAYERS, BLOCK_SIZE, UNROLL, Batching
from benchmarks.timing import timed
from draftsmith.data.rows import Example
from draftsmith.distill.store import Store
from draftsmith.train.checkpoints import Position
from draftsmith.train.corpus import Corpus
from draftsmith.train.loop import Loop
from draftsmith.train.ranks import Ranks
from draftsmith.train.trainee import Trainee

_WARM_UP_STEPS = 2  # the first makes the optimiser's state, and the second finds memory beside it
_POSITION = Position(step=0, steps=1)


def eagle3_training(bench: Bench) -> Figure:
    batching = bench.size.eagle3
    loop = _loop(bench, "eagle3", {"unroll": UNROLL}, batching, cached=False)
    head = loop.trainee.drafter
    rate = _rate(bench, loop, batching.batch)
    least = eagle3_token(bench.target.lm, head)
    detail = f"{_described(loop, batching)}, {least.flops / 1e9:.3g} GFLOP a token"
    return Figure(rate, f"{_path(loop)}; features: {bench.path}", detail, 1 / bench.card.seconds(least))


def block_training(bench: Bench) -> Figure:
    """The goal comes from a trainer alone, so the features are read from the cache that the warm-up fills."""
    batching = bench.size.block
    options = {"num_layers": BLOCK_LAYERS, "block_size": BLOCK_SIZE, "anchor_share": ANCHOR_SHARE}
    loop = _loop(bench, "dflash", options, batching, cached=True)
    head = loop.trainee.drafter
    rate = _rate(bench, loop, BLOCK_SIZE * sum(loop.feed.packer.anchors))  # padding does not count
    least = block_position(head)
    detail = f"{_described(loop, batching)}, blocks of {BLOCK_SIZE}, {least.flops / 1e9:.3g} GFLOP a position"
    return Figure(rate, f"{_path(loop)}; features: cached", detail, 1 / bench.card.seconds(least))


def _loop(bench: Bench, method: str, options: dict[str, Any], batching: Batching, cached: bool) -> Loop:
    """Its corpus is one batch. Every token is supervised, which is the most work that a token can be."""
    sizes = {"train.micro_batch_tokens": batching.micro_batch, "train.chunk_tokens": batching.chunk}
    recipe = bench.recipe({"method": method, "drafter": options, **sizes})
    length, folder = batching.example, bench.scratch / method
    examples = [Example(tuple(bench.tokens(length)), (True,) * length) for _ in range(batching.batch // length)]
    Corpus.write(folder / "corpus", examples, ())
    store = Store(bench.target, str(folder), keeps_features=cached)
    return Loop(Trainee(recipe, bench.target), Corpus(folder / "corpus"), store, Ranks(), folder)


def _rate(bench: Bench, loop: Loop, amount: int) -> float:
    """`amount` is what a step trains on."""
    with closing(loop.feed.steps(repeat(range(len(loop.corpus.training))))) as steps:

        def step() -> float:
            _, seconds = timed(lambda: loop._step(steps, _POSITION), bench.device)
            return amount / seconds

        return harmonic_mean(bench.repeated(step, _WARM_UP_STEPS))


def _path(loop: Loop) -> str:
    return "compiled, FlexAttention" if loop.feed.padded else "eager, SDPA"


def _described(loop: Loop, batching: Batching) -> str:
    return (
        f"steps of {batching.batch:,} tokens in examples of {batching.example:,}, a draft vocabulary of "
        f"{len(loop.trainee.drafter.vocabulary):,}"
    )
