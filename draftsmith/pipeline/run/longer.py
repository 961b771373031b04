"""Continuing a finished run, when its command is repeated with more `minutes`.

The extra minutes are a separate run in a subfolder, which starts from a copy of the drafter. The new drafter replaces
the old one only if it is better, and until then the finished run's files do not change.
"""

import shutil
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from draftsmith.decode.model_pair import load_pair
from draftsmith.distill.served.teacher import SIGNATURE
from draftsmith.evaluate.cases import Cases
from draftsmith.evaluate.figures import bootstrap, interval, ratio
from draftsmith.evaluate.replay import Replayer, chain_length, greedy_chain, record
from draftsmith.evaluate.results import Evaluation
from draftsmith.files import atomic, remove
from draftsmith.formats.folder import CONFIG, RUN
from draftsmith.heads import HEADS
from draftsmith.models.loading.target import Target
from draftsmith.options.decoding import Speculation
from draftsmith.pipeline.evaluation import evaluation_sampling, own_rows
from draftsmith.pipeline.run.choosing import with_method
from draftsmith.pipeline.run.folder import FREE_KEYS, RunFolder
from draftsmith.pipeline.teachers import teacher_for
from draftsmith.report.page import write_report
from draftsmith.train.recipe import Recipe

FURTHER, EARLIER = "continuation", "earlier"
_BATCH = 32
_SHARE = 0.93  # Training gets this share of the extra minutes. The rest is for comparing the two drafters.
_KEPT = "data.", "train.depth_weights"
_BULKY = "checkpoints", "corpus"


def further_recipe(folder: RunFolder, earlier: float) -> Recipe:
    """Return the continuation's recipe.

    It keeps the run's choices about data, so the same prompts are held out and their answers are already cached.
    """
    recipe, stored = folder.recipe, folder.stored_defaults()
    kept = {key: value for key, value in stored.items() if key.startswith(_KEPT) and key not in FREE_KEYS}
    method = stored.get("method", recipe.method)
    keys: dict[str, Any] = {"minutes": _SHARE * ((recipe.minutes or 0) - earlier), "push": None}
    keys |= {"out": str(folder.path / FURTHER), "init_from": str(_copy_of(folder.path, earlier))}
    return (
        with_method(recipe, method)
        .with_unset(kept)
        .with_keys(keys | ({"drafter.prime": False} if method in HEADS else {}))
    )


def keep_a_copy(folder: Path, earlier: float) -> None:
    if not (copy := _copy_of(folder, earlier)).exists():
        with atomic(copy) as partial:
            ignored = shutil.ignore_patterns(".*", RUN, SIGNATURE, FURTHER, EARLIER, *_BULKY)
            shutil.copytree(folder, partial, ignore=ignored, copy_function=shutil.copyfile)


def settle(target: Target, folder: RunFolder, further: RunFolder, earlier: float) -> Evaluation:
    """Keep the better of the two drafters.

    If the process is killed before the folder's record is updated, the next attempt does all of this again.
    """
    change = _compare(
        target, folder.recipe.with_unset(folder.stored_defaults()), _copy_of(folder.path, earlier), further.path
    )
    change |= {"minutes": [earlier, folder.recipe.minutes], "replaced": change["after"] > change["before"]}
    results = Evaluation.load(further.path if change["replaced"] else _copy_of(folder.path, earlier))
    if change["replaced"]:
        _copy_in(further.path, folder.path)
    methods = (Evaluation.load(_copy_of(folder.path, earlier)).training or {}).get("methods")
    training: Any = {**(results.training or {}), "methods": methods, "continued": change}
    results = replace(results, drafter=str(folder.path), training=training)
    write_report(folder.path, results)
    results.save(folder.path)
    folder.extend(further if change["replaced"] else None)
    remove(further.path)
    if not change["replaced"]:
        remove(_copy_of(folder.path, earlier))
    return results


def _copy_of(folder: Path, minutes: float) -> Path:
    return folder.absolute() / EARLIER / f"{minutes:g}-minutes"


def _compare(target: Target, recipe: Recipe, *folders: Path) -> dict[str, Any]:
    """Compare two drafters as chains without lookup, on the same answers to the held-out prompts."""
    pairs = [load_pair(target, str(folder), Speculation(), target.loading) for folder in folders]
    drafters, rows = [pair.drafter for pair in pairs if pair.drafter], own_rows(str(folders[0]), None, None)
    with closing(teacher_for(recipe, target, drafters[0].taps)) as teacher:
        cases = Cases(teacher.target, pairs[0].chat, rows, evaluation_sampling(pairs[0], {}), turns=1).pending
        recordings = record(teacher, [case.request for case in cases], drafters[0].taps, _BATCH)
    target = teacher.target
    length = chain_length(drafters[0])
    answers = (Replayer(target, drafter, greedy_chain(length), _BATCH).replay(recordings) for drafter in drafters)
    before, after = ([(answer.stats.tokens, answer.stats.rounds) for answer in replayed] for replayed in answers)
    resampled = [ratio(*bootstrap(range(len(cases)), pairs)) for pairs in (before, after)]
    means = {name: float(ratio(*np.sum(pairs, axis=0))) for name, pairs in {"before": before, "after": after}.items()}
    return {"length": length, "prompts": len(cases), **means, "interval": interval(resampled[1] - resampled[0])}


def _copy_in(source: Path, destination: Path) -> None:
    """Copy a drafter over another. Both have the same shape, so the folder holds a whole drafter at every moment."""
    for entry in sorted(source.iterdir(), key=lambda entry: entry.name == CONFIG):
        if entry.name != RUN and not entry.name.startswith("."):
            with atomic(destination / entry.name) as partial:
                if entry.is_dir():
                    shutil.copytree(entry, partial)
                    remove(destination / entry.name)
                else:
                    shutil.copyfile(entry, partial)
