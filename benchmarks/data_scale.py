"""Peak memory and time of a whole run at some amount of data, and at ten times as much.

    python -m benchmarks.data_scale --rows 1000

The target is a tiny random model, so that whatever grows with the data is not hidden behind a model's weights. Each
run has a process and an empty cache of its own. Its time leaves out Python's imports.
"""

import argparse
import multiprocessing
import random
import resource
import string
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from draftsmith import Recipe, train_drafter
from tests import tiny


def run(recipe: Recipe) -> tuple[float, float]:
    started = time.perf_counter()
    train_drafter(recipe)
    unit = 1 if sys.platform == "darwin" else 1024
    return time.perf_counter() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, default=1000)
    smallest = parser.parse_args().rows

    measured = []
    with tempfile.TemporaryDirectory() as scratch:
        target = tiny.build(Path(scratch) / "target", hidden_size=128, num_hidden_layers=1)
        for rows in smallest, 10 * smallest:
            folder, letters = Path(scratch) / str(rows), random.Random(0)
            prompts = [{"prompt": "".join(letters.choices(string.ascii_letters, k=48))} for _ in range(rows + 32)]
            data = {"sources": tiny.write_rows(folder.with_suffix(".jsonl"), prompts), "max_new_tokens": 16}
            data["cache_dir"] = str(folder / "cache")
            recipe = Recipe.load(None, {"target": target, "out": str(folder / "run"), "data": data, "train.epochs": 1})
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                seconds, peak = pool.submit(run, recipe).result()
            cached = sum(file.stat().st_size for file in folder.glob("cache/**/*.*")) / 1e6
            print(f"{rows:,} rows: {seconds:.1f} s, peak memory {peak:,.0f} MB, cache {cached:,.0f} MB", flush=True)
            measured.append((seconds, peak))
    (short, small), (long, large) = measured
    print(f"Ten times the data: {long / short:.1f} times the time, {large / small - 1:+.1%} memory")


if __name__ == "__main__":
    main()
