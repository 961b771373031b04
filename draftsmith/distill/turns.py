"""Choosing which turns of a conversation the target rewrites."""

from collections.abc import Iterator, Sequence

from draftsmith.data.chat.format import ChatFormat
from draftsmith.data.rows import Message, Row, is_cut_off


def turns_to_answer(messages: Sequence[Message], history: list[Message]) -> Iterator[None]:
    """Copy `messages` into `history`, pausing wherever the caller must append the target's answer.

    The old answers are dropped, except where what follows depends on them: a greeting before the first question, a tool
    call with its result, and an answer of weight 0 to which the user replies. The conversation ends early after a new
    answer that is cut off, or that calls a tool.
    """
    roles = [message["role"] for message in messages] + ["end", "end"]
    first_question = roles.index("user")

    def is_kept(index: int) -> bool:
        is_context = messages[index].get("weight") == 0 and roles[index + 1] == "user"
        return index < first_question or roles[index + 1] == "tool" or is_context

    for index, message in enumerate(messages):
        if message["role"] == "assistant" and not is_kept(index):
            continue
        history.append(message)
        if message["role"] in ("user", "tool"):
            following = next(at for at in range(index + 1, len(roles)) if roles[at] != "assistant")
            if roles[following] != "tool" and not (following > index + 1 and is_kept(following - 1)):
                yield
                if is_cut_off(history[-1]) or "tool_calls" in history[-1]:
                    return


def asked_first(chat: ChatFormat, row: Row) -> list[int]:
    """Return the prompt of the first answer that the target writes. It includes any tool calls that are kept."""
    history: list[Message] = []
    for _ in turns_to_answer(row.messages, history) if row.messages else ():
        return chat.row_prompt(row, history)
    return chat.first_prompt(row)
