"""Which columns hold what, and the row that a record's columns make."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import Any

from draftsmith.data.images.image import NO_FILES, Files
from draftsmith.data.limits import BrokenRow, UnusableRow
from draftsmith.data.records.image_parts import has_placeholders, with_images
from draftsmith.data.records.logs import Request, find_request, is_damaged_request, logged_settings, request_options
from draftsmith.data.records.messages import as_text, conversation, is_message, normalised, tool_definitions
from draftsmith.data.records.replies import find_answer, holds_response, is_response, structured_answer
from draftsmith.data.records.values import as_list, follow, unquoted
from draftsmith.data.rows import PARTS, Message, Row
from draftsmith.schema import Schema

# Each field's usual column names, the likeliest first.
_USUAL_NAMES = {
    "messages": ("messages", "conversations", "conversation", "chat", "dialog", "dialogue"),
    "turns": ("turns",),
    "prompt": ("prompt", "instruction", "question", "query", "problem", "input", "user"),
    "input_ids": ("input_ids",),
    "text": ("text",),
    "context": ("input", "context"),
    "response": ("completion", "response", "output", "answer", "solution", "assistant", "reply", "chosen"),
    "history": ("history",),
    "system": ("system", "system_prompt"),
    "tools": ("tools", "functions"),
    "loss_mask": ("loss_mask", "assistant_masks", "completion_mask"),
    "labels": ("labels",),
    "attention_mask": ("attention_mask",),
    "category": ("category",),
    "images": ("images", "image"),
}
# A record needs one of these. The first that it has decides its shape.
_MAIN_FIELDS = ("messages", "turns", "prompt", "input_ids", "text")
# Without what such a column holds, the question would make no sense.
_MEDIA_COLUMNS = "video", "videos", "audio", "audios"
_OTHER_IMAGE_COLUMNS = re.compile(r"(img|image|picture|photo)s?(paths?|urls?|files?|\d+)?")
_IGNORED_LABEL = -100
_RENDERED = re.compile(r"<[|｜]\w+[|｜]>|\[INST\]|<start_of_turn>")


class Columns(Schema):
    """The columns or dotted paths that hold each field, where they are not the usual ones. "" leaves one unread."""

    messages: str | None = None
    turns: str | None = None
    prompt: str | None = None
    context: str | None = None
    response: str | None = None
    history: str | None = None
    system: str | None = None
    tools: str | None = None
    text: str | None = None
    input_ids: str | None = None
    loss_mask: str | None = None
    category: str | None = None
    images: str | None = None

    @cached_property
    def named(self) -> dict[str, str]:
        return self.model_dump(exclude_none=True)

    def match(self, columns: Iterable[str]) -> dict[str, str]:
        """Map each field to the one of `columns` that holds it. Case, spaces and punctuation in names do not matter."""
        free = {_plain(column): column for column in columns}
        found = {field: free.pop(_plain(name)) for field, name in self.named.items() if name and _plain(name) in free}
        if "assistant" not in free:
            free.pop("user", None)  # alone, it is more often an author's name than a prompt
        names_main_field = any(self.named.get(field) for field in _MAIN_FIELDS)
        for field, names in _USUAL_NAMES.items():
            if field in self.named or (names_main_field and field in _MAIN_FIELDS):
                continue
            if name := next((name for name in map(_plain, names) if name in free), None):
                found[field] = free.pop(name)
        return found

    def with_paths(self, record: dict[str, Any]) -> dict[str, Any]:
        """`record`, with a column for each dotted path that leads somewhere in it."""
        paths = {name: follow(record, name) for name in self.named.values() if "." in name}
        return record | {name: value for name, value in paths.items() if value is not None}

    def check(self, record: dict[str, Any]) -> None:
        """Refuse a record that lacks a named column, or that has no known shape."""
        found, listing = self.match(record), f"{', '.join(map(repr, record)):.300}"
        if missing := [name for field, name in self.named.items() if name and field not in found]:
            raise BrokenRow(f"there is no column {missing[0]!r}. The columns are {listing}")
        if not (has_shape(found) or is_log(record)):
            raise BrokenRow(
                f"unknown columns {listing}. Expected messages, conversations, prompt, instruction, question, turns, "
                "text, input_ids or a logged request. Say which is which after the path, as in "
                "PATH,prompt=COLUMN,response=COLUMN.KEY, or under `columns` in a recipe"
            )


def has_shape(fields: Iterable[str]) -> bool:
    return any(field in _MAIN_FIELDS for field in fields)


def is_log(record: dict[str, Any]) -> bool:
    return bool(find_request(record)) or holds_response(record)


def to_row(
    record: dict[str, Any], columns: Columns, roles: Mapping[str, str], origin: str, files: Files = NO_FILES
) -> tuple[str, Row]:
    """The name of the record's shape, and its row."""
    found = columns.match(column for column, value in record.items() if value is not None)
    fields = {field: record[column] for field, column in found.items()}
    if any(_plain(name) in _MEDIA_COLUMNS and name not in found.values() and record[name] for name in record):
        raise UnusableRow("content that is not text")
    row = Row(category=as_text(fields.get("category")).strip() or None, origin=origin)
    main = next((field for field in _MAIN_FIELDS if field in fields), None)
    request = _request(record, main, found) or {}
    fields |= {key: value for key, value in request.items() if value and columns.named.get(key) is None}
    images = _listed(fields.get("images")) if columns.images is not None else _usual_images(record, request)
    if images and main in ("input_ids", "text"):
        raise UnusableRow("an image without a conversation")
    match "log" if request else main:
        case "log" if _RENDERED.search(request.get("prompt", "")):  # a chat rendered by the client
            written = [message["content"] for message in normalised(find_answer(record, None) or [])]
            return "log", replace(row, text="".join([request["prompt"], *written]))
        case "log":
            shape, turns = "log", request.get("messages") or _said_by("user", request.get("prompt"))
        case "messages":
            turns = as_list(fields["messages"], f"the column {found['messages']!r}")
            shape = "sharegpt" if _plain(found["messages"]) == "conversations" else "messages"
            if all(isinstance(turn, str) for turn in turns):
                turns = _alternating(turns)
        case "turns":
            shape, turns = "turns", _said_by("user", *as_list(fields["turns"], f"the column {found['turns']!r}"))
        case "prompt":
            shape, turns = _prompt_shape(found), _exchange(fields)
        case "input_ids":
            ids, mask = _tokens(fields)
            return "input_ids", replace(row, input_ids=ids, loss_mask=mask)
        case "text" if (text := as_text(fields["text"])).strip():
            return "text", replace(row, text=text)
        case None if holds_response(record):
            raise UnusableRow("a response with no readable request; for a batch job, give its input file")
        case _:
            raise UnusableRow("empty" if not record or has_shape(columns.match(record)) else "no known column")
    messages = conversation(turns, roles)
    if (request or main == "messages") and columns.response != "":
        column = found.get("response") if columns.response or main == "prompt" else None
        messages = _answered(messages, find_answer(record, column), roles, is_log=bool(request))
    if columns.images is None and not images and has_placeholders(messages):
        images = _other_images(record)
    if images or any(PARTS in message for message in messages):
        messages = with_images(
            messages, images, replace(files, is_confined=bool(request) or "model" in record or holds_response(record))
        )
    if messages[0]["role"] != "system" and (system := as_text(fields.get("system"))).strip():
        messages = ({"role": "system", "content": system}, *messages)
    apart = request_options(record)
    tools = tool_definitions(fields.get("tools") or (apart["tools"] if columns.tools is None else None))
    arguments = apart["chat_template_kwargs"] | request.get("chat_template_kwargs", {})
    return shape, replace(row, messages=messages, tools=tools, template_args=arguments, logged=logged_settings(record))


