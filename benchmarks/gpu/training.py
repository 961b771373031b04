"""The training rows: the loop's own steps, from reading the corpus to the optimiser, without validation or saves."""

from collections.abc import Callable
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
# Every step counts as the first, and so draws the same anchors. cuDNN builds a plan for each new shape of attention,
# which a long run soon stops paying for and a short one would not.
_POSITION = Position(step=0, steps=1)


def eagle3_training(bench: Bench) -> Figure:
    batching = bench.size.eagle3
    loop = _loop(bench, "eagle3", {"unroll": UNROLL}, batching, cached=False)
    head = loop.trainee.drafter
    rate = _rate(bench, loop, lambda: batching.batch)
    least = eagle3_token(bench.target.lm, head)
    detail = f"{_described(loop, batching)}, {least.flops / 1e9:.3g} GFLOP a token"
    return Figure(rate, f"eager, SDPA; features: {bench.path}", detail, 1 / bench.card.seconds(least))


def block_training(bench: Bench) -> Figure:
    """The goal comes from a trainer alone, so the features are read from the cache that the warm-up fills."""
    batching = bench.size.block
    options = {"num_layers": BLOCK_LAYERS, "block_size": BLOCK_SIZE, "anchor_share": ANCHOR_SHARE}
    loop = _loop(bench, "dflash", options, batching, cached=True)
    head, positions = loop.trainee.drafter, []
    # The anchors are a random share. Every slot of their blocks passes through the last norm once.
    head.norm.register_forward_hook(lambda _, __, states: positions.append(len(states)))

    def new_positions() -> int:
        total = sum(positions)
        positions.clear()
        return total

    rate = _rate(bench, loop, new_positions)
    least = block_position(head)
    detail = f"{_described(loop, batching)}, blocks of {BLOCK_SIZE}, {least.flops / 1e9:.3g} GFLOP a position"
    return Figure(rate, "eager, SDPA; features: cached", detail, 1 / bench.card.seconds(least))


def _loop(bench: Bench, method: str, options: dict[str, Any], batching: Batching, cached: bool) -> Loop:
    """Its corpus is one batch. Every token is supervised, which is the most work that a token can be."""
    sizes = {"train.micro_batch_tokens": batching.micro_batch, "train.chunk_tokens": batching.chunk}
    recipe = bench.recipe({"method": method, "drafter": options, **sizes})
    length, folder = batching.example, bench.scratch / method
    examples = [Example(tuple(bench.tokens(length)), (True,) * length) for _ in range(batching.batch // length)]
    Corpus.write(folder / "corpus", examples, ())
    store = Store(bench.target, str(folder), keeps_features=cached)
    return Loop(Trainee(recipe, bench.target, examples), Corpus(folder / "corpus"), store, Ranks(), folder)


def _rate(bench: Bench, loop: Loop, amount: Callable[[], int]) -> float:
    """`amount` tells how much the step just taken has trained on."""
    indices = range(len(loop.corpus.training))

    def step() -> float:
        _, seconds = timed(lambda: loop._step(indices, _POSITION), bench.device)
        return amount() / seconds

    return harmonic_mean(bench.repeated(step, _WARM_UP_STEPS))


def _described(loop: Loop, batching: Batching) -> str:
    return (
        f"steps of {batching.batch:,} tokens in examples of {batching.example:,}, a draft vocabulary of "
        f"{len(loop.trainee.drafter.vocabulary):,}"
    )
