"""Which turns of a conversation the target rewrites."""

from collections.abc import Iterator, Sequence

from draftsmith.data.rows import Message


def turns_to_answer(messages: Sequence[Message], history: list[Message]) -> Iterator[None]:
    """Copy `messages` into `history`, pausing wherever the caller must append the target's answer.

    The old answers are dropped, with two exceptions: a greeting before the first question, and a tool call whose
    result follows, which a new answer would leave without a cause.
    """
    roles = [message["role"] for message in messages] + ["end", "end"]
    first_question = roles.index("user")
    for index, message in enumerate(messages):
        if message["role"] == "assistant" and index > first_question and roles[index + 1] != "tool":
            continue
        history.append(message)
        if message["role"] in ("user", "tool"):
            following = next(at for at in range(index + 1, len(roles)) if roles[at] != "assistant")
            if roles[following] != "tool":
                yield
