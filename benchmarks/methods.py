"""Every method, trained on the same self-written data for the same time, and measured on the same prompts.

    python -m benchmarks.methods --data spec-bench-half.jsonl --out runs/methods --also runs/eagle3

The second table is τ against training tokens: the default method on less data for less time, and the runs named by
--also. What the output folder already holds is not done again, so timing can wait for a quiet machine.
"""

import argparse
import json
import shutil
import time
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.common import (
    SMALL_TARGET,
    accepted_length,
    arguments,
    logged_steps,
    prompt_rows,
    record_answers,
    shown,
    speed,
)
from benchmarks.tables import print_table
from draftsmith import Recipe, train_drafter
from draftsmith.data.chat.format import ChatFormat
from draftsmith.decode.engine import Engine
from draftsmith.decode.model_pair import load_pair
from draftsmith.distill.store import Store
from draftsmith.distill.teacher import LocalTeacher
from draftsmith.evaluate.cases import Cases
from draftsmith.evaluate.replay import Recording, Replayer
from draftsmith.evaluate.trial import PLAIN, Trial
from draftsmith.heads import METHODS
from draftsmith.heads.base import choose_taps
from draftsmith.models.loading.target import Target, load_target
from draftsmith.options.decoding import Sampling, Speculation
from draftsmith.options.loading import Loading
from draftsmith.pipeline.planning.defaults import choose_defaults, with_defaults
from draftsmith.pipeline.run.fitting import train_on_corpus
from draftsmith.pipeline.run.folder import RunFolder
from draftsmith.pipeline.run.targets import teaching_defaults, teaching_loading
from draftsmith.train.batches.corpus import Corpus
from draftsmith.train.distributed.ranks import Ranks
from draftsmith.train.trainee import Trainee

DRAFTS = {
    "chain of 4": Speculation(num_speculative_tokens=4),
    "tree of 7": Speculation(tree_size=7, lookup=False),
    "tree of 15 with lookup": Speculation(tree_size=15),
}
SMALLER = 16, 4
FOR_ANY_TARGET = [method for method in METHODS if method != "native-mtp"]


def trained(given: argparse.Namespace, target: Target, method: str, part: int = 1) -> Path:
    """A run with 1/`part` of the rows and the time. Priming and validation count toward that time."""
    keys = {"target": given.target, "loading.device": given.device, "data.max_new_tokens": given.max_new_tokens}
    keys |= {"data.rows": given.rows // part, "data.test_prompts": 1}
    written = given.out / f"data-{given.rows // part}"
    if not (written / "corpus").exists():
        train_drafter(Recipe.load(None, keys | {"out": str(written), "train.steps": 0, "drafter.prime": False}))
    recipe = Recipe.load(
        None, keys | {"out": str(given.out / f"{method}-{part}"), "method": method, "train.epochs": 99}
    )
    recipe = with_defaults(recipe, choose_defaults(recipe, target, 1, None) | teaching_defaults(recipe, None, None))
    if not (folder := RunFolder(recipe)).published:
        # The features were cached in the dtype that the target teaches in.
        store = Store(LocalTeacher(load_target(given.target, teaching_loading(recipe, target.loading))))
        with folder.claimed({}, {}):
            shutil.copytree(written / "corpus", folder.corpus, dirs_exist_ok=True)
            train_on_corpus(recipe, store, folder, Ranks(), time.monotonic() + given.minutes * 60 / part)
    return folder.path


def figures(run: Path, target: Target, recordings: Callable[[], list[Recording]], kept: Path) -> dict[str, Any]:
    if not kept.exists():
        found: dict[str, Any] = {}
        for name, speculation in DRAFTS.items():
            drafter = load_pair(target, str(run), speculation, target.loading).drafter
            lengths = accepted_length(Replayer(target, drafter, speculation, 48).replay(recordings()))
            found |= {name: shown(lengths), f"resampled {name}": lengths.tolist()}
        weights = Trainee(Recipe.load(run / "recipe.yaml"), target).trained().values()
        steps = logged_steps(run)
        found["parameters"] = f"{sum(weight.numel() for weight in weights) / 1e6:.1f}M"
        found["training tokens/s"] = f"{len(steps) / sum(1 / step['tokens_per_second'] for step in steps):,.0f}"
        found["answer tokens"] = f"{sum(Corpus(run / 'corpus').training.supervised):,}"
        found["trained on"] = f"{sum(step['supervised_tokens'] for step in steps):,}"
        kept.write_text(json.dumps(found))
    return json.loads(kept.read_text())


def main() -> None:
    parser = arguments(__doc__, limit=48)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--target", default=SMALL_TARGET)
    parser.add_argument("--rows", type=int, default=320)
    parser.add_argument("--minutes", type=float, default=3, help="of training, for each method")
    parser.add_argument("--timed", type=int, default=12, help="prompts for the speedup; 0 leaves it out")
    parser.add_argument("--also", type=Path, nargs="*", default=[])
    parser.add_argument("--methods", nargs="+", help="Only these, each compared with the first on the same prompts.")
    given = parser.parse_args()
    target = load_target(given.target, Loading(device=given.device))
    chat, sampling = ChatFormat(target.tokenizer), Sampling(max_new_tokens=given.max_new_tokens)

    @cache
    def recordings() -> list[Recording]:
        return record_answers(given, target, chat, choose_taps(target, None), 24)

    default = Recipe.model_fields["method"].default
    runs = {method: trained(given, target, method) for method in given.methods or FOR_ANY_TARGET}
    sized = (
        []
        if given.methods
        else [*(trained(given, target, default, part) for part in SMALLER), runs[default], *given.also]
    )
    found = {run: figures(run, target, recordings, given.out / f"{run.name}.json") for run in (*runs.values(), *sized)}

    speedups = dict.fromkeys(runs, "")
    if given.timed:
        engines = {
            name: load_pair(target, str(run), Speculation(), target.loading).engine(1) for name, run in runs.items()
        }
        trial = Trial({PLAIN: Engine(target), **engines})
        trial.run(Cases(target, chat, prompt_rows(given, chat, given.timed), sampling, turns=1), 1)
        speedups = {name: shown(speed(trial.answers[name]) / speed(trial.answers[PLAIN])) for name in runs}

    columns = [*DRAFTS, "parameters", "training tokens/s"]
    print_table(
        ["method", *columns, "speedup"],
        [[name, *map(found[run].get, columns), speedups[name]] for name, run in runs.items()],
    )
    if given.methods:
        first, *others = ([np.array(found[run][f"resampled {name}"]) for name in DRAFTS] for run in runs.values())
        changes = ([shown(ours - theirs, "+.3f") for ours, theirs in zip(each, first, strict=True)] for each in others)
        print_table(
            [f"against {given.methods[0]}", *DRAFTS],
            [[name, *row] for name, row in zip(given.methods[1:], changes, strict=True)],
        )
        return
    columns = ["answer tokens", "trained on", *DRAFTS]
    print_table(columns, [list(map(found[run].get, columns)) for run in sized])


if __name__ == "__main__":
    main()
