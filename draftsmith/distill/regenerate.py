"""Rewriting a dataset's assistant turns with the target, locally or through a server."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

from draftsmith.data.chat.template import ChatOptions
from draftsmith.data.counts import Counts, listed
from draftsmith.data.limits import BrokenRow, TemplateRefusal, UnusableRow, why_unreadable
from draftsmith.data.records.messages import normalised, on_the_wire
from draftsmith.data.rows import CUT_OFF, Message, Row, is_cut_off
from draftsmith.data.source import Reader, Source
from draftsmith.decode.engine import Engine
from draftsmith.decode.sequence import Request, fits
from draftsmith.distill.endpoint import Endpoint, RowRefused
from draftsmith.distill.jobs import Job, run_jobs
from draftsmith.distill.journal import Journal
from draftsmith.distill.turns import turns_to_answer
from draftsmith.errors import DraftsmithError
from draftsmith.models.loading.target import load_target
from draftsmith.options.decoding import Sampling
from draftsmith.options.loading import Loading
from draftsmith.progress import log, progress_bar, warn

_NAMED_REFUSALS = 5
# These sampling settings are recorded beside the output.
_RECORDED = {"max_new_tokens", "temperature", "top_p", "top_k", "repetition_penalty", "seed", "stop"}


@dataclass(frozen=True)
class Rewritten:
    index: int
    row: Row
    refusal: str | None = None  # This says why the row could not be answered.
    answers: int = 0  # This counts the answers that were written. Only the last can be cut off.


@dataclass(frozen=True)
class Regeneration:
    source: Source
    target: str
    chat: ChatOptions
    sampling: Sampling
    loading: Loading
    batch_size: int  # With an endpoint, this is the number of requests in flight.
    endpoint: str | None = None

    def write(self, out: Path) -> None:
        reader = Reader(self.source.pinned())
        origin = {"target": self.target, "source": _content_digest(reader), "rows": reader.rows}
        chat = self.chat.model_dump(exclude=None if self.chat.image_args else {"image_args"})  # as earlier releases did
        settings = {"chat": chat, "sampling": self.sampling.model_dump(include=_RECORDED)}
        journal = Journal(out, origin | settings)
        total = reader.rows
        if skipped := reader.describe_skipped():
            warn(skipped)
        journal.check()
        if journal.complete:
            log(f"{out} is already complete.")
            return

        with journal.opened(), progress_bar("Regenerating") as show:
            rows = ((index, self._with_traffic(row)) for index, row in enumerate(reader) if index not in journal)
            counts = Counts()
            for done in self._remotely(rows, self.endpoint) if self.endpoint else self._locally(rows):
                if done.refusal is None:
                    journal.add(done.index, done.row.to_json(with_category=True))
                    counts += Counts(answers=done.answers, cut_off=int(is_cut_off(done.row.messages[-1])))
                else:
                    counts.skip(done.refusal)
                    if counts.skipped.total() <= _NAMED_REFUSALS:
                        warn(f"Leaving out {done.row.origin}: {done.refusal.rstrip('.')}.")
                show(len(journal) / total, f"{len(journal):,} of {total:,} rows")
            if not len(journal):
                raise DraftsmithError(f"No row could be answered ({listed(counts.skipped)}).")
            journal.finish(total)
        log(f"Wrote {len(journal):,} of {total:,} rows to {out}.")
        counts.report("Raise --max-new-tokens.")
        if counts.skipped:
            warn(f"{total - len(journal):,} rows were left out. The same command asks for them again.")

    def _with_traffic(self, row: Row) -> Row:
        """Add the system prompt and the tools to the row. They go into the output, since the answers depend on them."""
        messages = tuple(self.chat.with_system_prompt(row.messages))
        return replace(row, messages=messages, tools=row.tools or tuple(self.chat.tools))

    def _locally(self, rows: Iterable[tuple[int, Row]]) -> Iterator[Rewritten]:
        target = load_target(self.target, self.loading)
        chat = target.chat(self.chat, target.context_length)
        sampling = Sampling.resolve(self.sampling.model_dump(exclude_unset=True), target.generation_config)

        def rewrite(index: int, row: Row) -> Job[Rewritten]:
            history: list[Message] = []
            for _ in turns_to_answer(row.messages, history):
                try:
                    prompt = chat.row_prompt(row, history)
                except TemplateRefusal as refusal:
                    return Rewritten(index, row, refusal.reason)
                if reason := why_unreadable(prompt, target.lm.vocab_size):
                    return Rewritten(index, row, reason)
                if not fits(prompt, target):
                    return Rewritten(index, row, "its tokens fill the target's context")
                reader = chat.responses.reader(prompt, row.tools)
                generation = yield Request(prompt, sampling.for_sequence(index), spells_special=reader.parses)
                if generation.error:
                    return Rewritten(index, row, generation.error)
                ending = CUT_OFF if generation.finish_reason == "length" else {}
                history.append(reader.finish(generation.transcript.text) | ending)
            return _rewritten(index, row, history)

        return run_jobs(Engine(target, slots=self.batch_size), (rewrite(*numbered_row) for numbered_row in rows))

    def _remotely(self, rows: Iterable[tuple[int, Row]], url: str) -> Iterator[Rewritten]:
        endpoint = Endpoint(url, self.target, self.chat, self.batch_size)

        def rewrite(index: int, row: Row) -> Rewritten:
            history: list[Message] = []
            try:
                for _ in turns_to_answer(row.messages, history):
                    sent, sampling = list(map(on_the_wire, history)), self.sampling.for_sequence(index)
                    history += normalised([endpoint.answer(sent, row.tools, row.template_args, sampling)])
            except (RowRefused, BrokenRow, UnusableRow) as reason:
                return Rewritten(index, row, str(reason))
            return _rewritten(index, row, history)

        pending = iter(rows)
        running: set[Future[Rewritten]] = set()
        with ThreadPoolExecutor(self.batch_size) as pool, closing(endpoint):
            while running := running | {
                pool.submit(rewrite, *numbered_row) for numbered_row in islice(pending, self.batch_size - len(running))
            }:
                finished, running = wait(running, return_when=FIRST_COMPLETED)
                yield from (future.result() for future in sorted(finished, key=lambda f: f.exception() is not None))


def _content_digest(reader: Reader) -> str:
    """Hash the source in one pass, which also finds any broken row before time is spent on answers."""
    content = hashlib.sha256()
    for row in reader:
        if not row.messages:
            raise DraftsmithError(
                f"{row.origin} is text or token ids, with no turns to rewrite. Give conversations or prompts."
            )
        content.update(json.dumps(row.to_json(with_category=True)).encode())
    return content.hexdigest()


def _rewritten(index: int, row: Row, history: list[Message]) -> Rewritten:
    kept = set(map(id, row.messages))
    answers = sum(id(message) not in kept for message in history)
    return Rewritten(index, replace(row, messages=tuple(history)), answers=answers)
