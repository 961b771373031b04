"""Writing a run's training data, with the rows shared out among the ranks."""

import math
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, count, islice, repeat
from typing import Any

from draftsmith.data.counts import Counts, listed, skipped_rows
from draftsmith.data.rows import Example, Row
from draftsmith.data.source import Reader, mix, skipped_in_reading
from draftsmith.distill.generator import DataGenerator
from draftsmith.distill.heldout import HeldOut
from draftsmith.distill.jobs import Job, run_jobs
from draftsmith.distill.long_examples import joined, to_join
from draftsmith.distill.teacher import Writer
from draftsmith.errors import DraftsmithError
from draftsmith.files import Damage
from draftsmith.pipeline.planning.budget import TimeBudget, rate_so_far
from draftsmith.pipeline.planning.plan import Survey, writes_beyond_the_data
from draftsmith.pipeline.run.folder import RunFolder
from draftsmith.pipeline.run.parts import Merged, write_part
from draftsmith.progress import progress_bar
from draftsmith.timesheet import spent_on
from draftsmith.train.batches.corpus import Arrays, Shard
from draftsmith.train.distributed.ranks import Ranks
from draftsmith.train.recipe import Recipe

_FEWEST_ROWS = 4

Written = tuple[int, list[Example]]  # This is a row's index, which is negative for validation, and its examples.


