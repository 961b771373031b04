"""What a run will take, worked out before anything is spent."""

import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from draftsmith.data.chat.format import ChatFormat
from draftsmith.data.contents import estimate_records, file_digests
from draftsmith.data.limits import TemplateRefusal
from draftsmith.data.rows import Message, Row, images_in
from draftsmith.data.source import Reader, evenly_spaced, mix
from draftsmith.distill.heldout import HeldOut, split_rows
from draftsmith.distill.turns import turns_to_answer
from draftsmith.errors import DraftsmithError
from draftsmith.formats import FORMATS, NATIVE
from draftsmith.formats.design import Design
from draftsmith.formats.folder import DrafterFolder
from draftsmith.heads import HEADS
from draftsmith.models.loading.identity import digest
from draftsmith.models.loading.target import Target
from draftsmith.pipeline.planning.timing import Rates
from draftsmith.train.recipe import SELF_WRITTEN_ROWS, Data, Recipe

# Held-out prompts come from the first rows, so that a start takes seconds however much data there is.
_SURVEYED_ROWS, _SURVEYED_CHARACTERS = 100_000, 128 << 20
_SURVEYED_FOR_EACH_HELD_OUT = 10  # rows at least, however long they are
_TOKENIZED_ROWS, _TOKENIZED_CHARACTERS, _FEWEST_TOKENIZED = 200, 1 << 20, 8
_CHARACTERS_PER_TOKEN = 4
_SELF_WRITTEN_TOKENS = 80
_DISK_SHARE = 0.5  # of the free space, that features may take unasked


@dataclass(frozen=True)
class Survey:
    """A first look at the data."""

    held_out: HeldOut | None  # None where the target writes its own prompts
    rows: int | None  # to train on, estimated for long data; None if the clock or a stream of unknown length decides
    tokens_per_row: float  # at most, if the target writes the answers
    content: str | None = None  # a digest of all of the data's files
    available: int | None = None  # the data's own rows to train on
    logs: tuple[str, ...] = ()  # the paths of the sources that may grow or rotate, whose files the digest leaves out


def with_starting_method(recipe: Recipe) -> Recipe:
    """A recipe that leaves its method open takes that of the drafter in `init_from`."""
    if not (recipe.init_from and recipe.inherits_method):
        return recipe
    return recipe.with_keys({"method": DrafterFolder.open(recipe.init_from, recipe.loading.trust_remote_code).method})


def check_serving(recipe: Recipe, target: Target | None) -> str:
    """Refuse what the recipe's engine or format cannot run, and say which engines can."""
    options = (recipe.with_unset(for_engines(recipe, target)) if target else recipe).for_its_engine().options
    if recipe.init_from and recipe.method in HEADS:
        start = DrafterFolder.open(recipe.init_from)
        options = (
            type(options).parse(start.options, f"options in {start.name}") if start.method == recipe.method else options
        )
    design = Design(recipe.method, options, recipe.target_adapter is not None, target)
    for name in recipe.formats:
        design.require(name)
    return design.serving_note()


def for_engines(recipe: Recipe, target: Target) -> dict[str, Any]:
    """Return the keys that make a new head for this target servable, unless it is to be pushed for no engine."""
    is_unserved = recipe.formats and not any(FORMATS[name].engine or name == NATIVE for name in recipe.formats)
    if recipe.init_from or recipe.method not in HEADS or is_unserved:
        return {}
    return {f"drafter.{option}": value for option, value in HEADS[recipe.method].options_for_engines(target).items()}


def is_servable(recipe: Recipe, names: Sequence[str]) -> bool:
    """Whether all these formats can hold the recipe's drafter, as far as its options decide that."""
    design = Design(recipe.method, recipe.options, recipe.target_adapter is not None)
    return not any(map(design.obstacle, names))


def writes_beyond_the_data(recipe: Recipe) -> bool:
    """Whether self-written prompts go on once the data has run out, until `minutes` or `data.rows` end them."""
    return bool(recipe.data.top_up and (recipe.minutes or recipe.data.rows))


def check_sources(recipe: Recipe) -> None:
    """This is not a rule of the recipe itself, because a caller may still add a dataset to that."""
    if recipe.data.answers == "dataset" and not recipe.data.sources:
        raise DraftsmithError("data.answers: dataset needs data.sources. Name the data with --data.")
    if recipe.data.test_source and not recipe.data.sources:
        raise DraftsmithError("data.test_source needs data.sources. Name the data with --data.")


