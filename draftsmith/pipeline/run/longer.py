"""Continuing a finished run, when its command is repeated with more `minutes`.

The extra minutes are a separate run in a subfolder, which starts from a copy of the drafter. The new drafter replaces
the old one only if it is better, and until then the finished run's files do not change.
"""

import shutil
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from draftsmith.distill.served.teacher import SIGNATURE
from draftsmith.evaluate.comparison import compare, taps_of
from draftsmith.evaluate.results import Evaluation
from draftsmith.files import atomic, remove
from draftsmith.formats.folder import CONFIG, HELD_OUT, RUN, DrafterFolder
from draftsmith.heads import HEADS
from draftsmith.models.loading.target import Target
from draftsmith.pipeline.comparing import load_both
from draftsmith.pipeline.evaluation import evaluation_sampling, own_rows
from draftsmith.pipeline.run.choosing import with_method
from draftsmith.pipeline.run.folder import FREE_KEYS, RunFolder
from draftsmith.pipeline.teachers import teacher_for
from draftsmith.report.page import write_report
from draftsmith.train.recipe import Recipe

FURTHER, EARLIER = "continuation", "earlier"
_SHARE = 0.93  # Training gets this share of the extra minutes. The rest is for comparing the two drafters.
_KEPT = "data.", "train.depth_weights", "max_context"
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
    if folder.logs():  # Logs that have grown would hold out other prompts, and these would be trained on.
        keys["data.test_source"] = {"path": str(_copy_of(folder.path, earlier) / HELD_OUT)}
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
    pairs = load_both(target, [DrafterFolder.open(str(folder)) for folder in folders], target.loading)
    rows, sampling = own_rows(str(folders[0]), None, None), evaluation_sampling(pairs[0], {})
    with closing(teacher_for(recipe, target, taps_of(pairs))) as teacher:
        found = compare(pairs, teacher, rows, sampling, turns=1)
    return {
        "length": found.length,
        "prompts": found.prompts,
        "before": found.a,
        "after": found.b,
        "interval": found.interval,
    }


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
