"""Two drafters, replayed as chains on the same answers."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Literal

import numpy as np

from draftsmith.data.chat.format import ChatFormat
from draftsmith.data.chat.template import ChatOptions
from draftsmith.data.images.processor import Processor
from draftsmith.data.limits import TemplateRefusal
from draftsmith.data.rows import Row
from draftsmith.data.source import evenly_spaced
from draftsmith.decode.model_pair import ModelPair
from draftsmith.decode.sequence import Generation
from draftsmith.distill.teacher import Teacher, Writer
from draftsmith.distill.turns import asked_first
from draftsmith.errors import DraftsmithError
from draftsmith.evaluate.cases import Case, Cases
from draftsmith.evaluate.figures import loops
from draftsmith.evaluate.headline import chain_counts
from draftsmith.evaluate.measure import context_label, images_label
from draftsmith.evaluate.paired import counts_of, paired
from draftsmith.evaluate.prediction.cost_model import CostModel
from draftsmith.evaluate.prediction.deployment import Serving
from draftsmith.evaluate.prediction.engine_chain import UnknownCosts, engine_costs
from draftsmith.evaluate.replay import Replayer, chain_length, greedy_chain
from draftsmith.evaluate.result_parts import Paired
from draftsmith.evaluate.trial import PLAIN, Trial
from draftsmith.formats.folder import DrafterFolder
from draftsmith.formats.seen import prompts_of
from draftsmith.options.decoding import Sampling
from draftsmith.progress import warn

SIDES = "a", "b"
_BATCH = 32


class AllSeen(DraftsmithError):
    """Every prompt was in a drafter's training data."""


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """Drafter B against drafter A. The fields from `prompts` to `better` are those of `Paired`."""

    drafters: list[str]
    target: str
    length: int  # of both chains
    prompts: int
    a: float
    b: float
    difference: float
    interval: list[float] | None
    better: Literal["a", "b"] | None
    trained_on: int  # These prompts were left out, because either drafter had trained on them.
    looping: int  # These answers were left out too.
    by_category: dict[str, Paired]
    by_context_length: dict[str, Paired]
    by_images: dict[str, Paired]
    predicted_speedup: dict[str, Any] | None  # `a` and `b`, each with its best chain, and the `basis` of the costs

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


def taps_of(pairs: Sequence[ModelPair]) -> list[int]:
    return sorted({tap for pair in pairs if pair.drafter for tap in pair.drafter.taps})


def compare(
    pairs: Sequence[ModelPair],
    teacher: Teacher,
    rows: Sequence[Row],
    sampling: Sampling,
    serving: Serving | None = None,
    turns: int | None = None,
    deadline: float | None = None,
    limit: int | None = None,
) -> Comparison:
    """The answers are written in the first drafter's chat format. With `serving`, speedups are predicted too."""
    target, drafters = teacher.target, [pair.drafter for pair in pairs if pair.drafter]
    tests = [seen_by(pair.folder, target.tokenizer, target.processor) for pair in pairs if pair.folder]
    if not (candidates := [row for row in rows if not any(is_seen(row) for is_seen in tests)]):
        raise AllSeen("The drafters have trained on every one of these prompts. Give others with --data.")
    unseen, length = evenly_spaced(candidates, limit), min(map(chain_length, drafters))
    # Rows that open alike, such as the requests of one conversation, are one piece of evidence.
    openings = np.unique([row.content_key() for row in unseen], return_inverse=True)[1]
    slots = min(_BATCH, len(unseen))
    engines: dict[str, Writer] = {PLAIN: teacher.writer(slots, taps_of(pairs))}
    for side, drafter in zip(SIDES, drafters, strict=True):
        engines[side] = Replayer(target, drafter, greedy_chain(length), slots)
    (trial := Trial(engines)).run(Cases(target, pairs[0].chat, unseen, sampling, turns), slots, deadline)
    if not trial.cases:  # The deadline came before any answer.
        return compare(pairs, teacher, unseen[:1], sampling, serving, turns)
    cases, everything = trial.cases, range(len(trial.cases))
    kept = [at for at in everything if not loops(trial.answers[PLAIN][at])] or everything

    def on(indices: Sequence[int]) -> Paired:
        a, b = (counts_of([trial.answers[side][at] for at in indices]) for side in SIDES)
        return paired(a, b, [openings[cases[at].row] for at in indices])

    def grouped(key: Callable[[Case], str], order: Sequence[int]) -> dict[str, Paired]:
        labels = dict.fromkeys(key(cases[at]) for at in order)
        return {label: on([at for at in order if key(cases[at]) == label]) for label in labels}

    answers = [[trial.answers[side][at] for at in kept] for side in SIDES]
    return Comparison(
        drafters=[pair.folder.name for pair in pairs if pair.folder],
        target=target.identity.id,
        length=length,
        **on(kept),
        trained_on=len(rows) - len(candidates),
        looping=len(cases) - len(kept),
        by_category=grouped(lambda case: case.category, kept),
        by_context_length=grouped(context_label, sorted(kept, key=lambda at: len(cases[at].request.prompt))),
        by_images=grouped(images_label, kept),
        predicted_speedup=_speedups(pairs, answers, length, serving) if serving else None,
    )


def seen_by(folder: DrafterFolder, tokenizer: Any, processor: Processor | None) -> Callable[[Row], bool]:
    """Return a test of whether the drafter trained on a row's first prompt, rendered as it was for that training."""
    if not (recorded := prompts_of(folder)):
        warn(f"{folder.name} does not record its training prompts, so those cannot be left out.")
        return lambda _: False
    (is_known, days), options = recorded, folder.config.chat if folder.config else ChatOptions()
    chats = [ChatFormat(tokenizer, options, None, day, processor) for day in days]
    chats = chats or [ChatFormat(tokenizer, options, processor=processor)]

    def is_seen(row: Row) -> bool:
        try:
            return any(is_known(asked_first(chat, row)) for chat in chats)
        except TemplateRefusal:
            return False

    return is_seen


def _speedups(
    pairs: Sequence[ModelPair], answers: Sequence[Sequence[Generation]], length: int, serving: Serving
) -> dict[str, Any] | None:
    found: dict[str, Any] = {}
    for side, pair, own in zip(SIDES, pairs, answers, strict=True):
        longest = pair.drafter.max_depth if pair.drafter else None
        try:
            costs, found["basis"] = engine_costs(pair, serving, own, longest or length)
        except UnknownCosts as reason:
            warn(f"There is no predicted speedup. {reason}")
            return None
        model = CostModel.of(chain_counts(own, {}, length, longest), costs)
        found[side] = 1 / model.time_per_token(model.best_length())
    return found
