"""The text that a target would generate to produce a message. This is not always what its chat template prints."""

from collections import Counter
from collections.abc import Sequence
from typing import Protocol

from draftsmith.data.chat.template import ANSWER, PROBE, ChatTemplate
from draftsmith.data.limits import TemplateRefusal
from draftsmith.data.rows import Message, is_cut_off, shared_length

THINK, END_THINK = "<think>", "</think>"
_PARSED = "reasoning_content", "tool_calls"
_USUAL_CLOSING = f"\n{END_THINK}\n\n"


class Render(Protocol):
    def __call__(self, messages: Sequence[Message], *, ask: bool) -> str: ...


def answer_text(
    template: ChatTemplate, render: Render, context: Sequence[Message], asked: str, message: Message
) -> tuple[str, list[str]]:
    """Returns the text up to and including its stop token, and the names of the message's parts that it leaves out.

    `asked` is the rendered prompt for `context`.
    """
    opened, content = asked.rstrip().endswith(THINK), message["content"]
    unparsed = is_cut_off(message) and END_THINK not in content and message.keys().isdisjoint(_PARSED)
    if unparsed and (opened or content.lstrip().startswith(THINK)):  # It was cut off while still reasoning.
        return content.lstrip().removeprefix(THINK).lstrip() if opened else content, []
    thinks = content.lstrip().startswith(THINK) or END_THINK in str(template.tokenizer.chat_template)
    inline, said = _split_thought(message) if thinks else ("", content)
    if inline and template.thought_closing is not None:
        thought = inline.partition(END_THINK)[0].strip().removeprefix(THINK).strip()
        message, inline = message | {"content": said, "reasoning_content": thought}, ""
    thought = message.get("reasoning_content", "").strip()

    if (whole := render([*context, message], ask=False)).startswith(asked):
        text = whole[len(asked) :]
    else:
        text = _after_rewritten_prompt(template, render, context, message | {"content": said, "reasoning_content": ""})
    if opened and END_THINK not in text:  # The prompt opens reasoning that past turns omit.
        closing = template.thought_closing or _USUAL_CLOSING
        text = (inline.lstrip().removeprefix(THINK).lstrip() or thought + closing) + text.lstrip()
    elif inline and END_THINK not in text and not asked.rstrip().endswith(END_THINK):
        text = inline + text.lstrip()

    names = Counter(call["function"]["name"] for call in message.get("tool_calls", ()))
    if any(text.count(name) < count for name, count in names.items()):
        raise TemplateRefusal("the chat template leaves out a tool call")
    if said.strip() not in text and not names:
        raise TemplateRefusal("the chat template leaves out or changes an answer's text")
    parts = {
        "reasoning": thought or inline.strip().removeprefix(THINK).lstrip(),
        "text beside a tool call": said.strip(),
    }
    dropped = [name for name, part in parts.items() if part not in text]
    text = _through_stop(template, text, bool(names))
    if not is_cut_off(message):
        return text, dropped
    text, last = text.removesuffix(template.call_stop if names else template.stop), said.strip() or thought
    return text if names else "".join(text.rpartition(last)[:2]) if last else "", dropped


def _split_thought(message: Message) -> tuple[str, str]:
    """Split the content into any inline reasoning, with its tags and the space after them, and the rest."""
    content = message["content"]
    said = content.partition(END_THINK)[2].lstrip()
    if END_THINK not in content or message.get("reasoning_content"):
        return "", content
    return content[: len(content) - len(said)], said


def _after_rewritten_prompt(template: ChatTemplate, render: Render, context: Sequence[Message], answer: Message) -> str:
    """The answer's text, where the template prints a prompt differently once it is answered."""
    message = {key: value for key, value in answer.items() if value or key == "content"}
    whole, before = render([*context, message], ask=False), render([*context, ANSWER], ask=False).rpartition(PROBE)[0]
    start = shared_length(before, whole)
    if (question := context[-1]["content"].strip()[-40:]) in before and question not in before[:start]:
        raise TemplateRefusal("the chat template prints a prompt differently for each answer")
    split = (marker.start() for marker in template.markers.finditer(whole, max(0, start - 64)) if marker.end() > start)
    start = min(start, next(split, start))
    # A space before the answer is tokenized with its first word, so it belongs to the answer.
    return whole[start - (whole[start - 1 : start] == " " and not render(context, ask=True).endswith(" ")) :]


def _through_stop(template: ChatTemplate, text: str, calls: bool) -> str:
    """Cut the text after its stop token. Generation ends there, so the target never writes what follows."""
    stop = template.call_stop if calls else template.stop
    if not (template.is_chat and template.ends_turns):
        return text + stop
    return text[: text.rindex(stop) + len(stop)] if stop and stop in text else text
