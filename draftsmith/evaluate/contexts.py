"""Acceptance by context: the same questions, asked after more and more unrelated earlier turns."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from statistics import fmean

from draftsmith.data.chat.format import ChatFormat
from draftsmith.data.rows import Message, Row
from draftsmith.decode.model_pair import ModelPair
from draftsmith.decode.sequence import Generation
from draftsmith.distill.earlier_turns import after, first_turns, write_earlier_turns
from draftsmith.distill.generator import DataGenerator
from draftsmith.distill.store import Store
from draftsmith.distill.teacher import Teacher, Writer
from draftsmith.evaluate.cases import Cases
from draftsmith.evaluate.figures import figures, loops
from draftsmith.evaluate.replay import Recording, Replayer, chain_length, greedy_chain
from draftsmith.evaluate.result_parts import ByContext, ContextPoint
from draftsmith.evaluate.trial import decode_until, is_replayable
from draftsmith.options.decoding import Sampling
from draftsmith.progress import log

PROMPTS, ANSWER_TOKENS = 16, 96
_BETWEEN = 1 / 4, 1 / 16  # These shares of the longest earlier turns are measured too, if there is time.
_LONGEST_SHARE, _SHORTEST_ANSWER = 0.75, 24  # of the time for the longest context, and of an answer that it cuts
_TOKENS_AT_ONCE = 131_072  # whose features are in memory
_FEWEST_EARLIER_TOKENS = 256
_TOO_LATE = "the run had too little time left. `draftsmith eval --max-context` takes the time for it"


class _NotMeasured(Exception):
    """Its message says why."""


@dataclass(frozen=True)
class Conversation:
    """Earlier turns, with a writer whose prefix cache holds them once they have been read."""

    writer: Writer
    chat: ChatFormat
    turns: Sequence[Message]

    @classmethod
    def written(
        cls,
        store: Store,
        chat: ChatFormat,
        sampling: Sampling,
        taps: Sequence[int],
        tokens: int,
        slots: int = PROMPTS,
        deadline: float | None = None,
    ) -> "Conversation":
        """The turns take about `tokens`, and are written as the answers that follow them will be."""
        answering = Sampling(temperature=sampling.temperature, max_new_tokens=min(256, max(8, tokens // 8)), seed=0)
        generator = DataGenerator(store, chat, answering, max(64, tokens // 2), steered=True)
        turns = write_earlier_turns(generator, tokens, deadline)
        return cls(store.teacher.writer(slots, taps), chat, turns)

    def answers(
        self, rows: Sequence[Row], earlier_tokens: int, sampling: Sampling, deadline: float | None = None
    ) -> Iterator[list[Recording]]:
        """Yield the answers in groups that fit in memory. At the deadline, the running ones are cut short."""
        turns, length = first_turns(self.chat, self.turns, earlier_tokens)
        cases = Cases(self.writer.target, self.chat, [after(turns, row) for row in rows], sampling, turns=1)
        while group := cases.take(max(1, _TOKENS_AT_ONCE // max(1, length))):
            requests = [replace(case.request, keep_features=True) for case in group]
            written = decode_until(self.writer, requests, deadline, _SHORTEST_ANSWER)
            yield [Recording.of(answer, self.writer.taps) for answer in takewhile(is_replayable, written)]
            if _is_past(deadline):
                return


def by_context(
    pair: ModelPair,
    teacher: Teacher,
    rows: Sequence[Row],
    sampling: Sampling,
    max_context: int,
    deadline: float | None = None,
    cache: str | None = None,
) -> ByContext:
    """Return the part of the results that has the drafter's chain at several contexts, up to `max_context`."""
    assert pair.drafter is not None
    context, points, reason = min(max_context, teacher.target.context_length or max_context), [], None
    try:
        points = _points(pair, Store(teacher, cache, keeps_features=False), rows, sampling, context, deadline)
        reason = f"the target's context holds only {context:,}" if context < max_context else None
    except _NotMeasured as cause:
        reason = str(cause)
    return {"max_context": max_context, "length": chain_length(pair.drafter), "points": points, "not_measured": reason}


def _points(
    pair: ModelPair, store: Store, rows: Sequence[Row], sampling: Sampling, context: int, deadline: float | None
) -> list[ContextPoint]:
    target, drafter, chat = store.target, pair.drafter, pair.chat
    assert drafter is not None
    if not (store.teacher.is_remote or target.lm.has_layers):
        raise _NotMeasured("that takes the target's hidden states. Give --endpoint a served teacher")
    sampling = sampling.model_copy(update={"max_new_tokens": min(sampling.max_new_tokens, ANSWER_TOKENS, context // 8)})
    questions = [row for row in rows if row.messages]
    cases = Cases(target, chat, questions, sampling, turns=1).pending if questions else []
    if not (cases := [case for case in cases if len(case.request.prompt) <= context // 2][:PROMPTS]):
        raise _NotMeasured("no held-out prompt is a question that leaves room for earlier turns")
    if _is_past(deadline):
        raise _NotMeasured(_TOO_LATE)

    log(f"Measuring acceptance at contexts of up to {context:,} tokens.")
    room = context - sampling.max_new_tokens - max(len(case.request.prompt) for case in cases) - 1
    conversation = Conversation.written(store, chat, sampling, drafter.taps, room, deadline=deadline)
    if _is_past(deadline) or first_turns(chat, conversation.turns, room)[1] < room / 2:
        raise _NotMeasured(_TOO_LATE if _is_past(deadline) else "the target wrote too few earlier turns")
    replayer = Replayer(target, drafter, greedy_chain(chain_length(drafter)), PROMPTS)

    def replayed(earlier: float, until: float | None = None) -> list[Generation]:
        groups = conversation.answers([questions[case.row] for case in cases], int(earlier), sampling, until)
        return [answer for group in groups for answer in replayer.replay(group)]

    # The longest context goes first. If time cuts its answers short, the other contexts get as few and as short ones.
    if not (longest := replayed(room, deadline and deadline - (1 - _LONGEST_SHARE) * (deadline - time.monotonic()))):
        raise _NotMeasured(_TOO_LATE)
    cases = cases[: len(longest)]
    sampling = sampling.model_copy(
        update={"max_new_tokens": max(answer.request.sampling.max_new_tokens for answer in longest)}
    )
    points = [_point(longest), _point(replayed(0))]
    for share in _BETWEEN:
        if share * room >= _FEWEST_EARLIER_TOKENS and not _is_past(deadline):
            points.append(_point(replayed(share * room)))
    return sorted(points, key=lambda point: point["prompt_tokens"])


def _is_past(deadline: float | None) -> bool:
    return deadline is not None and time.monotonic() >= deadline


def _point(answers: Sequence[Generation]) -> ContextPoint:
    counted = [answer for answer in answers if not loops(answer)] or answers
    summary = figures(range(len(counted)), counted, None)
    return {
        "prompt_tokens": round(fmean(len(answer.request.prompt) for answer in counted)),
        "prompts": len(counted),
        "mean_accepted_length": summary["mean_accepted_length"],
        "interval": summary["intervals"]["mean_accepted_length"],
    }
