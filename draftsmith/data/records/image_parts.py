"""Finding a conversation's images, among its messages' parts or in a column beside it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any

from draftsmith.data.images.image import Files, Image
from draftsmith.data.limits import MAX_IMAGES, UnusableRow
from draftsmith.data.records.values import first_of
from draftsmith.data.rows import PARTS, Message, text_of

# A template puts its own white space around an image, so the line break beside a placeholder goes with it.
_PLACEHOLDER = re.compile(r"\n?<\|?image(?:[ _]?(\d{1,3}))?\|?>\n?")
_FILE_KEYS = "inline_data", "inlineData", "file_data", "fileData"  # Gemini's


@dataclass(frozen=True)
class Unread:
    """An image that a part names. Without a source it is in the row's column, at its number or else next in turn."""

    source: Any = None
    number: int | None = None


def image_part(part: Any) -> Unread | None:
    """Recognise the forms of OpenAI, Anthropic, Gemini, Bedrock, OpenTelemetry and transformers."""
    if not isinstance(part, dict):
        return part if isinstance(part, Unread) else None
    file = part if part.get("type") in ("blob", "uri") else first_of(part, _FILE_KEYS)
    if isinstance(file, dict):
        if not str(first_of(file, ("modality", "mime_type", "mimeType"))).startswith("image"):
            raise UnusableRow("content that is not text")
        return Unread(first_of(file, ("data", "content", "uri", "file_uri", "fileUri")) or "")
    if part.get("type") not in ("image", "image_url", "input_image") and part.keys() != {"image"}:
        return None
    holder = part["image"] if isinstance(part.get("image"), dict) else part
    holder = holder["source"] if isinstance(holder.get("source"), dict) else holder
    if holder.get("file_id"):
        raise UnusableRow("an image that only its provider has")
    return Unread(first_of(holder, ("bytes", "data", "base64", "image_url", "image", "url", "path")))


def has_placeholders(messages: Sequence[Message]) -> bool:
    return any(_PLACEHOLDER.search(message["content"]) for message in messages if message["role"] == "user")


def with_images(messages: Sequence[Message], column: Sequence[Any], files: Files) -> tuple[Message, ...]:
    """Read the messages' images. Those of the `column` fill the placeholders, or else open the first question."""
    if column and not any(PARTS in message for message in messages):
        messages = _with_places(messages, len(column))
    parts = [part for message in messages for part in message.get(PARTS, ()) if isinstance(part, Unread)]
    if len(parts) > MAX_IMAGES:
        raise UnusableRow(f"more than {MAX_IMAGES} images")
    in_turn = count(1)
    numbers = [next(in_turn) if part.number is None else part.number for part in parts if part.source is None]
    listed = dict(enumerate(column, start=0 if 0 in numbers else 1))
    # A column beside parts that all have their own sources may only repeat them.
    if column and (set(numbers) != set(listed) if numbers else len(parts) != len(column)):
        raise UnusableRow("image placeholders that do not match the images in number")
    sources = map(listed.get, numbers)

    def read(part: str | Unread) -> str | Image:
        return (
            part if isinstance(part, str) else Image.read(next(sources) if part.source is None else part.source, files)
        )

    return tuple(
        message | {PARTS: tuple(map(read, message[PARTS]))} if PARTS in message else message for message in messages
    )


def _with_places(messages: Sequence[Message], images: int) -> list[Message]:
    placed = [_at_placeholders(message) if message["role"] in ("user", "tool") else message for message in messages]
    if placed == list(messages):
        at = next(at for at, message in enumerate(messages) if message["role"] == "user")
        placed[at] = placed[at] | {PARTS: (*[Unread()] * images, placed[at]["content"])}
    return placed


def _at_placeholders(message: Message) -> Message:
    first, *others = _PLACEHOLDER.split(message["content"])
    parts: list[str | Unread] = [first]
    for number, text in zip(others[::2], others[1::2], strict=True):
        parts += [Unread(number=None if number is None else int(number)), text]
    return message | {"content": text_of(parts), PARTS: tuple(filter(None, parts))} if others else message
