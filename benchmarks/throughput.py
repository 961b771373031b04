"""Writing training data against transformers' batched `generate`, and training against a plain matrix product.

    python -m benchmarks.throughput --data train-prompts.jsonl

Ours also keeps the features and stores them. The training rate counts the matrix products that torch's profiler finds
in a step's forward and backward passes, over the time of whole steps, the optimiser included.
"""

import json
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import harmonic_mean
from typing import Any

import torch
from torch.profiler import profile

from benchmarks.common import arguments, print_table, prompt_rows
from draftsmith import Recipe
from draftsmith.data.chat import ChatFormat
from draftsmith.decode.engine import Engine
from draftsmith.distill.author import Author
from draftsmith.distill.jobs import run_jobs
from draftsmith.distill.store import Store
from draftsmith.heads.base import Batch
from draftsmith.models.loading import Loading, Target, load_target
from draftsmith.train.corpus import Corpus
from draftsmith.train.loop import Loop
from draftsmith.train.ranks import Ranks
from draftsmith.train.trainee import Trainee

STEPS, SIDE = 12, 2048


def timed(work: Callable[[], Any]) -> tuple[Any, float]:
    started, result = time.perf_counter(), work()
    if torch.accelerator.is_available():
        torch.accelerator.synchronize()
    return result, time.perf_counter() - started


def stock_answers(target: Target, prompts: list[list[int]], length: int, batch_size: int) -> int:
    """Returns how many tokens were written, padding left out. Prompts of like length share a batch."""
    model, written, prompts = target.lm.shallow_copy(), 0, sorted(prompts, key=len)
    model.set_attn_implementation("sdpa")
    for start in range(0, len(prompts), batch_size):
        batch = target.tokenizer.pad(
            {"input_ids": prompts[start : start + batch_size]}, padding_side="left", return_tensors="pt"
        )
        output = model.generate(**batch.to(model.device), max_new_tokens=length, do_sample=False)
        for answer in output[:, batch["input_ids"].shape[1] :].tolist():
            written += next((at + 1 for at, token in enumerate(answer) if token in target.eos_ids), len(answer))
    return written


def matmul_rate(trainee: Trainee) -> float:
    square = torch.randn(SIDE, SIDE, device=trainee.target.lm.device)
    with trainee.autocast():
        return 2 * SIDE**3 / min(timed(lambda: square @ square)[1] for _ in range(5))


def main() -> None:
    parser = arguments(__doc__, limit=64)
    parser.add_argument("--target", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--method", default=Recipe.model_fields["method"].default)
    parser.add_argument("--optimizer")
    given = parser.parse_args()
    target = load_target(given.target, Loading(device=given.device))
    chat = ChatFormat(target.tokenizer)
    rows = prompt_rows(given, chat)
    keys = {"target": given.target, "method": given.method, "data.max_new_tokens": given.max_new_tokens}
    recipe = Recipe.load(None, keys | {"train.steps": STEPS, "train.optimizer": given.optimizer})
    trainee, batch_size = Trainee(recipe, target), recipe.data.batch_size

    with tempfile.TemporaryDirectory() as name:
        folder, taps = Path(name), trainee.drafter.taps
        author = Author(store := Store(target, name), chat, recipe.answering, recipe.data.max_length, taps)
        engine = Engine(target, slots=batch_size, taps=taps)
        entries, our_seconds = timed(
            lambda: [entry for each in run_jobs(engine, map(author.answer, rows)) for entry in each]
        )
        examples = [store.load(entry) for entry in entries]
        prompts = [list(example.tokens[: example.mask.index(True)]) for example in examples]
        written, their_seconds = timed(lambda: stock_answers(target, prompts, given.max_new_tokens, batch_size))
        ours, theirs = sum(sum(example.mask) for example in examples) / our_seconds, written / their_seconds
        print_table(
            ["answer tokens/s", "transformers", "ratio"], [[f"{ours:,.0f}", f"{theirs:,.0f}", f"{ours / theirs:.2f}"]]
        )

        some = examples[:16]
        with profile(with_flops=True) as profiler, trainee.autocast():
            trainee(Batch.pack(some, store.features(some, taps)), step=0).backward()
        trainee.zero_grad()
        operations = sum(event.flops for event in profiler.key_averages() if event.key.endswith("mm"))
        per_token = operations / sum(len(example.tokens) for example in some)
        Corpus.write(folder / "corpus", some, some[:1])
        Loop(trainee, Corpus(folder / "corpus"), store, Ranks(), folder).run()
        rates = [
            line["tokens_per_second"]
            for line in map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
            if "loss" in line
        ]
        rate, peak = harmonic_mean(rates[2:]), matmul_rate(trainee)
        row = [f"{rate:,.0f}", f"{rate * per_token / 1e9:,.0f}", f"{peak / 1e9:,.0f}", f"{rate * per_token / peak:.0%}"]
        print_table(["training tokens/s", "GFLOP/s", "of a matrix product", "share"], [row])


if __name__ == "__main__":
    main()
