"""Parsing what a target writes into a message's content, reasoning and tool calls, whole or as a stream."""

import re
import secrets
import string
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from draftsmith.data.chat import syntaxes
from draftsmith.data.chat.answers import answer_text
from draftsmith.data.chat.template import CALL, QUESTION, TOOLS, ChatTemplate, Tools
from draftsmith.data.images.tokens import with_placeholders
from draftsmith.data.limits import BrokenRow, TemplateRefusal, UnusableRow
from draftsmith.data.records.messages import REASONING_KEYS, tool_call
from draftsmith.data.records.values import first_of
from draftsmith.data.rows import Message

# Our own response templates get only the marker that the prompt opened as their prefix, so their anchor never occurs.
_ANCHOR = "\0"
_MALFORMED = ValueError, LookupError, TypeError, RecursionError, UnusableRow, BrokenRow
_TAIL_TOKENS = 16


@dataclass(frozen=True)
class Delta:
    content: str = ""
    reasoning: str = ""


class ResponseFormat:
    def __init__(self, template: ChatTemplate) -> None:
        self.template, self.tokenizer = template, template.tokenizer
        self._own = getattr(self.tokenizer, "response_template", None) if template.is_chat else None

    @property
    def reads_calls(self) -> bool:
        return "tool_calls" in (self._own["fields"] if self._own else self._fields)

    def reader(self, prompt: Sequence[int], tools: Tools, calls: bool = True) -> "ResponseReader":
        """Calls are looked for only where there are tools, except in a format that has a channel for them."""
        if self._own:
            schema = self._own if calls else _without_calls(self._own)
            return ResponseReader(self, schema, self.tokenizer.decode(with_placeholders(prompt)), tools)
        has_channels = self._fields in syntaxes.CHANNELS.values()
        schema = _schema(self._fields) if calls and (tools or has_channels) else _without_calls(_schema(self._fields))
        tail = self.tokenizer.decode(with_placeholders(prompt[-_TAIL_TOKENS:])).rstrip()
        opened = "".join(marker for marker in syntaxes.REASONING if tail.endswith(marker))
        return ResponseReader(self, schema if len(schema["fields"]) > 1 else None, opened, tools)

    @cached_property
    def special(self) -> re.Pattern[str]:
        """Matches the special tokens, which are removed from every part of a message."""
        tokens = [token.content for token in self.tokenizer.added_tokens_decoder.values() if token.special]
        return re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)")

    @cached_property
    def _fields(self) -> dict[str, syntaxes.Field]:
        """The fields of a response template. Its syntax for calls is the first that parses the chat template's own."""
        source = str(self.tokenizer.chat_template) if self.template.is_chat else ""
        if channels := [fields for marker, fields in syntaxes.CHANNELS.items() if marker in source]:
            return channels[0]
        thoughts = [field for marker, field in syntaxes.REASONING.items() if marker in source]
        if not thoughts and "</think>" in source:
            thoughts = [syntaxes.REASONING["<think>"]]
        fields = {"content": syntaxes.VERBATIM} | ({"reasoning_content": thoughts[0]} if thoughts else {})
        render = partial(self.template.render, tools=TOOLS)
        try:
            called, _ = answer_text(self.template, render, [QUESTION], render([QUESTION], ask=True), CALL)
        except TemplateRefusal:
            return fields
        for field in syntaxes.CALLS.values():
            message = ResponseReader(self, _schema(fields | {"tool_calls": field}), "", TOOLS).finish(called)
            if [call["function"] for call in message.get("tool_calls", ())] == [CALL["tool_calls"][0]["function"]]:
                return fields | {"tool_calls": field}
        return fields


