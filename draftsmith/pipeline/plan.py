"""What a run will take, worked out before anything is spent."""

import hashlib
import json
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from draftsmith.data.chat import ChatFormat
from draftsmith.data.rows import Row
from draftsmith.data.source import Reader, mix
from draftsmith.distill.heldout import HeldOut, split_rows
from draftsmith.errors import DraftsmithError
from draftsmith.formats.folder import DrafterFolder
from draftsmith.formats.support import Design
from draftsmith.heads import HEADS
from draftsmith.hub.launch import check_place
from draftsmith.models.loading import Target
from draftsmith.pipeline.timing import Rates
from draftsmith.progress import warn
from draftsmith.train.recipe import SELF_WRITTEN_ROWS, Recipe
from draftsmith.train.trainee import Trainee

# Held-out prompts come from this many rows, so that a streamed dataset is not read whole before the work starts.
_SURVEYED_ROWS = 100_000
_TOKENIZED_ROWS = 200
_SELF_WRITTEN_TOKENS = 80
_DISK_SHARE = 0.5  # of the free space, that features may take unasked


@dataclass(frozen=True)
class Survey:
    """A first look at the data."""

    held_out: HeldOut | None  # None where the target writes its own prompts
    rows: int | None  # to train on; None if the clock or a long stream decides
    tokens_per_row: float  # at most, if the target writes the answers
    content: str | None = None  # a digest of the rows


def check_serving(recipe: Recipe, target: Target | None) -> str:
    """Refuse what the recipe's engine or format cannot run, and say which engines can."""
    options = recipe.options
    if recipe.init_from and recipe.method in HEADS:
        start = DrafterFolder.open(recipe.init_from)
        options = (
            type(options).parse(start.options, f"options in {start.name}") if start.method == recipe.method else options
        )
    design = Design(recipe.method, options, recipe.target_adapter is not None, target)
    if recipe.engine:
        design.require(recipe.engine)
    if recipe.push:
        design.require(recipe.push.format)
        check_place(recipe.push.format, recipe.method, recipe.push.repo)
    return design.serving_note()


def training_rows(recipe: Recipe) -> Iterator[Row]:
    return mix([Reader(source) for source in recipe.data.sources], recipe.seed)


def survey_data(recipe: Recipe, chat: ChatFormat, context_length: int | None) -> Survey:
    data = recipe.data
    longest = min(data.max_length, context_length or data.max_length)
    if not data.sources:
        rows = data.rows or (None if recipe.minutes else SELF_WRITTEN_ROWS)
        return Survey(None, rows, min(longest, _SELF_WRITTEN_TOKENS + data.max_new_tokens))

    readers, count = [Reader(source) for source in data.sources], 0
    sample: list[Row] = []
    content = hashlib.sha256()

    def counted() -> Iterator[Row]:
        nonlocal count
        for count, row in enumerate(islice(mix(readers, recipe.seed), _SURVEYED_ROWS), start=1):
            if count <= _TOKENIZED_ROWS:
                sample.append(row)
            content.update(json.dumps(row.to_json()).encode())
            yield row

    held_out = split_rows(counted(), data.validation_prompts, data.test_prompts, chat, longest)
    for reader in readers:
        if skipped := reader.describe_skipped():
            warn(f"{reader.source.path}: {skipped}")

    def tokens(row: Row) -> int:
        if data.answers == "dataset":
            return sum(min(longest, len(example.tokens)) for example in chat.examples(row))
        turns = max(1, sum(message["role"] == "user" for message in row.messages))
        exchange = len(chat.first_prompt(row)) + data.max_new_tokens
        return sum(min(longest, exchange * turn) for turn in range(1, turns + 1))

    available = count - len(held_out.keys(chat)) if count < _SURVEYED_ROWS else None
    rows = min(filter(None, (available, data.rows)), default=None)
    return Survey(held_out, rows, sum(map(tokens, sample)) / len(sample), content.hexdigest())


def expected_tokens(recipe: Recipe, survey: Survey, rates: Rates | None, ranks: int) -> int | None:
    limits = []
    if survey.rows is not None:
        limits.append(survey.rows * survey.tokens_per_row)
    if recipe.minutes and rates:
        limits.append(recipe.minutes * 60 * ranks / (1 / rates.write + 1 / rates.train))
    return round(min(limits)) if limits else None


def feature_bytes(trainee: Trainee) -> int:
    """Of one token."""
    lm = trainee.target.lm
    return lm.width * (1 + len(trainee.drafter.taps)) * lm.dtype.itemsize


def free_bytes(folder: Path) -> int:
    folder = folder.absolute()
    return shutil.disk_usage(next(each for each in (folder, *folder.parents) if each.exists())).free


def caches_features(recipe: Recipe, needed: int | None, free: int) -> bool:
    """Features go to the disk if they are known to fit, and are otherwise computed at every step."""
    if recipe.data.features == "auto":
        # A student's own sequences never come again, so their features would only fill the disk.
        return needed is not None and needed <= free * _DISK_SHARE and not recipe.train.on_policy
    if recipe.data.features == "cached" and needed is not None and needed > free:
        raise DraftsmithError(
            f"Cached features may take {size(needed)}, and the cache's disk has {size(free)} free. Set "
            "data.features=online, or data.cache_dir to a larger disk."
        )
    return recipe.data.features == "cached"


def size(count: float) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:,.1f} MB"