@dataclass
class CorpusWriter:
    """Writes the corpus. Row i goes to replica i modulo the number of replicas.

    A replica is a copy of the target on one or more ranks. Rank 0 decides where the rows end, and records that in the
    run's folder. The replicas run no collective until everything is written, so a slow one never holds up the others.
    """

    recipe: Recipe
    generator: DataGenerator
    survey: Survey
    held_out: HeldOut
    folder: RunFolder
    ranks: Ranks
    budget: TimeBudget | None
    known_rows: int = 0  # In a continuation, the drafter has already trained on this many rows.

    def __post_init__(self) -> None:
        self.excluded = self.held_out.keys(self.generator.chat)
        self.tokens = self.known_tokens = 0
        self.began = time.monotonic()
        self.inventing = 0  # This counts the rows whose prompt is being written and whose answer is still to come.
        self.readers = [Reader(source) for source in self.recipe.data.sources]
        self.own_rows = 0  # This counts the rows taken from the user's data.
        self.lost: dict[int, str] = {}  # This maps a row's index to the reason why it gave no example.
        self._counted = self.generator.counts.skipped.copy()

    @spent_on("writing data")
    def write(self) -> None:
        """Write the corpus and the test prompts into the run's folder."""
        # The corpus exists already if only the test prompts were lost.
        if not self.ranks.from_main(self.folder.has_corpus):
            # Every rank of a replica reports the same part.
            parts = dict(self.ranks.gather(self.generator.target.lm.lead(self._write_part)))
            counts = sum((counts for counts, _ in parts.values()), Counts())
            lost = {index: reason for _, reasons in parts.values() for index, reason in reasons.items()}
            self.ranks.on_main(lambda: self._merge(list(parts), counts, lost))
        self.ranks.on_main(lambda: self.folder.save_test_prompts(self.held_out.test))

    def _write_part(self) -> tuple[Shard, tuple[Counts, dict[int, str]]]:
        part = write_part(self.folder.parts / f"{self.ranks.replica}.arrow", self._written_rows())
        self.generator.store.seal()
        return part, (self.generator.counts, self.lost)

    def _written_rows(self) -> Iterator[Written]:
        writer = self.generator.store.teacher.writer(self.recipe.data.batch_size, self.generator.taps)
        began, replicas = self.began, self.ranks.replicas
        with progress_bar("Writing") as show:
            for done, (index, examples) in enumerate(run_jobs(writer, self._jobs(writer)), start=1):
                yield index, examples
                self.tokens += (tokens := sum(len(example.tokens) for example in examples))
                self.known_tokens += tokens * (0 <= index < self.known_rows)
                share = done * replicas / (self.survey.rows or float("inf"))
                if self.budget and self.budget.writing_ends > began:
                    share = max(share, (time.monotonic() - began) / (self.budget.writing_ends - began))
                show(share, f"{self.tokens * replicas:,} tokens")

    def _merge(self, parts: list[Shard], counts: Counts, lost: dict[int, str]) -> None:
        try:
            merged = Merged(self.folder.parts, parts, self.folder.rows() or 0)
        except Damage as damage:
            raise DraftsmithError(f"{damage.problem}. Run the same command again to rebuild it.") from None
        if not merged.usable:
            raise DraftsmithError(
                f"There is no token to train on ({listed(counts.skipped) or 'no rows'}). Check the data with "
                "`draftsmith inspect`, raise data.max_length, or let the target write the answers."
            )
        copied = self.recipe.data.answers == "dataset"
        counts.report(f"{'Regenerate them with a larger' if copied else 'Raise'} data.max_new_tokens.")
        training = chain(merged.training(), self._long_examples(merged))
        self.folder.save_corpus(training, merged.validation(), self._skipped(lost))

    def _long_examples(self, merged: Merged) -> Iterator[Arrays]:
        if self.recipe.max_context:
            generator = self.generator
            context = min(self.recipe.max_context, generator.max_length, generator.target.context_length or 2**31)
            short = merged.training(to_join(merged.lengths, context, self.recipe.data.long_share))
            yield from joined(short, generator.chat, generator.target.eos_ids, context)

    def _skipped(self, lost: dict[int, str]) -> dict[str, Any]:
        """Count the skipped rows, ignoring any that a replica took beyond the row at which the run ends."""
        rows = self.folder.rows() or 0
        reasons = Counter(reason for index, reason in sorted(lost.items()) if index < rows)
        return skipped_in_reading(self.readers) | skipped_rows("training", self.own_rows, reasons)

    def _jobs(self, writer: Writer) -> Iterator[Job[Written]]:
        replica, replicas = self.ranks.replica, self.ranks.replicas
        for index, held in islice(zip(count(-1, -1), self.held_out.validation), replica, None, replicas):
            yield self._job(index, held)

        rows: Iterator[Row | None] = repeat(None)
        if self.recipe.data.sources:
            rows = (
                row
                for row in mix(self.readers, self.recipe.seed)
                if self.generator.chat.prompt_key(row) not in self.excluded
            )
            rows = _with_blanks(rows, self.recipe.data.self_written, writes_beyond_the_data(self.recipe))
        limit = self.recipe.data.rows if self.recipe.data.sources else self.survey.rows
        taken, settled = 0, self.folder.rows()
        for index, row in enumerate(islice(rows, limit)):
            if index % replicas == replica:
                if not self.ranks.is_main:
                    settled = self.folder.rows()
                if self._is_enough(index, writer) if settled is None else index >= settled:
                    break
                yield self._job(index, row)
            taken = index + 1
            self.own_rows += row is not None and (settled is None or index < settled)
        if self.ranks.is_main and settled is None:
            self.folder.settle_rows(taken)

    def _is_enough(self, rows: int, writer: Writer) -> bool:
        if not (self.budget and self.ranks.is_main and rows >= _FEWEST_ROWS):
            return False
        data = self.recipe.data
        lengths = [generation.remaining for generation in writer.generations()]
        unwritten = sum(lengths) + self.inventing * data.max_new_tokens
        ready = self.generator.store.keeps_features and data.answers == "target"
        # Known rows do not count, or a short continuation would stop before it reached any new row.
        new = self.tokens - self.known_tokens + unwritten
        # The rate is ignored until the first batch is full, because the few tokens written by then say little about it.
        # A server shows no token of an unfinished answer, so there a whole batch must have finished too.
        unknown = writer.slots * self.ranks.replicas * (2 if self.generator.store.teacher.is_remote else 1)
        written = self.tokens + sum(len(generation.tokens) for generation in writer.generations())
        rate = rate_so_far(written, unwritten, time.monotonic() - self.began) if rows > unknown else math.inf
        return self.budget.has_enough(new, unwritten, max(lengths, default=0), ready, rate)

    def _job(self, index: int, row: Row | None) -> Job[Written]:
        examples = yield from self._examples(index, row)
        # A job ends as soon as it skips anything, so every skip counted since the previous job ended belongs to this
        # one.
        skipped = self.generator.counts.skipped
        own, self._counted = skipped - self._counted, skipped.copy()
        if row is not None and index >= 0 and not examples:
            self.lost[index] = next(iter(own), "no answer")
        return index, examples

    def _examples(self, index: int, row: Row | None) -> Job[list[Example]]:
        if invented := row is None:
            self.inventing += 1
            row = yield from self.generator.invent("training", index)
            self.inventing -= 1
            if row is None or row.content_key() in self.excluded:
                return []
        assert row is not None
        # Acceptance is a property of the target's own answers, so validation never uses the dataset's.
        if self.recipe.data.answers == "dataset" and index >= 0 and not invented:
            return self.generator.copy(row)
        return (yield from self.generator.answer(row, keeps_calls=index >= 0))


def _with_blanks(rows: Iterator[Row | None], share: float, endless: bool) -> Iterator[Row | None]:
    """Mix None into the rows, so that it makes up `share` of them at every point.

    Each None stands for a prompt that the target writes itself.
    """
    blanks = 0
    for taken, row in enumerate(rows, start=1):
        yield row
        while blanks + 1 <= share * (taken + blanks + 1):
            blanks += 1
            yield None
    if endless:
        yield from repeat(None)
