"""Finding a conversation's images, among its messages' parts or in a column beside it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from draftsmith.data.images.image import Files, Image
from draftsmith.data.limits import MAX_IMAGES, UnusableRow
from draftsmith.data.records.values import first_of
from draftsmith.data.rows import PARTS, Message, text_of

# A template puts its own white space around an image, so the line break beside a placeholder goes with it.
_PLACEHOLDER = re.compile(r"\n?<(?:image|image[ _]?\d+|\|image(?:_\d+)?\|)>\n?")
_INLINE = "inline_data", "inlineData"


@dataclass(frozen=True)
class Unread:
    """An image that a part names. Without a source, it is the next one in the row's column."""

    source: Any = None


def image_part(part: Any) -> Unread | None:
    """Recognise the forms of OpenAI, Anthropic, Gemini and transformers."""
    if not isinstance(part, dict):
        return part if isinstance(part, Unread) else None
    if isinstance(inline := first_of(part, _INLINE), dict):
        if not str(first_of(inline, ("mime_type", "mimeType"))).startswith("image/"):
            raise UnusableRow("content that is not text")
        return Unread(f"data:,{inline.get('data')}")
    if part.get("type") not in ("image", "image_url", "input_image"):
        return None
    holder = part["source"] if isinstance(part.get("source"), dict) else part
    if encoded := first_of(holder, ("data", "base64")):
        return Unread(f"data:,{encoded}")
    if holder.get("file_id"):
        raise UnusableRow("an image that only its provider has")
    return Unread(first_of(holder, ("image_url", "image", "url", "path", "bytes")))


def with_images(messages: Sequence[Message], column: Sequence[Any], files: Files) -> tuple[Message, ...]:
    """Read the messages' images. Those of the `column` fill the placeholders, or else open the first question."""
    if column and not any(Unread() in message.get(PARTS, ()) for message in messages):
        messages = _with_places(messages, len(column))
    parts = [part for message in messages for part in message.get(PARTS, ()) if isinstance(part, Unread)]
    if len(parts) > MAX_IMAGES:
        raise UnusableRow(f"more than {MAX_IMAGES} images")
    if column and parts.count(Unread()) != len(column):
        raise UnusableRow("image placeholders that do not match the images in number")
    listed = iter(column)

    def read(part: str | Unread) -> str | Image:
        if isinstance(part, str):
            return part
        return Image.read(next(listed, None) if part.source is None else part.source, files)

    return tuple(
        message | {PARTS: tuple(map(read, message[PARTS]))} if PARTS in message else message for message in messages
    )


def _with_places(messages: Sequence[Message], count: int) -> list[Message]:
    placed = [_at_placeholders(message) if message["role"] in ("user", "tool") else message for message in messages]
    if placed == list(messages):
        at = next(at for at, message in enumerate(messages) if message["role"] == "user")
        placed[at] = placed[at] | {PARTS: (*[Unread()] * count, *placed[at].get(PARTS, [placed[at]["content"]]))}
    return placed


def _at_placeholders(message: Message) -> Message:
    if not _PLACEHOLDER.search(message["content"]):
        return message
    parts: list[str | Unread] = []
    for part in message.get(PARTS, [message["content"]]):
        first, *others = _PLACEHOLDER.split(part) if isinstance(part, str) else [part]
        parts += [first, *(piece for text in others for piece in (Unread(), text))]
    return message | {"content": text_of(parts), PARTS: tuple(filter(None, parts))}
