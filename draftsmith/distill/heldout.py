"""Prompts that training never sees. They are identified by content, so a duplicate row cannot leak one."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import count

from draftsmith.data.chat.format import ChatFormat
from draftsmith.data.counts import Counts, listed
from draftsmith.data.limits import TemplateRefusal, why_unreadable
from draftsmith.data.rows import Row
from draftsmith.decode.sequence import fits
from draftsmith.distill.generator import DataGenerator
from draftsmith.distill.jobs import Job, run_jobs
from draftsmith.distill.turns import asked_first
from draftsmith.errors import DraftsmithError

_LARGEST_SHARE = 0.2
_ATTEMPTS = 8


@dataclass(frozen=True)
class HeldOut:
    validation: list[Row]  # These are scored during training.
    test: list[Row]  # These are measured once, at the end.

    def with_test(self, rows: list[Row]) -> "HeldOut":
        """Measure on these rows instead. Those that were set aside for it serve for validation."""
        return HeldOut(self.validation + self.test, rows)

    def keys(self, chat: ChatFormat) -> frozenset[str]:
        return frozenset(chat.prompt_key(row) for row in (*self.validation, *self.test))


def split_rows(
    rows: Iterable[Row], validation: int, test: int, chat: ChatFormat, max_length: int, vocab_size: int | None = None
) -> HeldOut:
    """Hold out the prompts with the lowest digests.

    That chooses the same prompts whatever the order of the rows, and mostly the same ones as the data grows.
    """
    wanted = validation + test
    enough = round(wanted / _LARGEST_SHARE)
    lowest: dict[str, Row] = {}
    bound = "g"  # This sorts after every hexadecimal digest.
    refusals = Counts()

    def is_usable(row: Row) -> bool:
        try:
            prompt = asked_first(chat, row)
        except TemplateRefusal as refusal:
            refusals.skip(refusal.reason)
            return False
        if reason := why_unreadable(prompt, vocab_size):
            refusals.skip(reason)
        return not reason and len(prompt) < max_length

    for row in rows:
        if (key := chat.prompt_key(row)) < bound and key not in lowest and is_usable(row):
            lowest[key] = row
            if len(lowest) > enough:
                del lowest[bound := max(lowest)]
    if len(lowest) < 3:
        raise DraftsmithError(
            f"The data has {len(lowest)} distinct prompts that fit in data.max_length and the target's context, and "
            "training, validation and measuring need one each. Add rows, or leave out --data."
            + (f" Skipped: {listed(refusals.skipped)}." if refusals.skipped else "")
        )
    held = [lowest[key] for key in sorted(lowest)][: max(2, round(len(lowest) * _LARGEST_SHARE))]
    cut = min(max(1, len(held) * validation // wanted), len(held) - 1)
    return HeldOut(held[:cut], held[cut:])


def invent_rows(generator: DataGenerator, purpose: str, wanted: int, batch_size: int) -> list[Row]:
    """Make the target write distinct prompts. Each `purpose` gets its own random draws."""

    def numbered(index: int) -> Job[tuple[int, Row | None]]:
        return index, (yield from generator.invent(purpose, index))

    def can_be_asked(row: Row) -> bool:
        """A text can take more tokens than it was written in, and a server's context may be short."""
        try:
            return fits(asked_first(generator.chat, row), generator.target)
        except TemplateRefusal as refusal:
            generator.counts.skip(refusal.reason)
            return False

    writer, indices = generator.store.teacher.writer(min(batch_size, wanted)), count()
    rows: dict[str, Row] = {}
    for _ in range(_ATTEMPTS):
        written = dict(run_jobs(writer, [numbered(next(indices)) for _ in range(wanted - len(rows))]))
        for index in sorted(written):
            if (row := written[index]) and can_be_asked(row):
                rows.setdefault(row.content_key(), row)
    if len(rows) < min(wanted, 2):
        reasons = listed(generator.counts.skipped) or "they are all the same"
        raise DraftsmithError(f"The target writes no usable prompts ({reasons}). Give it some with --data.")
    return list(rows.values())
