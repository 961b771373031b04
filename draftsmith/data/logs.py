"""Finding the request and the response in a record of a gateway, a tracing tool or a batch job.

They are known by their shapes, so the keys above them do not matter, nor whether they are objects or JSON strings.
"""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

from draftsmith.data.limits import BrokenRow
from draftsmith.data.messages import is_answer, is_message
from draftsmith.data.rows import CUT_OFF, Logged
from draftsmith.data.values import first_of, unquoted

_HOTTEST = 2  # that the APIs take. A higher temperature is some other kind
_DEPTH = 4  # of objects above a request or a response
_CONVERSATION_KEYS = ("messages", "contents", "input", "gen_ai.input.messages")
_ANSWER_WORDS = ("response", "output", "completion", "result")  # in the key of what was answered
_ANSWER_KEYS = (
    "res",
    "response",
    "response_body",
    "response_text",
    "output",
    "output.value",
    "output_text",
    "completion",
)
_ENVELOPE_KEYS = {"error", "status_code", "choices"}  # of a response that may hold no answer
_LIMITS = ("max_completion_tokens", "max_tokens", "max_output_tokens", "max_new_tokens", "maxOutputTokens")
_NUMBERS = {
    "temperature": ("temperature",),
    "max_tokens": _LIMITS,
    "prompt_tokens": ("prompt_tokens", "input_tokens", "promptTokenCount"),
    "answer_tokens": ("completion_tokens", "output_tokens", "candidatesTokenCount"),
}
_LENGTH_REASONS = ("length", "max_tokens", "max_output_tokens")
# What a conversation is made of. The numbers in it, such as a tool's `temperature` argument, are not settings.
_CONTENTS = {*_CONVERSATION_KEYS, "tools", "functions", "choices", "content", "tool_calls", "arguments"}

Request = dict[str, Any]  # with `messages` or `prompt`, and perhaps `system`, `tools` and `chat_template_kwargs`


def find_request(value: Any) -> Request | None:
    """The outermost request in `value`, leaving aside whatever its key calls an answer."""
    if turns := _turns(value):
        return {"messages": turns}
    return next(filter(None, map(_as_request, _objects(value, skipped=_ANSWER_WORDS))), None)


def find_answer(record: dict[str, Any], column: str | None = None) -> list[Any] | None:
    """The turns of the response in the named `column`, or else under a key that suggests one."""
    if column:
        return _answer(record[column])
    named = (
        value
        for each in _objects(record, skipped=_ANSWER_WORDS)
        for key, value in each.items()
        if key.lower() in _ANSWER_KEYS
        or (any(word in key.lower() for word in _ANSWER_WORDS) and not isinstance(_parsed(value), str))
    )
    return _api_answer(record) or next(filter(None, map(_answer, named)), None)


def structured_answer(value: Any) -> list[Any] | None:
    """The turns of an API's response, of its stream of events, or of messages that end in an answer."""
    if isinstance(value, str) and value.startswith("data: {"):
        lines = (line.removeprefix("data:") for line in value.split("\n"))
        value = [event for event in map(_parsed, lines) if isinstance(event, dict)]
    value = _parsed(value)
    if isinstance(value, list) and value and all(isinstance(each, dict) and "choices" in each for each in value):
        return _streamed(value)
    if turns := next(filter(None, map(_api_answer, _objects(value))), None):
        return turns
    turns = _turns(value.get("messages", [value]) if isinstance(value, dict) else value)
    return turns if turns and is_answer(turns[-1]) else None


def is_bare_response(record: dict[str, Any]) -> bool:
    """As in the output file of a batch job."""
    return any(map(_api_answer, _objects(record))) or {"custom_id", "error"} <= record.keys()


def logged_settings(record: dict[str, Any]) -> Logged:
    """The outermost of each, under its own name or as an attribute such as `gen_ai.request.temperature`."""
    found: dict[str, Any] = {}
    for each in _objects(record, contents=False):
        for key, value in each.items():
            found.setdefault(key.rpartition(".")[2], value)
    numbers = {field: _number(first_of(found, keys)) for field, keys in _NUMBERS.items()}
    if (temperature := numbers.pop("temperature")) and temperature > _HOTTEST:
        temperature = None
    return Logged(temperature, **{field: int(number) if number else None for field, number in numbers.items()})


def _objects(value: Any, skipped: Iterable[str] = (), contents: bool = True) -> Iterator[dict[str, Any]]:
    """The objects in `value`, level by level."""
    level = [value]
    for _ in range(_DEPTH + 1):
        objects = [each for each in map(_parsed, level) if isinstance(each, dict)]
        yield from objects
        level = [
            child
            for each in objects
            for key, child in each.items()
            if not any(word in key.lower() for word in skipped)
            and (contents or key not in _CONTENTS or isinstance(child, dict))
        ]