def _usual_images(record: dict[str, Any], request: Request) -> list[Any]:
    """Beside a logged request, `image` more likely names the server's container."""
    names = ("images",) if request else _USUAL_NAMES["images"]
    columns = (value for name in names for column, value in record.items() if _plain(column) == name)
    return next(filter(None, map(_listed, (request.get("images"), *columns))), [])


def _other_images(record: dict[str, Any]) -> list[Any]:
    """Return the images that a row's placeholders stand for. With no column for any, `<image>` is only text."""
    columns = [value for column, value in record.items() if _OTHER_IMAGE_COLUMNS.fullmatch(_plain(column))]
    if not (images := [image for value in columns for image in _listed(value)]) and columns:
        raise UnusableRow("an image placeholder without its image")
    return images


def _listed(images: Any) -> list[Any]:
    images = unquoted(images)
    return [image for image in (images if isinstance(images, list) else [images]) if image]


def _request(record: dict[str, Any], main: str | None, found: dict[str, str]) -> Request | None:
    """Find a logged request in the main column or as the record itself. Without a main column, search anywhere."""
    if main is None or (main == "messages" and not unquoted(record[found[main]])):  # LiteLLM leaves that empty
        return find_request(record)
    value = record[found[main]]
    if main not in ("messages", "prompt") or (main == "messages" and _holds_messages(unquoted(value))):
        return None
    if (found[main] == "input" and "instructions" in record) or is_response(record):
        return find_request(record)
    if _holds_messages(value) and found[main] != "input":  # as in preference data
        return None
    if not (request := find_request(value)) and is_damaged_request(value):
        raise UnusableRow("a logged request that is cut off or has no conversation")
    return request


