"""Checking the compiled training step, and timing whole steps of the loop from reading the corpus to the optimiser."""

from contextlib import closing
from itertools import repeat
from pathlib import Path
from statistics import harmonic_mean
from tempfile import mkdtemp
from typing import Any

from draftsmith.data.rows import Example
from draftsmith.distill.store import Store
from draftsmith.distill.teacher import LocalTeacher
from draftsmith.doctor.bench import Bench
from draftsmith.doctor.figures import Figure
from draftsmith.doctor.limits import eagle3_token
from draftsmith.doctor.sizes import UNROLL, Batching
from draftsmith.doctor.timing import timed
from draftsmith.heads.methods.eagle3 import Eagle3
from draftsmith.models.checks.outcome import Check
from draftsmith.train.batches.corpus import Corpus
from draftsmith.train.batches.feed import Feed
from draftsmith.train.checkpoints import Position
from draftsmith.train.distributed.ranks import Ranks
from draftsmith.train.loop import Loop
from draftsmith.train.trainee import Trainee
from draftsmith.train.trial import COMPILED, check_compiled

_WARM_UP_STEPS = 2  # The first step creates the optimiser's state, and the second allocates its memory around that.
_POSITION = Position(step=0, steps=1)


def check_compiled_step(bench: Bench) -> Check:
    """Check EAGLE-3's step at the shapes that `eagle3_training` uses, so that it has nothing left to compile."""
    if not bench.size.compiles:
        return Check(COMPILED, "unused", "is for CUDA")
    batching, found = bench.size.eagle3, []

    def attempt() -> None:
        trainee, corpus, store = _parts(bench, "eagle3", {"unroll": UNROLL}, batching, cached=False)
        feed = Feed(corpus.training, store, trainee.drafter, Ranks(alone=True), batching.micro_batch, padded=True)
        found.append(check_compiled(trainee, feed))

    prepared = Check.of(COMPILED, attempt)  # the head itself may not fit beside a large target
    return found[0] if prepared.passed else prepared


def eagle3_training(bench: Bench) -> Figure:
    batching = bench.size.eagle3
    loop = new_loop(bench, "eagle3", {"unroll": UNROLL}, batching, cached=False)
    head = loop.trainee.drafter
    assert isinstance(head, Eagle3)
    rate = training_rate(bench, loop, batching.batch)
    least = eagle3_token(bench.target.lm, head)
    detail = f"{described(loop, batching)}, {least.flops / 1e9:.3g} GFLOP a token"
    return Figure(rate, f"{path_of(loop)}; features: {bench.path}", detail, 1 / bench.limits.seconds(least))


def new_loop(bench: Bench, method: str, options: dict[str, Any], batching: Batching, cached: bool) -> Loop:
    trainee, corpus, store = _parts(bench, method, options, batching, cached)
    return Loop(trainee, corpus, store, Ranks(alone=True), bench.scratch)


def _parts(
    bench: Bench, method: str, options: dict[str, Any], batching: Batching, cached: bool
) -> tuple[Trainee, Corpus, Store]:
    """The corpus is a single batch. Every token is supervised, which is the most costly case."""
    sizes = {"train.micro_batch_tokens": batching.micro_batch, "train.chunk_tokens": batching.chunk}
    recipe = bench.recipe({"method": method, "drafter": options, **sizes})
    length, folder = batching.example, Path(mkdtemp(dir=bench.scratch))
    examples = [Example(tuple(bench.tokens(length)), (True,) * length) for _ in range(batching.batch // length)]
    Corpus.write(folder / "corpus", examples, ())
    store = Store(LocalTeacher(bench.target), str(folder), keeps_features=cached)
    return Trainee(recipe, bench.target), Corpus(folder / "corpus"), store


def training_rate(bench: Bench, loop: Loop, amount: int) -> float:
    """`amount` is the number of tokens or draft positions that one step trains on."""
    with closing(loop.feed.steps(repeat(range(len(loop.corpus.training))))) as steps:

        def step() -> float:
            _, seconds = timed(lambda: loop._step(steps, _POSITION), bench.device)
            return amount / seconds

        return harmonic_mean(bench.repeated(step, _WARM_UP_STEPS))


def path_of(loop: Loop) -> str:
    return "compiled, FlexAttention" if loop.feed.padded else "eager, SDPA"


def described(loop: Loop, batching: Batching) -> str:
    return (
        f"steps of {batching.batch:,} tokens in examples of {batching.example:,}, a draft vocabulary of "
        f"{len(loop.trainee.drafter.vocabulary):,}"
    )
