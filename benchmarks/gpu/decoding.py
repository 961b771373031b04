"""The decoder's rows, and transformers on the same work."""

from collections.abc import Callable
from statistics import harmonic_mean, median
from typing import TypeVar

import torch

from benchmarks.gpu.bench import Bench
from benchmarks.gpu.figures import Figure
from benchmarks.gpu.limits import drafting, target_pass
from benchmarks.gpu.sizes import TREE_NODES
from benchmarks.stock import stock_model, stock_tokens
from benchmarks.timing import timed
from draftsmith.data.chat import ChatFormat
from draftsmith.data.rows import Row
from draftsmith.decode.engine import Engine
from draftsmith.decode.sequence import Request
from draftsmith.distill.generator import DataGenerator
from draftsmith.distill.jobs import run_jobs
from draftsmith.distill.store import Store
from draftsmith.errors import DraftsmithError
from draftsmith.options.decoding import Sampling, Speculation
from draftsmith.train.trainee import Trainee

T = TypeVar("T")

_SAMPLING = {"temperature": 0.6, "top_k": 20, "top_p": 0.95}  # Qwen3's own
_STOCK = "eager, SDPA", "`generate` with SDPA and its default cache, not compiled"  # its path and its detail


def plain_step(bench: Bench) -> Figure:
    engine, context = Engine(bench.target), bench.size.context
    seconds = median(bench.repeated(lambda: _step_seconds(bench, engine)))
    least = target_pass(bench.target.lm, 1, 1, context)
    detail = f"greedy, {context} tokens of context, {least.bytes_read / 1e9:.3g} GB to read"
    return Figure(1000 * seconds, _path(bench, engine), detail, 1000 * bench.card.seconds(least))


def stock_step(bench: Bench) -> Figure:
    model, steps = stock_model(bench.target), bench.size.steps

    def step_seconds() -> float:
        (_, first), *_, (_, last) = stock_tokens(model, _prompt(bench), 1 + steps)
        return (last - first) / steps

    return Figure(1000 * median(bench.repeated(step_seconds)), *_STOCK)


def tree_round(bench: Bench) -> Figure:
    """A random head's drafts are all but never accepted, which costs the same: a captured round has fixed shapes."""
    target, context = bench.target, bench.size.context
    head = Trainee(bench.recipe({"method": "eagle3"}), target).drafter.to(bench.dtype).requires_grad_(False)
    head.tune("fp16")
    tree, plain = Engine(target, head, Speculation(tree_size=TREE_NODES, lookup=False)), Engine(target)
    pairs = bench.repeated(lambda: (_step_seconds(bench, tree), _step_seconds(bench, plain)))
    tree_seconds, plain_seconds = map(median, zip(*pairs, strict=True))

    shape = tree.limits
    verifying = target_pass(target.lm, 1 + shape.nodes, 1 + shape.nodes, context)
    least = bench.card.seconds(*drafting(head, shape.depth, shape.width, context), verifying)
    limit = least / bench.card.seconds(target_pass(target.lm, 1, 1, context))
    detail = (
        f"{1000 * tree_seconds:.2f} ms against {1000 * plain_seconds:.2f}; an EAGLE-3 head with a draft vocabulary of "
        f"{len(head.vocabulary):,} takes {shape.depth} steps of width {shape.width}"
    )
    return Figure(tree_seconds / plain_seconds, _path(bench, tree), detail, limit)


def writing(bench: Bench) -> Figure:
    """As a run with online features writes its data: from the prompts' text to the answers' files."""
    target, size = bench.target, bench.size
    store, engine = Store(target, str(bench.scratch), keeps_features=False), Engine(target, slots=size.writers)
    sampling = Sampling(max_new_tokens=size.answer, seed=0, **_SAMPLING)
    generator = DataGenerator(store, ChatFormat(target.tokenizer), sampling, size.prompt + size.answer)

    def tokens_per_second() -> float:
        texts = [target.tokenizer.decode(bench.tokens(size.prompt)) for _ in range(size.writers)]
        jobs = [generator.answer(Row(messages=({"role": "user", "content": text},))) for text in texts]
        answers, seconds = _without_capture(engine, lambda: list(run_jobs(engine, jobs)))
        if skipped := generator.counts.skipped:
            raise DraftsmithError(", ".join(skipped))
        return sum(sum(example.mask) for (example,) in answers) / seconds

    rate = harmonic_mean(bench.repeated(tokens_per_second))
    prefill = target_pass(target.lm, size.writers * size.prompt, size.writers, 0)
    lengths = range(size.prompt, size.prompt + size.answer - 1)
    steps = (target_pass(target.lm, size.writers, size.writers, size.writers * length) for length in lengths)
    detail = f"{size.writers} prompts of {size.prompt} tokens and sampled answers of {size.answer}, prefill included"
    return Figure(rate, _path(bench, engine), detail, size.writers * size.answer / bench.card.seconds(prefill, *steps))


def stock_writing(bench: Bench) -> Figure:
    model, size = stock_model(bench.target), bench.size
    options = {"max_new_tokens": size.answer, "do_sample": True, **_SAMPLING}

    def tokens_per_second() -> float:
        ids = torch.tensor([bench.tokens(size.prompt) for _ in range(size.writers)], device=bench.device)
        output, seconds = timed(lambda: model.generate(ids, attention_mask=torch.ones_like(ids), **options), ids.device)
        return (output.numel() - ids.numel()) / seconds

    return Figure(harmonic_mean(bench.repeated(tokens_per_second)), *_STOCK)


def _prompt(bench: Bench) -> list[int]:
    return bench.tokens(bench.size.context - bench.size.steps // 2)


def _step_seconds(bench: Bench, engine: Engine) -> float:
    """The mean of whole steps over one answer, the host's work included and the prefill left out."""
    answer = engine.add(Request(_prompt(bench), Sampling(max_new_tokens=1 + bench.size.steps)))
    while not (answer.new_tokens or answer.error):
        engine.step()

    def decode() -> None:
        while len(engine):
            engine.step()

    _, seconds = _without_capture(engine, decode)
    if answer.error:
        raise DraftsmithError(answer.error)
    return seconds / answer.stats.rounds


def _without_capture(engine: Engine, work: Callable[[], T]) -> tuple[T, float]:
    """Graphs are captured again whenever the KV pool grows, which it may still do after the warm-up."""
    before = engine.runner.capture_seconds
    result, seconds = timed(work, engine.state.device)
    return result, seconds - (engine.runner.capture_seconds - before)


def _path(bench: Bench, engine: Engine) -> str:
    return f"{engine.execution}, {bench.path}"
