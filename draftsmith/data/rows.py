"""What every source is read as, and what a row becomes once it is tokenized."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from draftsmith.data.images.image import Image

# OpenAI's shape: `role` and string `content`, and optionally `tool_calls`, `reasoning_content`, `tool_call_id`, `name`.
# An answer may also have a `weight` of 0, which makes it context alone, and a `finish_reason` of "length".
# A message with images also has `PARTS`, its texts and images in their order. Its `content` is then the texts alone.
Message = dict[str, Any]
PARTS = "texts_and_images"
CUT_OFF: Message = {"finish_reason": "length"}


def is_cut_off(message: Message) -> bool:
    return message.get("finish_reason") == "length"


def as_sent(message: Message) -> Message:
    """The message without the keys that only datasets have, as a client would send it."""
    return {key: value for key, value in _as_json(message).items() if key not in ("weight", "finish_reason")}


def text_of(parts: Sequence[Any]) -> str:
    """Texts are joined by newlines, as vLLM joins them."""
    return "\n".join(part for part in parts if part and isinstance(part, str))


def images_in(messages: Sequence[Message]) -> list[Image]:
    return [part for message in messages for part in message.get(PARTS, ()) if isinstance(part, Image)]


def _as_json(message: Message) -> Message:
    if PARTS not in message:
        return message
    content = [
        {"type": "text", "text": part}
        if isinstance(part, str)
        else {"type": "image_url", "image_url": {"url": part.data_url()}}
        for part in message[PARTS]
    ]
    return {key: value for key, value in message.items() if key != PARTS} | {"content": content}


@dataclass(frozen=True)
class Logged:
    """What a log records about a request, apart from its conversation."""

    temperature: float | None = None
    max_tokens: int | None = None
    prompt_tokens: int | None = None
    answer_tokens: int | None = None
    top_p: float | None = None
    model: str | None = None
    time: float | None = None  # in seconds since 1970
    is_structured: bool = False  # It asked for output that follows a schema or a grammar.


@dataclass(frozen=True)
class Row:
    """A conversation, or rendered text, or token ids with their mask: exactly one of the three."""

    messages: tuple[Message, ...] = ()
    tools: tuple[dict[str, Any], ...] = ()
    text: str | None = None
    input_ids: tuple[int, ...] | None = None
    loss_mask: tuple[bool, ...] | None = None
    category: str | None = None
    origin: str = ""
    template_args: dict[str, Any] = field(default_factory=dict)  # a request's `chat_template_kwargs`
    logged: Logged = field(default=Logged(), compare=False)

    def content_key(self) -> str:
        """A digest that rows share when they open with the same images and text, whatever its case and spacing."""
        if self.input_ids is not None:
            content = ",".join(map(str, self.input_ids[: prompt_length(self.loss_mask or ())]))
        elif self.text is not None:
            content = self.text
        else:
            first = next((message for message in self.messages if message["role"] == "user"), {"content": ""})
            content = "".join(image.digest for image in images_in([first])) + first["content"]
        return hashlib.sha256("".join(content.casefold().split()).encode()).hexdigest()

    def to_json(self, *, with_category: bool = False) -> dict[str, Any]:
        if with_category and self.category:
            return self.to_json() | {"category": self.category}
        if self.input_ids is not None:
            mask = self.loss_mask or (True,) * len(self.input_ids)
            return {"input_ids": list(self.input_ids), "loss_mask": [int(supervised) for supervised in mask]}
        if self.text is not None:
            return {"text": self.text}
        optional = {"tools": list(self.tools), "chat_template_kwargs": self.template_args}
        return {"messages": list(map(_as_json, self.messages))} | {
            key: value for key, value in optional.items() if value
        }


@dataclass(frozen=True)
class Example:
    tokens: tuple[int, ...]
    mask: tuple[bool, ...]  # mask[t]: token t is supervised. Not shifted.

    def with_turn(self, prompt: Sequence[int], answer: Sequence[int]) -> "Example":
        """This example, extended by further `prompt` tokens and their supervised `answer`."""
        return Example((*self.tokens, *prompt, *answer), self.mask + (False,) * len(prompt) + (True,) * len(answer))

    def to_json(self) -> dict[str, Any]:
        return {"input_ids": self.tokens, "loss_mask": [int(supervised) for supervised in self.mask]}

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> "Example":
        return cls(tuple(content["input_ids"]), tuple(map(bool, content["loss_mask"])))


NO_TURNS = Example((), ())


def prompt_length(mask: tuple[bool, ...]) -> int | None:
    """How many tokens precede the first supervised one. None when there is no prompt, or only a BOS."""
    length = mask.index(True) if True in mask else len(mask)
    return length if length > 1 else None


def shared_length(first: Sequence[object], second: Sequence[object]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(first), len(second)))
