"""Unrelated earlier turns, which put a prompt deep into a long conversation."""

import time
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import replace
from itertools import count, takewhile

from draftsmith.data.chat.format import ChatFormat
from draftsmith.data.chat.turns import first_question
from draftsmith.data.rows import Message, Row
from draftsmith.distill.generator import DataGenerator
from draftsmith.distill.jobs import Job, run_jobs

_TOKENS_OF_A_TURN = 200  # This is a guess, which decides only how many turns are written at once.
_MOST_AT_ONCE = 64


def write_earlier_turns(generator: DataGenerator, tokens: int, deadline: float | None = None) -> list[Message]:
    """Have the target ask and answer questions, until they take `tokens` in a prompt or it writes no more.

    It also stops at the first answer that ends after the `deadline`.
    """
    chat, indices, turns = generator.chat, count(), list[Message]()

    def turn(index: int) -> Job[tuple[int, list[Message]]]:
        row = yield from generator.invent("earlier turns", index)
        if not (row and (examples := (yield from generator.answer(row)))):
            return index, []
        written, start = list(examples[0].tokens), examples[0].mask.index(True)
        # The weight marks the answer as context, so that the target does not write it again.
        return index, [*row.messages, chat.message(written[:start], written[start:]) | {"weight": 0}]

    writer = generator.store.teacher.writer(_MOST_AT_ONCE, generator.taps)

    def is_in_time(_: object = None) -> bool:
        return deadline is None or time.monotonic() < deadline

    while (missing := tokens - _length(chat, turns)) > 0 and is_in_time():
        jobs = [turn(next(indices)) for _ in range(min(_MOST_AT_ONCE, 2 + missing // _TOKENS_OF_A_TURN))]
        written = sorted(takewhile(is_in_time, run_jobs(writer, jobs)))
        if not (more := [message for _, pair in written for message in pair]):
            break
        turns += more
    for unfinished in writer.generations():
        writer.remove(unfinished)
    return turns


def first_turns(chat: ChatFormat, turns: Sequence[Message], tokens: int) -> tuple[Sequence[Message], int]:
    """Return as many of the turns as add at most `tokens` to a prompt, and the tokens that they add."""
    pairs = bisect_right(range(1, len(turns) // 2 + 1), tokens, key=lambda pairs: _length(chat, turns[: 2 * pairs]))
    return turns[: 2 * pairs], _length(chat, turns[: 2 * pairs])


def after(turns: Sequence[Message], row: Row) -> Row:
    """Return the row's first question, asked after these turns."""
    at = first_question(row.messages)
    return replace(row, messages=(*row.messages[:at], *turns, row.messages[at]))


def _length(chat: ChatFormat, turns: Sequence[Message]) -> int:
    question: Message = {"role": "user", "content": "?"}
    return len(chat.prompt([*turns, question])) - len(chat.prompt([question]))