def _as_request(body: dict[str, Any]) -> Request | None:
    beside = {
        "system": first_of(body, ("system", "instructions", "system_instruction", "gen_ai.system_instructions")),
        "tools": first_of(body, ("tools", "functions")),
        "chat_template_kwargs": template_args(body),
    }
    if turns := next(filter(None, (_turns(body.get(key)) for key in _CONVERSATION_KEYS)), None):
        return {"messages": turns, **beside}
    is_call = any(key in body for key in ("model", "instructions", *_LIMITS))
    if is_call and isinstance(prompt := first_of(body, ("input", "prompt")), str) and not find_request(prompt):
        return {"prompt": prompt, **beside}
    return None


def template_args(body: dict[str, Any]) -> dict[str, Any]:
    """As vLLM passes them to the chat template."""
    extra = _parsed(body.get("extra_body"))
    given = _parsed(((extra if isinstance(extra, dict) else {}) | body).get("chat_template_kwargs"))
    effort = {"reasoning_effort": body["reasoning_effort"]} if body.get("reasoning_effort") else {}
    return effort | (given if isinstance(given, dict) else {})


def _turns(value: Any) -> list[Any] | None:
    value = _parsed(value)
    if isinstance(value, list) and len(value) == 1 and isinstance(value[0], list):  # LangChain's batch of one
        value = value[0]
    return value if isinstance(value, list) and value and is_message(value[0]) else None


def _answer(value: Any) -> list[Any] | None:
    parsed = _parsed(value)
    is_text = isinstance(value, str) and not (isinstance(parsed, dict) and parsed.keys() & _ENVELOPE_KEYS)
    return structured_answer(value) or ([{"role": "assistant", "content": value}] if is_text else None)


def _api_answer(body: dict[str, Any]) -> list[Any] | None:
    """That of a response of the chat, completions, Responses, Anthropic or Gemini API, or of a LangChain run."""
    choice = next(islice(_dicts(first_of(body, ("choices", "candidates", "generations"))), 1), {})
    details = body.get("incomplete_details")
    reason = first_of(choice | body, ("finish_reason", "finishReason", "stop_reason"))
    if is_message(message := first_of(choice, ("message", "content"))):
        turns = [message]
    elif isinstance(choice.get("text"), str):
        turns = [{"role": "assistant", "content": choice["text"]}]
    elif body.get("type") == "message" and body.get("role") == "assistant":
        turns = [body]
    elif body.get("object") == "response" or "incomplete_details" in body:
        turns, reason = _turns(body.get("output")) or [], details.get("reason") if isinstance(details, dict) else None
    else:
        return None
    return [*turns[:-1], turns[-1] | CUT_OFF] if turns and str(reason).lower() in _LENGTH_REASONS else turns


def _streamed(chunks: list[dict[str, Any]]) -> list[Any] | None:
    """Joins the deltas of a streamed chat completion."""
    choices = [choice for chunk in chunks for choice in _dicts(chunk["choices"]) if not choice.get("index")]
    texts: dict[str, str] = defaultdict(str)
    calls: dict[str, dict[str, str]] = defaultdict(lambda: defaultdict(str))
    for delta in _dicts([choice.get("delta") for choice in choices]):
        _append(texts, delta)
        for call in _dicts(delta.get("tool_calls")):
            for piece in _dicts([{"id": call.get("id")}, call.get("function")]):
                _append(calls[json.dumps(call.get("index"))], piece)
    message = {**texts, "role": "assistant", "tool_calls": list(calls.values())}
    return _api_answer({"choices": [choices[-1] | {"message": message}]}) if choices else None


def _append(texts: dict[str, str], pieces: dict[str, Any]) -> None:
    for key, piece in pieces.items():
        if isinstance(piece, str):
            texts[key] += piece


def _parsed(value: Any) -> Any:
    """Any text is tried, and one that is nested too deeply to be a request is just text."""
    try:
        return unquoted(value)
    except BrokenRow:
        return value


def _dicts(value: Any) -> Iterator[dict[str, Any]]:
    for item in value if isinstance(value, list) else ():
        yield from [item] if isinstance(item, dict) else _dicts(item)


def _number(value: Any) -> float | None:
    """A table's cell holds one as text."""
    try:
        return number if 0 <= (number := float(value)) < 2**31 else None
    except (TypeError, ValueError, OverflowError):
        return None
