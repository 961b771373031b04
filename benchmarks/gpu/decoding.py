"""The row of writing answers, and transformers on the same work as the decoder."""

from statistics import harmonic_mean, median

import torch

from benchmarks.stock import stock_model, stock_tokens
from draftsmith.data.chat.format import ChatFormat
from draftsmith.data.rows import Row
from draftsmith.decode.engine import Engine
from draftsmith.distill.generator import DataGenerator
from draftsmith.distill.jobs import run_jobs
from draftsmith.distill.store import Store
from draftsmith.distill.teacher import LocalTeacher
from draftsmith.doctor.bench import Bench
from draftsmith.doctor.decoding import path_of, step_prompt, without_capture
from draftsmith.doctor.figures import Figure
from draftsmith.doctor.limits import target_pass
from draftsmith.doctor.timing import timed
from draftsmith.errors import DraftsmithError
from draftsmith.options.decoding import Sampling

_SAMPLING = {"temperature": 0.6, "top_k": 20, "top_p": 0.95}  # Qwen3's own
_STOCK = "eager, SDPA", "`generate` with SDPA and its default cache, not compiled"  # its path and its detail


def stock_step(bench: Bench) -> Figure:
    model, steps = stock_model(bench.target), bench.size.steps

    def step_seconds() -> float:
        (_, first), *_, (_, last) = stock_tokens(model, step_prompt(bench), 1 + steps)
        return (last - first) / steps

    return Figure(1000 * median(bench.repeated(step_seconds)), *_STOCK)


def writing(bench: Bench) -> Figure:
    """As a run with online features writes its data: from the prompts' text to the answers' files."""
    target, size = bench.target, bench.size
    store, engine = (
        Store(LocalTeacher(target), str(bench.scratch), keeps_features=False),
        Engine(target, slots=size.writers),
    )
    sampling = Sampling(max_new_tokens=size.answer, seed=0, **_SAMPLING)
    generator = DataGenerator(store, ChatFormat(target.tokenizer), sampling, size.prompt + size.answer)

    def tokens_per_second() -> float:
        texts = [target.tokenizer.decode(bench.tokens(size.prompt)) for _ in range(size.writers)]
        jobs = [generator.answer(Row(messages=({"role": "user", "content": text},))) for text in texts]
        answers, seconds = without_capture(engine, lambda: list(run_jobs(engine, jobs)))
        if skipped := generator.counts.skipped:
            raise DraftsmithError(", ".join(skipped))
        return sum(sum(example.mask) for (example,) in answers) / seconds

    rate = harmonic_mean(bench.repeated(tokens_per_second))
    prefill = target_pass(target.lm, size.writers * size.prompt, size.writers, 0)
    lengths = range(size.prompt, size.prompt + size.answer - 1)
    steps = (target_pass(target.lm, size.writers, size.writers, size.writers * length) for length in lengths)
    detail = f"{size.writers} prompts of {size.prompt} tokens and sampled answers of {size.answer}, prefill included"
    limit = size.writers * size.answer / bench.limits.seconds(prefill, *steps)
    return Figure(rate, path_of(bench, engine), detail, limit)


def stock_writing(bench: Bench) -> Figure:
    model, size = stock_model(bench.target), bench.size
    options = {"max_new_tokens": size.answer, "do_sample": True, **_SAMPLING}

    def tokens_per_second() -> float:
        ids = torch.tensor([bench.tokens(size.prompt) for _ in range(size.writers)], device=bench.device)
        output, seconds = timed(lambda: model.generate(ids, attention_mask=torch.ones_like(ids), **options), ids.device)
        return (output.numel() - ids.numel()) / seconds

    return Figure(harmonic_mean(bench.repeated(tokens_per_second)), *_STOCK)
