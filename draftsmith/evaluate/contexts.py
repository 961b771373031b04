"""Acceptance by context: the same questions, asked after more and more unrelated earlier turns."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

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
from draftsmith.evaluate.trial import decode_until
from draftsmith.options.decoding import Sampling
from draftsmith.progress import log

PROMPTS, ANSWER_TOKENS = 16, 96
_SHARES = 0, 1, 1 / 4, 1 / 16  # of the room for earlier turns, in the order of their importance
_TOKENS_AT_ONCE = 131_072  # whose features are in memory
_FEWEST_EARLIER_TOKENS = 256
_TOO_LATE = "the run had too little time left. `draftsmith eval --max-context` takes the time for it"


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
        """Yield the answers in groups that fit in memory. They end early if the deadline passes."""
        turns, length = first_turns(self.chat, self.turns, earlier_tokens)
        cases = Cases(self.writer.target, self.chat, [after(turns, row) for row in rows], sampling, turns=1)
        while group := cases.take(max(1, _TOKENS_AT_ONCE // max(1, length))):
            requests = [replace(case.request, keep_features=True) for case in group]
            written = decode_until(self.writer, requests, deadline)
            if not all(answer.finish_reason for answer in written):
                return
            yield [Recording.of(answer, self.writer.taps) for answer in written]


def by_context(
    pair: ModelPair,
    teacher: Teacher,
    rows: Sequence[Row],
    sampling: Sampling,
    max_context: int,
    deadline: float | None = None,
    cache: str | None = None,
) -> dict[str, Any]:
    """Return the part of the results that has the drafter's chain at several contexts, up to `max_context`."""
    target, drafter, chat = teacher.target, pair.drafter, pair.chat
    assert drafter is not None
    context = min(max_context, target.context_length or max_context)
    answer_tokens = min(sampling.max_new_tokens, ANSWER_TOKENS, context // 8)
    sampling = sampling.model_copy(update={"max_new_tokens": answer_tokens})
    asked = [row for row in rows if row.messages]
    lengths = (
        {case.row: len(case.request.prompt) for case in Cases(target, chat, asked, sampling, 1).pending}
        if asked
        else {}
    )
    kept = [at for at in lengths if lengths[at] <= context // 2][:PROMPTS]
    points: list[dict[str, Any]] = []
    found = {"max_context": max_context, "length": chain_length(drafter), "points": points, "not_measured": None}
    if not (teacher.is_remote or target.lm.has_layers):
        return found | {"not_measured": "that takes the target's hidden states. Give --endpoint a served teacher"}
    if not kept:
        return found | {"not_measured": "no held-out prompt is a question that leaves room for earlier turns"}
    if deadline and time.monotonic() >= deadline:
        return found | {"not_measured": _TOO_LATE}

    log(f"Measuring acceptance at contexts of up to {context:,} tokens.")
    room = context - answer_tokens - max(map(lengths.__getitem__, kept)) - 1
    store = Store(teacher, cache, keeps_features=False)
    conversation = Conversation.written(store, chat, sampling, drafter.taps, room, deadline=deadline)
    replayer = Replayer(target, drafter, greedy_chain(chain_length(drafter)), PROMPTS)
    for share in (share for share in _SHARES if share in (0, 1) or share * room >= _FEWEST_EARLIER_TOKENS):
        groups = conversation.answers([asked[at] for at in kept], int(share * room), sampling, deadline)
        if len(answers := [answer for group in groups for answer in replayer.replay(group)]) < len(kept):
            found["not_measured"] = _TOO_LATE if len(points) < 2 else None
            break
        points.append(_point(answers))
    points.sort(key=lambda point: point["prompt_tokens"])
    if not found["not_measured"] and first_turns(chat, conversation.turns, room)[1] < room / 2:
        found["not_measured"] = "the target wrote too few earlier turns"
    if context < max_context and not found["not_measured"]:
        found["not_measured"] = f"the target's context holds only {context:,}"
    return found


def _point(answers: Sequence[Generation]) -> dict[str, Any]:
    counted = [answer for answer in answers if not loops(answer)] or answers
    summary = figures(range(len(counted)), counted, None)
    return {
        "prompt_tokens": round(fmean(len(answer.request.prompt) for answer in counted)),
        "prompts": len(counted),
        "mean_accepted_length": summary["mean_accepted_length"],
        "interval": summary["intervals"]["mean_accepted_length"],
    }
