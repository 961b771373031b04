"""Finding the request, and its settings, in a record of a gateway, a tracing tool or a batch job.

A request is recognised by its shape, under any keys, and whether it is an object or a JSON string.
"""

import json
import re
from collections.abc import Iterator
from typing import Any

from draftsmith.data.limits import BrokenRow
from draftsmith.data.records.messages import is_message, role_of
from draftsmith.data.records.times import seconds_of
from draftsmith.data.records.values import first_of, unquoted
from draftsmith.data.rows import Logged

_DEPTH = 4  # A request or a response is looked for under at most this many levels of objects.
_HOTTEST = 2  # No API takes a higher temperature, so a higher value is not a sampling setting.
_CONVERSATION_KEYS = ("messages", "contents", "input", "args", "gen_ai.input.messages")
_SYSTEM_KEYS = ("system", "instructions", "system_instruction", "systemInstruction", "gen_ai.system_instructions")
_LIMITS = ("max_completion_tokens", "max_tokens", "max_output_tokens", "max_new_tokens", "maxOutputTokens")
_NUMBERS = {
    "temperature": ("temperature",),
    "max_tokens": _LIMITS,
    "prompt_tokens": ("prompt_tokens", "input_tokens", "promptTokenCount"),
    "answer_tokens": ("completion_tokens", "output_tokens", "candidatesTokenCount"),
}
_TIME_KEYS = (
    *("timestamp", "@timestamp", "Timestamp", "time", "ts", "start_time", "startTime", "startTimeUnixNano"),
    *("start_time_unix_nano", "created_at", "createdAt", "request_time", "datetime", "created", "date"),
)
_FORMAT_KEYS = "response_format", "format"
_GRAMMAR_KEYS = (
    *("structured_outputs", "guided_json", "guided_regex", "guided_choice", "guided_grammar"),
    *("json_schema", "grammar", "ebnf", "responseSchema"),
)
_ANSWER_KEY = re.compile("(?!.*(request|input)).*(response|output|completion|result)", re.IGNORECASE)
_REQUEST_START = re.compile(r'\s*(\{.{0,400}?"messages"\s*:\s*)?\[\s*\{\s*"role"\s*:\s*"(system|developer|user)"', re.S)

Request = dict[str, Any]  # with `messages` or `prompt`, and perhaps `system`, `tools`, `images` and template arguments


def find_request(value: Any) -> Request | None:
    """The outermost request in `value`. Keys whose names suggest an answer are not searched."""
    if turns_in(value):
        return _as_request({"messages": value})
    return next(filter(None, map(_as_request, objects_in(value, answers=False))), None)


def is_damaged_request(value: Any) -> bool:
    """Whether a value in which `find_request` finds nothing was nevertheless meant to be a request."""
    if isinstance(value := parsed(value), str):
        return bool(_REQUEST_START.match(value))
    return isinstance(value, dict) and "model" in value and not value.keys().isdisjoint(("messages", "prompt", "input"))


def request_options(record: dict[str, Any]) -> Request:
    """The tools and template arguments that some tools keep apart, under a key such as `model_parameters`."""
    holders = objects_in(record, answers=False)
    apart = (parsed(value) for holder in holders for key, value in holder.items() if "param" in key.lower())
    options = next((value for value in apart if isinstance(value, dict)), {})
    return {"tools": options.get("tools"), "chat_template_kwargs": template_args(options) | template_args(record)}


def template_args(body: dict[str, Any]) -> dict[str, Any]:
    """The variables that vLLM would pass to the chat template for this request."""
    extra = parsed(body.get("extra_body"))
    given = parsed(((extra if isinstance(extra, dict) else {}) | body).get("chat_template_kwargs"))
    effort = {"reasoning_effort": body["reasoning_effort"]} if body.get("reasoning_effort") else {}
    return effort | (given if isinstance(given, dict) else {})


def logged_fields(record: dict[str, Any]) -> dict[str, Any]:
    """The outermost value under each name, or under one such as `gen_ai.request.temperature`. The request's wins."""
    found: dict[str, Any] = {}
    for holder in (*objects_in(record, answers=False), *objects_in(record)):
        for key, value in sorted(holder.items(), key=lambda item: suggests_answer(item[0])):
            if value is not None:
                found.setdefault(key.rpartition(".")[2], value)
    return found