def _answered(
    asked: tuple[Message, ...], answer: list[Any] | None, roles: Mapping[str, str], is_log: bool
) -> tuple[Message, ...]:
    """Some tools log the whole conversation as the output, and a request may hold the start of its own answer."""
    last, prefilled = asked[-1], asked[-1]["role"] == "assistant"
    if not answer or (prefilled and not is_log) or not (turns := normalised(answer, roles)):
        return asked
    if tuple(turns[: len(asked)]) == asked:
        return conversation(turns, roles)
    if prefilled and not turns[0]["content"].startswith(last["content"]):
        turns[0] |= {"content": last["content"] + turns[0]["content"]}
    return conversation([*asked[: len(asked) - prefilled], *turns], roles)


@lru_cache(maxsize=1024)
def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name).casefold() or name


def _prompt_shape(found: dict[str, str]) -> str:
    if "response" not in found:
        return "prompts"
    prompt, response = (found[field].strip().lower() for field in ("prompt", "response"))
    return "alpaca" if prompt == "instruction" else f"{prompt}/{response}"


def _exchange(fields: dict[str, Any]) -> list[Any]:
    prompt = fields["prompt"]
    if (context := as_text(fields.get("context"))).strip() and not _holds_messages(prompt):
        prompt = "\n\n".join(filter(None, (as_text(prompt), context)))
    response = fields.get("response")
    asked, answered = _said_by("user", prompt), structured_answer(response) or _said_by("assistant", response)
    if sum(map(is_message, answered)) > len(asked) and answered[len(asked) - 1] == asked[-1]:
        asked = []  # preference data repeats the prompt inside the chosen conversation
    earlier = [turn for pair in as_list(fields.get("history"), "the history") for turn in _alternating(pair)]
    return earlier + asked + answered


def _holds_messages(value: Any) -> bool:
    return isinstance(value, list) and any(map(is_message, value))


def _said_by(role: str, *values: Any) -> list[Any]:
    """One message for each value, unless it is a message or a list of them already."""
    turns = []
    for value in values:
        if _holds_messages(value):
            turns += value
        else:
            turns.append(value if is_message(value) and "content" in value else {"role": role, "content": value})
    return turns


def _alternating(texts: Any) -> list[Any]:
    if not isinstance(texts, list):
        return [texts]
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]


def _tokens(fields: dict[str, Any]) -> tuple[tuple[int, ...], tuple[bool, ...]]:
    ids = as_list(fields["input_ids"], "input_ids")
    if not all(type(token) is int and token >= 0 for token in ids):
        raise BrokenRow("input_ids should be a flat list of whole numbers, none of them negative")

    def per_token(field: str) -> list[Any]:
        values = as_list(fields[field], field) if field in fields else [1] * len(ids)
        if len(values) != len(ids):
            raise BrokenRow(f"{field} has {len(values)} entries for {len(ids)} input_ids. It needs one for each")
        if field != "labels" and not all(value in (0, 1) for value in values):
            raise BrokenRow(f"{field} should hold only 0 and 1")
        return values

    mask = per_token("loss_mask") if "loss_mask" in fields else [x != _IGNORED_LABEL for x in per_token("labels")]
    kept = [index for index, attended in enumerate(per_token("attention_mask")) if attended]
    if not any(mask[index] for index in kept):
        raise UnusableRow("no supervised token" if kept else "empty")
    return tuple(ids[index] for index in kept), tuple(bool(mask[index]) for index in kept)
