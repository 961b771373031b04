"""Runs of format version 1: how they knew their data, and their corpus of JSON lines."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from draftsmith.data.rows import Example
from draftsmith.data.source import Reader, mix
from draftsmith.files import Damage, remove
from draftsmith.progress import warn
from draftsmith.train.batches.corpus import MANIFEST, Arrays, arrays_of, write_corpus
from draftsmith.train.batches.order import global_batches
from draftsmith.train.recipe import Recipe
from draftsmith.train.tracking.metrics import METRICS

_DIGESTED_ROWS = 100_000
_CHECKED_STEPS = 256
_TRAINING, _VALIDATION = "training.jsonl", "validation.jsonl"


def data_digest(recipe: Recipe) -> str:
    content = hashlib.sha256()
    for row in islice(mix([Reader(source) for source in recipe.data.sources], recipe.seed), _DIGESTED_ROWS):
        content.update(json.dumps(row.to_json()).encode())
    return content.hexdigest()


def migrate_corpus(folder: Path, recipe: Recipe, rows: int, trained: bool) -> None:
    """Rewrite it as shards, if it is of version 1. Its lines stay until the shards are whole.

    It has neither counts nor checksums. But a step's batch depends on how many examples there are and on their
    lengths, so the supervised tokens that the run logged show whether lines have gone. Fewer examples than `rows`
    are only a sign, since a skipped row leaves none, but reason enough to rebuild a corpus not yet `trained` on.
    """
    if not (folder / MANIFEST).exists() and any(folder.glob("*.jsonl")):
        training = _checked(folder / _TRAINING, recipe, rows, trained)
        write_corpus(folder, training, _read(folder / _VALIDATION))
        for name in _TRAINING, _VALIDATION:
            remove(folder / name)


def _checked(path: Path, recipe: Recipe, rows: int, trained: bool) -> Iterator[Arrays]:
    lengths, supervised = [], []
    for tokens, mask in _read(path):
        lengths.append(len(tokens))
        supervised.append(int(mask[1:].sum()))
        yield tokens, mask
    # A student's own answers have other lengths than the stored ones.
    logged = {} if recipe.train.on_policy else _logged_tokens(path.parents[1] / METRICS)
    batches = global_batches(lengths, recipe.train.batch_tokens, recipe.seed)
    for step, batch in enumerate(islice(batches, _CHECKED_STEPS), start=1):
        if step in logged and logged[step] != sum(supervised[at] for at in batch):
            raise Damage(f"{path} has {len(lengths):,} examples, which are not those that step {step} was drawn from")
    if len(lengths) < rows:
        doubt = f"{path} has {len(lengths):,} examples for {rows:,} rows"
        if not trained:
            raise Damage(doubt)
        warn(f"{doubt}. Unless the others were skipped or were duplicates, it is cut off.")


def _read(path: Path) -> Iterator[Arrays]:
    number = 0
    try:
        with path.open("rb") as lines:
            for number, line in enumerate(lines, start=1):  # noqa: B007
                tokens, mask = arrays_of(Example.from_json(json.loads(line)))
                if tokens.shape != mask.shape or tokens.min() < 0:
                    raise ValueError
                yield tokens, mask
    except OSError as error:
        raise Damage(f"Could not read {path}: {error.strerror}") from None
    except (ValueError, KeyError, TypeError, OverflowError):
        raise Damage(f"{path} is cut off or damaged at line {number:,}") from None
    if not number:
        raise Damage(f"{path} is empty")


def _logged_tokens(path: Path) -> dict[int, int]:
    logged = {}
    with suppress(OSError, ValueError), path.open("rb") as lines:  # a kill may have cut the last line short
        for line in map(json.loads, islice(lines, 2 * _CHECKED_STEPS + 1)):
            if "supervised_tokens" in line:
                logged[line["step"]] = line["supervised_tokens"]
    return logged