def logged_time(fields: dict[str, Any]) -> float | None:
    return next(filter(None, (seconds_of(fields[key]) for key in _TIME_KEYS if key in fields)), None)


def logged_settings(record: dict[str, Any]) -> Logged:
    found = logged_fields(record)
    numbers = {field: number(first_of(found, keys)) for field, keys in _NUMBERS.items()}
    if (temperature := numbers.pop("temperature")) and temperature > _HOTTEST:
        temperature = None
    top_p, model, form = number(first_of(found, ("top_p", "topP"))), found.get("model"), first_of(found, _FORMAT_KEYS)
    has_format = isinstance(form := parsed(form), dict) and form.get("type") != "text"
    counts: dict[str, Any] = {field: int(value) if value else None for field, value in numbers.items()}
    return Logged(
        temperature,
        **counts,
        top_p=top_p if top_p and top_p <= 1 else None,
        model=model if isinstance(model, str) else None,
        time=logged_time(found),
        is_structured=has_format or any(map(found.get, _GRAMMAR_KEYS)),
    )


def suggests_answer(key: str) -> bool:
    return bool(_ANSWER_KEY.match(key))


def objects_in(value: Any, answers: bool = True) -> Iterator[dict[str, Any]]:
    """Yield nested objects breadth first. Lists are not entered, so no part of a message is taken for a setting."""
    level = [value]
    for _ in range(_DEPTH + 1):
        objects = [item for item in map(parsed, level) if isinstance(item, dict)]
        yield from objects
        level = [child for holder in objects for key, child in holder.items() if answers or not suggests_answer(key)]


def turns_in(value: Any) -> list[Any] | None:
    """`value` as messages, if one of them has a usual role. A prompt may well be a list of people or of emails."""
    value = parsed(value)
    if isinstance(value, list) and value and isinstance(value[0], list):  # a batch of one, or a call's arguments
        value = value[0]
    return value if isinstance(value, list) and value and is_message(value[0]) and any(map(role_of, value)) else None


def parsed(value: Any) -> Any:
    """Parse text as JSON, even if it was encoded twice. Text that is malformed or nested too deeply stays text."""
    try:
        return unquoted(json.loads(value) if isinstance(value, str) and value.startswith('"{') else value)
    except (BrokenRow, ValueError):
        return value


def number(value: Any) -> float | None:
    """A non-negative number, which may be written as text as in a table's cell. Anything else gives None."""
    try:
        return found if 0 <= (found := float(value)) < 2**31 else None
    except (TypeError, ValueError, OverflowError):
        return None


def _as_request(body: dict[str, Any]) -> Request | None:
    system = parsed(first_of(body, _SYSTEM_KEYS))
    beside = {
        "system": system["parts"] if isinstance(system, dict) and "parts" in system else first_of(body, _SYSTEM_KEYS),
        "tools": first_of(body, ("tools", "functions")),
        "chat_template_kwargs": template_args(body),
        "images": body.get("images"),
    }
    if turns := next(filter(None, (turns_in(body.get(key)) for key in _CONVERSATION_KEYS)), None):
        # Langfuse lists the tools among the messages.
        offered = [turn["content"] for turn in turns if _is_definition(turn)]
        return (
            beside
            | {"messages": [turn for turn in turns if not _is_definition(turn)]}
            | ({"tools": offered} if offered else {})
        )
    prompt, is_call = (
        first_of(body, ("input", "prompt")),
        any(key in body for key in ("model", "instructions", *_LIMITS)),
    )
    prompt = prompt[0] if isinstance(prompt, list) and len(prompt) == 1 else prompt
    return {"prompt": prompt, **beside} if is_call and isinstance(prompt, str) and not find_request(prompt) else None


def _is_definition(turn: Any) -> bool:
    content = turn.get("content") if isinstance(turn, dict) and turn.get("role") == "tool" else None
    return isinstance(content, dict) and content.keys() == {"type", "function"}