def survey_data(
    recipe: Recipe,
    chat: ChatFormat,
    context_length: int | None,
    vocab_size: int | None = None,
    logs: Sequence[str] | None = None,
) -> Survey:
    """`logs` are the sources that a resumed run took for logs when it began."""
    check_sources(recipe)
    data = recipe.data
    longest = min(data.max_length, context_length or data.max_length)
    if not data.sources:
        rows = data.rows or (None if recipe.minutes else SELF_WRITTEN_ROWS)
        return Survey(None, rows, min(longest, _SELF_WRITTEN_TOKENS + data.max_new_tokens))

    readers, count, ended = [Reader(source) for source in data.sources], 0, False
    sample: list[Row] = []
    fewest = _SURVEYED_FOR_EACH_HELD_OUT * (data.validation_prompts + data.test_prompts)

    def first_rows() -> Iterator[Row]:
        nonlocal count, ended
        characters = 0
        for count, row in enumerate(mix(readers, recipe.seed), start=1):
            if count <= (_TOKENIZED_ROWS if characters < _TOKENIZED_CHARACTERS else _FEWEST_TOKENIZED):
                sample.append(row)
            yield row
            characters += _characters(row)
            if count >= (_SURVEYED_ROWS if characters < _SURVEYED_CHARACTERS else min(fewest, _SURVEYED_ROWS)):
                return
        ended = True

    held_out = split_rows(
        first_rows(), data.validation_prompts, 1 if data.test_source else data.test_prompts, chat, longest, vocab_size
    )
    for reader in readers:
        reader.report()
    if data.test_source:
        held_out = held_out.with_test(evenly_spaced(Reader(data.test_source), data.test_prompts))
    logs = tuple([reader.source.path for reader in readers if reader.is_log] if logs is None else logs)

    total = count if ended else _estimate_rows(readers)
    available = total and max(total, count) - len(held_out.keys(chat))
    rows = min(filter(None, (available and round(available / (1 - data.self_written)), data.rows)), default=None)
    rows = data.rows if writes_beyond_the_data(recipe) else rows
    tokens = max(1, sum(_tokens(row, data, chat, longest) for row in sample) / len(sample))
    return Survey(held_out, rows, tokens, content_digest(recipe, logs), available, logs)


def content_digest(recipe: Recipe, logs: Sequence[str]) -> str:
    return digest([None if source.path in logs else file_digests(source) for source in recipe.data.sources])


def _characters(row: Row) -> int:
    texts = (message.get(key) or "" for message in row.messages for key in ("content", "reasoning_content"))
    images = sum(len(image.content) for image in images_in(row.messages))
    return sum(map(len, texts)) + images + len(row.text or "") + _CHARACTERS_PER_TOKEN * len(row.input_ids or ())


def _estimate_rows(readers: Sequence[Reader]) -> int | None:
    """Estimate the rows of the mix, which ends with the first source to run out, from the rows read so far."""
    rows_per_weight = []
    for reader in readers:
        if (records := estimate_records(reader.source)) is None:
            return None
        usable = reader.rows / (reader.rows + reader.skipped.total() + reader.selection.left_out) if reader.rows else 1
        rows_per_weight.append(records * usable / reader.source.weight)
    return round(min(rows_per_weight) * sum(reader.source.weight for reader in readers))


def _tokens(row: Row, data: Data, chat: ChatFormat, longest: int) -> int:
    """Count the tokens of the row's examples, if each answer that the target writes is as long as it may be."""
    if data.answers == "dataset":
        return sum(min(longest, len(example.tokens)) for example in chat.examples(row)[0])
    if not row.messages:
        return min(longest, len(chat.first_prompt(row)) + data.max_new_tokens)
    history: list[Message] = []
    lengths: list[int] = []  # of the conversation, after each answer
    for _ in turns_to_answer(row.messages, history):
        try:
            prompt = len(chat.row_prompt(row, history)) + len(lengths) * (data.max_new_tokens - 2)
        except TemplateRefusal:
            return 0
        if prompt >= longest and lengths:
            return longest if chat.keeps_history else sum(lengths)
        lengths.append(min(longest, prompt + data.max_new_tokens))
        history.append({"role": "assistant", "content": "."})  # two tokens, with its end
    return lengths[-1] if len(lengths) > 1 and chat.keeps_history else sum(lengths)


def expected_tokens(recipe: Recipe, survey: Survey, rates: Rates | None, ranks: int) -> int | None:
    limits = []
    if survey.rows is not None:
        limits.append(survey.rows * survey.tokens_per_row)
    if recipe.minutes and rates:
        limits.append(recipe.minutes * 60 * ranks / (1 / rates.write + 1 / rates.train))
    with_long_examples = 1 + (recipe.data.long_share if recipe.max_context else 0)
    return round(min(limits) * with_long_examples) if limits else None


def free_disk_bytes(folder: Path) -> int:
    folder = folder.absolute()
    return shutil.disk_usage(next(path for path in (folder, *folder.parents) if path.exists())).free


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
