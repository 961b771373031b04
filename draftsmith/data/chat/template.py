"""A target's chat template. Its properties are discovered by rendering probe conversations."""

import inspect
import json
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cached_property, lru_cache
from typing import Any

from jinja2 import TemplateError
from pydantic import Field, field_validator
from transformers import PreTrainedTokenizerBase

from draftsmith.data.images.processor import Processor
from draftsmith.data.limits import TemplateRefusal
from draftsmith.data.readers.encoding import image_mark
from draftsmith.data.records.messages import REASONING_KEYS, on_the_wire
from draftsmith.data.rows import PARTS, Message, as_sent, images_in, shared_length
from draftsmith.errors import first_line
from draftsmith.schema import Schema

Tools = Sequence[dict[str, Any]]

# These stand in for a message's parts, to show what the template writes before and after them.
PROBE, THOUGHT, FUNCTION = "Draftsmithprobe", "Draftsmiththought", "draftsmith_function"
QUESTION: Message = {"role": "user", "content": "Hello"}
ANSWER: Message = {"role": "assistant", "content": PROBE}
_FUNCTION = {"name": FUNCTION, "arguments": {"port": "Hull", "days": 2}}
CALL: Message = ANSWER | {"content": "", "tool_calls": [{"id": "abc123xyz", "type": "function", "function": _FUNCTION}]}
_RESULT: Message = {"role": "tool", "content": PROBE, "tool_call_id": "abc123xyz", "name": FUNCTION}
_PARAMETERS = {name: {"type": kind, "description": name} for name, kind in (("port", "string"), ("days", "integer"))}
_SCHEMA = {"name": FUNCTION, "description": "Tides", "parameters": {"type": "object", "properties": _PARAMETERS}}
TOOLS = ({"type": "function", "function": _SCHEMA},)

_RESERVED_ARGS = {"messages", *inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters}
_RESERVED_ARGS -= {"documents"}
_CLOCK = re.compile(r"""strftime_now\(\s*(['"])(.*?)\1\s*\)""")
_TEMPLATE_FAULTS = TemplateError, TypeError, ValueError, LookupError, AttributeError, ArithmeticError, RecursionError


class ChatOptions(Schema):
    """What production traffic adds to every conversation."""

    system_prompt: str | None = Field(default=None, description="The system prompt for conversations that have none.")
    tools: list[dict[str, Any]] = Field(default_factory=list, description="The tools for rows that have none.")
    template_args: dict[str, Any] = Field(
        default_factory=dict, description="Variables for the chat template, such as `{enable_thinking: false}`."
    )
    image_args: dict[str, Any] = Field(
        default_factory=dict,
        description="Arguments for the target's image processor, as in vLLM's `--mm-processor-kwargs`, such as "
        "`{max_pixels: 1000000}`.",
    )

    @field_validator("template_args")
    @classmethod
    def _only_template_variables(cls, args: dict[str, Any]) -> dict[str, Any]:
        if reserved := sorted(args.keys() & _RESERVED_ARGS):
            raise ValueError(f"Draftsmith sets {reserved[0]!r} itself. Give only variables such as enable_thinking")
        return args

    def with_system_prompt(self, messages: Sequence[Message]) -> list[Message]:
        if self.system_prompt is None or any(message["role"] == "system" for message in messages):
            return list(messages)
        return [{"role": "system", "content": self.system_prompt}, *messages]


