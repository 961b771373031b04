"""What grows with the amount of data.

    python -m benchmarks.data_scale growth --rows 1000          time and peak memory, and both at ten times the rows
    python -m benchmarks.data_scale files --rows 100000         the files and bytes of a run and of its cache
    python -m benchmarks.data_scale resume --tokens 100000000   from starting a process to a resumed run's first step

The target is a tiny random model, so that whatever grows with the data is not hidden behind a model's weights. Each
run has a process and an empty cache of its own. Only `resume` counts Python's imports.
"""

import argparse
import json
import multiprocessing
import os
import random
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

from draftsmith import Recipe, train_drafter
from draftsmith.data.chat.format import ChatFormat
from draftsmith.models.loading.target import load_target
from draftsmith.pipeline.planning.plan import survey_data
from draftsmith.pipeline.run.folder import RunFolder
from draftsmith.train.batches.corpus import Corpus
from draftsmith.train.checkpoints import Checkpoints
from tests import tiny

TURNS, TURN_TOKENS, CHARACTERS_PER_TOKEN = 10, 200, 4

processes = multiprocessing.get_context("spawn")


def run(recipe: Recipe) -> tuple[float, float]:
    started = time.perf_counter()
    train_drafter(recipe)
    unit = 1 if sys.platform == "darwin" else 1024
    return time.perf_counter() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6


def run_on_prompts(
    folder: Path, target: str, rows: int, characters: int, keys: dict[str, object]
) -> tuple[float, float]:
    letters = random.Random(0)
    prompts = [{"prompt": letters.randbytes(characters // 2).hex()} for _ in range(rows + 32)]
    sources = tiny.write_rows(folder.with_suffix(".jsonl"), prompts)
    places = {"out": str(folder / "run"), "data.sources": sources, "data.cache_dir": str(folder / "cache")}
    with ProcessPoolExecutor(1, processes) as pool:
        return pool.submit(run, Recipe.load(None, {"target": target, **places, **keys})).result()


def usage(folder: Path, pattern: str) -> str:
    found = [file.stat() for file in folder.glob(pattern) if file.is_file()]
    size, blocks = sum(each.st_size for each in found), sum(each.st_blocks for each in found)
    return f"{len(found):,} files, {size / 1e6:,.1f} MB, taking {blocks * 512 / 1e6:,.1f} MB of the disk"


def growth(scratch: Path, smallest: int) -> None:
    target, measured = tiny.build(scratch / "target", hidden_size=128, num_hidden_layers=1), []
    for rows in smallest, 10 * smallest:
        folder = scratch / str(rows)
        seconds, peak = run_on_prompts(folder, target, rows, 48, {"data.max_new_tokens": 16, "train.epochs": 1})
        print(f"{rows:,} rows: {seconds:.1f} s, peak memory {peak:,.0f} MB, cache of {usage(folder, 'cache/**/*')}")
        measured.append((seconds, peak))
    (short, small), (long, large) = measured
    print(f"Ten times the data: {long / short:.1f} times the time, {large / small - 1:+.1%} memory")


def files(scratch: Path, rows: int) -> None:
    target, folder = tiny.build(scratch / "target", hidden_size=16, num_hidden_layers=1), scratch / "files"
    keys = {"method": "medusa", "data.max_new_tokens": 4, "data.features": "cached", "train.steps": 1}
    seconds, peak = run_on_prompts(folder, target, rows, 12, keys)
    training = Corpus(folder / "run" / "corpus").training
    print(f"{len(training):,} rows of {sum(training.lengths):,} tokens: {seconds:.0f} s, peak memory {peak:,.0f} MB")
    parts = {"Answers": "cache/*/*/answers/*", "Features": "cache/*/*/features/*", "Corpus": "run/corpus/*"}
    for name, pattern in (parts | {"In all": "**/*"}).items():
        print(f"{name}: {usage(folder, pattern)}")


def resume(scratch: Path, tokens: int) -> None:
    """The data is real text that is surveyed and hashed, but the corpus is random tokens that nothing had to write."""
    rows, length, letters = tokens // (TURNS * TURN_TOKENS), TURNS * TURN_TOKENS, random.Random(0)
    with (data := scratch / "rows.jsonl").open("w") as lines:
        for _ in range(rows):
            messages = [letters.randbytes(TURN_TOKENS * CHARACTERS_PER_TOKEN // 4).hex() for _ in range(2 * TURNS)]
            lines.write(json.dumps({"messages": messages}) + "\n")
    name = tiny.build(scratch / "target", max_position_embeddings=2 * length)
    keys = {"target": name, "out": str(scratch / "run"), "data.sources": str(data), "data.features": "online"}
    recipe = Recipe.load(None, keys | {"train.checkpoint_minutes": 1e-9})  # so a checkpoint marks each step

    target, folder, draws = load_target(name), RunFolder(recipe), np.random.default_rng(0)
    survey = survey_data(recipe, ChatFormat(target.tokenizer), target.lm.context_length)
    mask = np.arange(length) % TURN_TOKENS >= TURN_TOKENS // 2
    training, validation = (
        ((draws.integers(2, tiny.VOCABULARY, length, np.int32), mask) for _ in range(count)) for count in (rows, 1)
    )
    with folder.claimed({"target": target.identity.fingerprint, "data": survey.content}, {}):
        folder.save_corpus(training, validation, skipped={})
        folder.save_test_prompts(survey.held_out.test)

    started = time.perf_counter()
    Corpus(folder.corpus).training.token_counts(tiny.VOCABULARY)
    print(f"Corpus of {rows * length:,} tokens: {usage(folder.corpus, '*')}")
    print(f"Opening it, with checksums and token counts: {time.perf_counter() - started:.1f} s")
    print(f"Data: {usage(scratch, data.name)}; {rows:,} rows, estimated at {survey.rows:,} without the held-out ones")
    seconds_to_a_step(recipe, folder)
    print(f"Resuming, to the end of the first step: {seconds_to_a_step(recipe, folder):.1f} s")


def seconds_to_a_step(recipe: Recipe, folder: RunFolder) -> float:
    checkpoints = Checkpoints(folder.path / "checkpoints", recipe.train.keep_checkpoints)
    process, before = processes.Process(target=train_drafter, args=(recipe,)), max(checkpoints.steps(), default=0)
    started = time.perf_counter()
    process.start()
    while max(checkpoints.steps(), default=0) == before:
        if not process.is_alive():
            sys.exit("The run ended before it took a step.")
        time.sleep(0.02)
    seconds = time.perf_counter() - started
    process.kill()
    process.join()
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("figure", nargs="?", choices=["growth", "files", "resume"], default="growth")
    parser.add_argument("--rows", type=int)
    parser.add_argument("--tokens", type=int, default=100_000_000)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        os.environ["DRAFTSMITH_CACHE"] = str(Path(name) / "cache")
        if given.figure == "growth":
            growth(Path(name), given.rows or 1000)
        elif given.figure == "files":
            files(Path(name), given.rows or 100_000)
        else:
            resume(Path(name), given.tokens)


if __name__ == "__main__":
    main()