class ResponseReader:
    """Parses one answer. If `parses` is set, the text that it is given must keep its special tokens."""

    def __init__(
        self, format_: ResponseFormat | None, schema: dict[str, Any] | None, prefix: str, tools: Tools
    ) -> None:
        self.parses = schema is not None
        self._format, self._schema, self._prefix, self._tools = format_, schema, prefix, list(tools) or None
        self._parser: Any = None
        self._streams = True  # Streaming stops when a call begins, since a malformed call becomes content.
        self._sent = {"content": "", "reasoning": ""}
        self._held = dict(self._sent)  # white space that may turn out to end its field

    def feed(self, text: str) -> Delta:
        """Take further text, and return the parts of the message that have become certain."""
        if not (self._format and self._schema):
            self._sent["content"] += text
            return Delta(text)
        if self._parser is None:
            self._parser = self._format.tokenizer.get_response_parser(self._schema, prefix=self._prefix)
        try:
            events = self._parser.feed(text) if self._streams else []
        except _MALFORMED:
            events, self._streams = [], False
        added = dict.fromkeys(self._sent, "")
        for event in events:
            name = "reasoning" if event["field"] in REASONING_KEYS else event["field"]
            self._streams &= name in added and not event.get("dirty")
            if self._streams and event["type"] == "region_chunk":
                pending = self._held[name] + self._format.special.sub("", event["text"])
                if not self._sent[name] and self._schema["fields"][event["field"]].get("content_args", {}).get(
                    "strip", True
                ):
                    pending = pending.lstrip()
                certain = pending.rstrip()
                added[name] += certain
                self._sent[name], self._held[name] = self._sent[name] + certain, pending[len(certain) :]
        return Delta(**added)

    def finish(self, text: str) -> Message:
        """The message that the whole `text` makes. A call that is malformed or cut off stays in the content."""
        if not (self._format and self._schema):
            return {"role": "assistant", "content": text}
        message: Message = {"role": "assistant", "content": ""}
        for schema in self._schema, _without_calls(self._schema):
            with suppress(*_MALFORMED):
                message = self._parsed(self._format, text, schema)
                break
        if message["content"] or "tool_calls" in message:
            return message
        # In a format with channels, text outside the recognised channels would be lost, so it becomes the content.
        thought = message.get("reasoning_content", "")
        rest = text.rpartition(thought)[2] if thought else text
        is_lost = "open_pattern" in self._schema["fields"].get("content", {}) and (not thought or "to=" in rest)
        return message | {"content": self._format.special.sub("", rest)} if is_lost else message

    def rest(self, message: Message) -> Delta:
        """What `feed` has not yet returned of the finished message."""
        whole = {"content": message["content"], "reasoning": message.get("reasoning_content", "")}
        return Delta(**{name: text[len(self._sent[name]) :] for name, text in whole.items()})

    def _parsed(self, format_: ResponseFormat, text: str, schema: dict[str, Any]) -> Message:
        if "tool_calls" in schema["fields"] and self._ends_inside_a_call(format_, text, schema):
            raise ValueError("the call is cut off")
        parsed = format_.tokenizer.parse_response(text, schema, prefix=self._prefix, tools=self._tools)
        parts = {
            "reasoning_content": format_.special.sub("", first_of(parsed, REASONING_KEYS) or ""),
            "tool_calls": [{"id": _call_id()} | tool_call(call) for call in parsed.get("tool_calls") or ()],
        }
        content = format_.special.sub("", parsed.get("content") or "")
        return {"role": "assistant", "content": content} | {key: part for key, part in parts.items() if part}

    def _ends_inside_a_call(self, format_: ResponseFormat, text: str, schema: dict[str, Any]) -> bool:
        """The parser would silently close an unfinished call, and return it with incomplete arguments."""
        if text.endswith(tuple(filter(None, (format_.template.stop, format_.template.call_stop)))):
            return False
        events = format_.tokenizer.get_response_parser(schema, prefix=self._prefix).feed(f"{text}<\0")
        marks = [
            event["type"] for event in events if event["field"] == "tool_calls" and event["type"] != "region_chunk"
        ]
        return marks[-1:] == ["region_open"]


def verbatim_reader() -> ResponseReader:
    """A reader that parses nothing, for a prompt that is not a chat."""
    return ResponseReader(None, None, "", ())


def _schema(fields: dict[str, syntaxes.Field]) -> dict[str, Any]:
    return {"start_anchor": _ANCHOR, "fields": fields}


def _without_calls(schema: dict[str, Any]) -> dict[str, Any]:
    return schema | {"fields": {name: field for name, field in schema["fields"].items() if name != "tool_calls"}}


def _call_id() -> str:
    """Nine letters and digits, which is the only form of id that Mistral's templates accept."""
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
