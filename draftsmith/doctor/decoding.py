"""The rates of a plain step and of a round."""

from collections.abc import Callable
from statistics import median
from typing import TypeVar

from draftsmith.decode.engine import Engine
from draftsmith.decode.sequence import Request
from draftsmith.doctor.bench import Bench
from draftsmith.doctor.figures import Figure
from draftsmith.doctor.limits import drafting, target_pass
from draftsmith.doctor.sizes import TREE_NODES
from draftsmith.doctor.timing import timed
from draftsmith.errors import DraftsmithError
from draftsmith.heads.methods.eagle3 import Eagle3
from draftsmith.options.decoding import Sampling, Speculation
from draftsmith.train.trainee import Trainee

T = TypeVar("T")


def plain_step(bench: Bench) -> Figure:
    engine, context = Engine(bench.target), bench.size.context
    seconds = median(bench.repeated(lambda: _step_seconds(bench, engine)))
    least = target_pass(bench.target.lm, 1, 1, context)
    detail = f"greedy, {context} tokens of context, {least.bytes_read / 1e9:.3g} GB to read"
    return Figure(1000 * seconds, path_of(bench, engine), detail, 1000 * bench.limits.seconds(least))


def tree_round(bench: Bench) -> Figure:
    """A random head's drafts are almost never accepted. That does not change the cost of a round of a fixed shape."""
    target, context = bench.target, bench.size.context
    head = Trainee(bench.recipe({"method": "eagle3"}), target).drafter.to(bench.dtype).requires_grad_(False)
    assert isinstance(head, Eagle3)
    head.tune("fp16")
    tree, plain = Engine(target, head, Speculation(tree_size=TREE_NODES, lookup=False)), Engine(target)
    pairs = bench.repeated(lambda: (_step_seconds(bench, tree), _step_seconds(bench, plain)))
    tree_seconds, plain_seconds = map(median, zip(*pairs, strict=True))

    shape = tree.limits
    verifying = target_pass(target.lm, 1 + shape.nodes, 1 + shape.nodes, context)
    least = bench.limits.seconds(*drafting(head, shape.depth, shape.width, context), verifying)
    limit = least / bench.limits.seconds(target_pass(target.lm, 1, 1, context))
    detail = (
        f"{1000 * tree_seconds:.2f} ms against {1000 * plain_seconds:.2f}; an EAGLE-3 head with a draft vocabulary of "
        f"{len(head.vocabulary):,} takes {shape.depth} steps of width {shape.width}"
    )
    return Figure(tree_seconds / plain_seconds, path_of(bench, tree), detail, limit)


def step_prompt(bench: Bench) -> list[int]:
    return bench.tokens(bench.size.context - bench.size.steps // 2)


def _step_seconds(bench: Bench, engine: Engine) -> float:
    """The mean time of a step over one answer, including the host's work but not the prefill."""
    answer = engine.add(Request(step_prompt(bench), Sampling(temperature=0, max_new_tokens=1 + bench.size.steps)))
    while not (answer.new_tokens or answer.error):
        engine.step()

    def decode() -> None:
        while len(engine):
            engine.step()

    _, seconds = without_capture(engine, decode)
    if answer.error:
        raise DraftsmithError(answer.error)
    return seconds / answer.stats.rounds


def without_capture(engine: Engine, work: Callable[[], T]) -> tuple[T, float]:
    """Time `work`, less any graph captures. They recur whenever the KV pool grows, even after the warm-up."""
    before = engine.runner.capture_seconds
    result, seconds = timed(work, engine.state.device)
    return result, seconds - (engine.runner.capture_seconds - before)


def path_of(bench: Bench, engine: Engine) -> str:
    return f"{engine.execution}, {bench.path}"