class ChatTemplate:
    """A base model has no chat template, so its conversations are rendered as plain text."""

    def __init__(
        self, tokenizer: Any, options: ChatOptions, date: datetime | None = None, processor: Processor | None = None
    ) -> None:
        self.tokenizer, self.options, self.is_chat = tokenizer, options, bool(tokenizer.chat_template)
        self._date, self.processor = date, processor

    def render(
        self, messages: Sequence[Message], tools: Tools = (), args: Mapping[str, Any] | None = None, *, ask: bool
    ) -> str:
        """With `ask`, the text ends with the generation prompt, which opens an answer. Images are marks."""
        calls = any(message.get("tool_calls") for message in messages)
        if calls and not self.prints_calls:
            raise TemplateRefusal("the chat template prints no tool calls")
        if any(message["role"] == "tool" for message in messages) and not self.prints_results:
            raise TemplateRefusal("the chat template prints no tool results")
        if reserved := _RESERVED_ARGS.intersection(args or ()):
            raise TemplateRefusal(f"{min(reserved)!r} is not a variable of the chat template")
        text = self._apply(messages, tools, args or {}, ask, self._takes_parts, calls and self._takes_json_text)
        return self._with_marks(text, images) if (images := len(images_in(messages))) else text

    def _with_marks(self, text: str, images: int) -> str:
        if not self.processor:
            raise TemplateRefusal("an image, which the target does not take")
        first, *others = text.split(self.processor.marker)
        if len(others) < images:
            raise TemplateRefusal("the chat template leaves out an image")
        if len(others) > images:
            raise TemplateRefusal(f"text that spells {self.processor.marker}, in a conversation with images")
        return first + "".join(image_mark(index) + piece for index, piece in enumerate(others))

    def probe(self, *messages: Message, tools: Tools = (), ask: bool = False) -> str:
        """Render the messages, or return an empty string if the template refuses them."""
        calls = any(message.get("tool_calls") for message in messages)
        return self._tried(messages, tools, ask, self._takes_parts, calls and self._takes_json_text)

    @cached_property
    def prints_calls(self) -> bool:
        """This and the next two are also true if the probe is refused, so that each row gets the template's error."""
        return (text := self.probe(QUESTION, CALL, tools=TOOLS)).count("Hull") > 0 or not text

    @cached_property
    def prints_results(self) -> bool:
        return PROBE in (self.probe(QUESTION, CALL, _RESULT, tools=TOOLS, ask=True) or PROBE)

    @cached_property
    def prints_tools(self) -> bool:
        return FUNCTION in (self.probe(QUESTION, tools=TOOLS, ask=True) or FUNCTION)

    @cached_property
    def prints_system_prompt(self) -> bool:
        return PROBE in (self.probe({"role": "system", "content": PROBE}, QUESTION, ask=True) or PROBE)

    @cached_property
    def thought_closing(self) -> str | None:
        """What stands between reasoning and the content after it, if reasoning is printed."""
        _, found, after = self.probe(QUESTION, ANSWER | {"reasoning_content": THOUGHT}).partition(THOUGHT)
        return after.partition(PROBE)[0] if found else None

    @cached_property
    def markers(self) -> re.Pattern[str]:
        """Matches the added tokens. Templates use some that are not flagged as special."""
        added = {token.content for token in self.tokenizer.added_tokens_decoder.values() if token.content.strip()}
        return re.compile("|".join(map(re.escape, sorted(added, key=len, reverse=True))) or "(?!)")

    @cached_property
    def ends_turns(self) -> bool:
        """Whether answers have an end marker. In GLM's template they end with the marker that opens the next turn."""
        return bool(self._after_last_answer.strip())

    @cached_property
    def stop(self) -> str:
        """The token with which the target ends an answer, or nothing if the template has none."""
        if not self.is_chat:
            return self.tokenizer.eos_token or ""
        if not self.ends_turns:
            return "".join(self.leading_markers(self.after_earlier_answer)[:1])
        last, earlier = map(self.leading_markers, (self._after_last_answer, self.after_earlier_answer))
        closing = last[: shared_length(last, earlier)] or last  # Phi adds an EOS after the last turn's own end
        if self.tokenizer.eos_token in closing:
            return self.tokenizer.eos_token
        # If the template always adds a generation prompt, its last markers open a new answer.
        always_asks = self.probe(QUESTION) == self.probe(QUESTION, ask=True)
        return "".join(closing[:1] if always_asks else closing[-1:])

    @cached_property
    def call_stop(self) -> str:
        """The token with which the target ends a tool call."""
        called = self.probe(QUESTION, CALL, tools=TOOLS).rpartition("Hull")[2]
        if not self.ends_turns:
            answered = self.probe(QUESTION, CALL, _RESULT, tools=TOOLS, ask=True).rpartition("Hull")[2]
            return "".join(self.leading_markers(answered.removeprefix(called.rstrip()))[:1])
        return self.stop if self.stop in called else "".join(self.markers.findall(called)[-1:])

    @cached_property
    def after_earlier_answer(self) -> str:
        return self.probe(QUESTION, ANSWER, QUESTION, ask=True).rpartition(PROBE)[2]

    def leading_markers(self, text: str) -> list[str]:
        """The consecutive markers with which `text` begins."""
        found, place = list[str](), len(text) - len(text.lstrip())
        while marker := self.markers.match(text, place):
            found, place = [*found, marker[0]], marker.end()
        return found

    @cached_property
    def _after_last_answer(self) -> str:
        return self.probe(QUESTION, ANSWER).rpartition(PROBE)[2]

    @cached_property
    def _takes_parts(self) -> bool:
        """The templates of some multimodal models print only a list of content parts."""
        question = [QUESTION | {"content": PROBE}]
        as_text, as_parts = (PROBE in self._tried(question, (), True, parts, False) for parts in (False, True))
        return as_parts and not as_text

    @cached_property
    def _takes_json_text(self) -> bool:
        """Whether a call's arguments must be a string, since an object fails or is printed as Python spells it."""
        as_object, as_text = (self._tried([QUESTION, CALL], TOOLS, False, self._takes_parts, x) for x in (False, True))
        return bool(as_text) and (not as_object or str(_FUNCTION["arguments"]) in as_object)

    def _tried(self, messages: Sequence[Message], tools: Tools, ask: bool, parts: bool, json_text: bool) -> str:
        try:
            return self._apply(messages, tools, {}, ask, parts, json_text)
        except TemplateRefusal:
            return ""

    def _apply(
        self,
        messages: Sequence[Message],
        tools: Tools,
        args: Mapping[str, Any],
        ask: bool,
        parts: bool,
        json_text: bool,
    ) -> str:
        messages = self.options.with_system_prompt(messages)
        if not self.is_chat:
            return _plain_text(messages)
        offered = list(tools or self.options.tools) or None
        try:
            return self.tokenizer.apply_chat_template(
                [_for_template(message, parts, json_text) for message in messages],
                tools=offered,
                chat_template=self._date and _dated(self.tokenizer.get_chat_template(tools=offered), self._date),
                add_generation_prompt=ask,
                tokenize=False,
                **{**self.options.template_args, **args},
            )
        except _TEMPLATE_FAULTS as error:
            raise TemplateRefusal(f"the chat template refuses the conversation: {first_line(error):.200}") from None


@lru_cache(maxsize=8)
def _dated(source: str, date: datetime) -> str:
    """Write `date` into the template's source wherever it reads the clock. transformers offers no other way."""
    return _CLOCK.sub(lambda call: json.dumps(date.strftime(call[2])), source)


def _for_template(message: Message, parts: bool, json_text: bool) -> Message:
    if PARTS in message:
        content = [
            {"type": "text", "text": part} if isinstance(part, str) else {"type": "image"} for part in message[PARTS]
        ]
        return {key: value for key, value in message.items() if key != PARTS} | {"content": content}
    message = on_the_wire(message) if json_text else as_sent(message)
    if reasoning := message.get("reasoning_content"):
        message |= dict.fromkeys(REASONING_KEYS, reasoning)  # templates differ in which they read
    return message | {"content": [{"type": "text", "text": message["content"]}]} if parts else message


def _plain_text(messages: Sequence[Message]) -> str:
    """The contents, with a blank line wherever they bring no white space of their own."""
    pieces: list[str] = []
    for content in filter(None, (message["content"] for message in messages)):
        pieces += ["\n\n", content] if pieces and pieces[-1][-1].strip() and content[0].strip() else [content]
    return "".join(pieces)
