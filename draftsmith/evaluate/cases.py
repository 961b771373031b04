"""Rows as requests to decode. A later turn follows the target's own answers to the earlier ones."""

from collections.abc import Generator, Sequence
from dataclasses import dataclass
from itertools import islice

from draftsmith.data.chat.format import ChatFormat
from draftsmith.data.counts import Counts, listed, skipped_rows
from draftsmith.data.limits import TemplateRefusal, why_unreadable
from draftsmith.data.rows import Message, Row
from draftsmith.decode.sequence import Request, fits, remaining_context
from draftsmith.distill.turns import turns_to_answer
from draftsmith.errors import DraftsmithError
from draftsmith.models.loading.target import Target
from draftsmith.options.decoding import Sampling
from draftsmith.progress import warn

_SEEDS_BETWEEN_TURNS = 1_000_003


@dataclass(frozen=True)
class Case:
    row: int
    turn: int  # from 0
    category: str
    question: str
    request: Request


class Cases:
    """Hands out the cases in batches. A first turn that does not fit is named before anything is decoded."""

    def __init__(
        self, target: Target, chat: ChatFormat, rows: Sequence[Row], sampling: Sampling, turns: int | None
    ) -> None:
        self.target, self.chat, self.sampling, self.turns = target, chat, sampling, turns
        self._conversations = [self._conversation(index, row) for index, row in enumerate(rows)]
        self._refused = Counts()
        self.pending = [case for conversation in self._conversations for case in islice(conversation, 1)]
        if not self.pending:
            raise DraftsmithError(f"No prompt can be measured ({listed(self._refused.skipped)}). Give other data.")
        self.skipped = skipped_rows("measuring", len(rows), self._refused.skipped)
        if self._refused.skipped:
            warn(f"Skipped {self._refused.skipped.total():,} ({listed(self._refused.skipped)}).")

    def take(self, count: int) -> list[Case]:
        taken, self.pending = self.pending[:count], self.pending[count:]
        return taken

    def answered(self, cases: Sequence[Case], answers: Sequence[list[int]]) -> None:
        """The turns that follow these come next, so a run that is cut short holds whole conversations."""
        following = []
        for case, answer in zip(cases, answers, strict=True):
            try:
                following.append(self._conversations[case.row].send(answer))
            except StopIteration:
                continue
        self.pending[:0] = following

    def _conversation(self, index: int, row: Row) -> Generator[Case, list[int], None]:
        history: list[Message] = []
        for turn, _ in enumerate(islice(turns_to_answer(row.messages, history), self.turns) if row.messages else [0]):
            try:
                prompt = self.chat.row_prompt(row, history) if row.messages else self.chat.first_prompt(row)
                reason = why_unreadable(prompt, self.target.lm.vocab_size)
            except TemplateRefusal as refusal:
                reason = refusal.reason
            if reason:
                self._refused.skip(reason)
                if turn:
                    warn(f"{row.origin}: turn {turn + 1} and those after it are left out: {reason}.")
                return
            if turn and not fits(prompt, self.target):
                warn(f"{row.origin}: turn {turn + 1} and those after it do not fit the context, and are left out.")
                return
            try:
                remaining_context(prompt, self.target)
            except DraftsmithError as error:
                raise DraftsmithError(f"{row.origin}: {error}") from None
            question = history[-1]["content"] if history else self.target.tokenizer.decode(prompt)
            request = Request(prompt, self.sampling.for_sequence(index + turn * _SEEDS_BETWEEN_TURNS))
            answer = yield Case(index, turn, row.category or "uncategorised", question, request)
            history.append(self.chat.message(prompt, answer, row.tools))
