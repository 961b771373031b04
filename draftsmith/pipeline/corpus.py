"""Writing a run's training data, with the rows shared out among the ranks."""

import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count, islice, repeat

from draftsmith.data.rows import Row
from draftsmith.decode.engine import Engine
from draftsmith.distill.author import Author
from draftsmith.distill.heldout import HeldOut
from draftsmith.distill.jobs import Job, run_jobs
from draftsmith.distill.store import Entry
from draftsmith.errors import DraftsmithError
from draftsmith.pipeline.folder import RunFolder
from draftsmith.pipeline.plan import Survey, training_rows
from draftsmith.pipeline.timing import Budget
from draftsmith.progress import progress_bar, warn
from draftsmith.train.ranks import Ranks
from draftsmith.train.recipe import Recipe

_FEWEST_ROWS = 4


@dataclass
class CorpusWriter:
    """Row i goes to rank i mod the world size. Rank 0 decides where the rows end, and says so in the run's folder.

    No collective runs until all is written, so ranks of different speeds never hold each other up.
    """

    recipe: Recipe
    author: Author
    survey: Survey
    held_out: HeldOut
    folder: RunFolder
    ranks: Ranks
    budget: Budget | None

    def __post_init__(self) -> None:
        self.engine = Engine(self.author.target, slots=self.recipe.data.batch_size, taps=self.author.taps)
        self.excluded = self.held_out.keys(self.author.chat)
        self.tokens = 0
        self.inventing = 0  # rows whose prompt is being written, and whose answer is still to come

    def write(self) -> None:
        """Leave the corpus and the test prompts in the run's folder."""
        # Validation rows take the negative indices.
        written: dict[int, list[Entry]] = {}
        began = time.monotonic()
        with progress_bar("Writing") as show:
            for index, entries in run_jobs(self.engine, self._jobs()):
                written[index] = entries
                self.tokens += sum(entry.tokens for entry in entries)
                share = len(written) * self.ranks.size / (self.survey.rows or float("inf"))
                if self.budget and self.budget.writing_ends > began:
                    share = max(share, (time.monotonic() - began) / (self.budget.writing_ends - began))
                show(share, f"{self.tokens * self.ranks.size:,} tokens")

        skipped: Counter[str] = Counter()
        for entries_by_index, reasons in self.ranks.gather((written, self.author.skipped)):
            written |= entries_by_index
            skipped += reasons
        if self.ranks.is_main:
            self._save(written, skipped)
        self.ranks.gather(None)

    def _save(self, written: dict[int, list[Entry]], skipped: Counter[str]) -> None:
        rows, load = self.folder.rows() or 0, self.author.store.load
        training = {entry.key: entry for index in sorted(written) if 0 <= index < rows for entry in written[index]}
        validation = [entry for index in sorted(written) if index < 0 for entry in written[index]]
        reasons = "; ".join(f"{reason}: {number:,}" for reason, number in skipped.items())
        if not training or not validation:
            raise DraftsmithError(
                f"There is no token to train on ({reasons or 'no rows'}). Check the data with `draftsmith inspect`, "
                "raise data.max_length, or let the target write the answers."
            )
        if skipped:
            warn(f"Skipped {skipped.total():,} ({reasons}).")
        self.folder.save_data(map(load, training.values()), map(load, validation), self.held_out.test)

    def _jobs(self) -> Iterator[Job[tuple[int, list[Entry]]]]:
        rank, ranks = self.ranks.rank, self.ranks.size
        for index, held in islice(zip(count(-1, -1), self.held_out.validation), rank, None, ranks):
            yield self._job(index, held)

        rows: Iterator[Row | None] = repeat(None)
        if self.recipe.data.sources:
            rows = (row for row in training_rows(self.recipe) if self.author.chat.prompt_key(row) not in self.excluded)
        limit = self.recipe.data.rows if self.recipe.data.sources else self.survey.rows
        taken, settled = 0, self.folder.rows()
        for index, row in enumerate(islice(rows, limit)):
            if index % ranks == rank:
                if not self.ranks.is_main:
                    settled = self.folder.rows()
                if self._is_enough(index) if settled is None else index >= settled:
                    break
                yield self._job(index, row)
            taken = index + 1
        if self.ranks.is_main and settled is None:
            self.folder.settle_rows(taken)

    def _is_enough(self, rows: int) -> bool:
        if not (self.budget and self.ranks.is_main and rows >= _FEWEST_ROWS):
            return False
        data = self.recipe.data
        lengths = [generation.remaining for generation in self.engine.generations()]
        unwritten = sum(lengths) + self.inventing * data.max_new_tokens
        ready = self.author.store.keeps_features and data.answers == "target"
        return self.budget.has_enough(self.tokens + unwritten, unwritten, max(lengths, default=0), ready)

    def _job(self, index: int, row: Row | None) -> Job[tuple[int, list[Entry]]]:
        if row is None:
            self.inventing += 1
            row = yield from self.author.invent("training", index)
            self.inventing -= 1
            if row is None or row.content_key() in self.excluded:
                return index, []
        # Acceptance is a property of the target's own answers, so validation never uses the dataset's.
        if self.recipe.data.answers == "dataset" and index >= 0:
            return index, self.author.copy(row)
        return index, (yield from self.author.answer(row))
