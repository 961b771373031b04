"""Finding the answer in a logged record, in whichever API's shape it is."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from draftsmith.data.records.logs import number, objects_in, parsed, suggests_answer, turns_in
from draftsmith.data.records.messages import is_message, role_of
from draftsmith.data.records.values import first_of
from draftsmith.data.rows import CUT_OFF

_TEXT_KEYS = (
    "res",
    "response",
    "response_body",
    "response_text",
    "output",
    "output.value",
    "output_text",
    "completion",
)
_ENVELOPE_KEYS = {"error", "detail", "status_code", "choices", "object", "usage"}  # These mark an API's envelope.
_REASON_KEYS = ("finish_reason", "finishReason", "stop_reason", "done_reason")
_LENGTH_REASONS = ("length", "max_tokens", "max_output_tokens")
_BLOCKS = ("text", "tool_use", "thinking", "redacted_thinking")  # Anthropic's
_EVENTS = ("data: {", "event: ")


def find_answer(record: dict[str, Any], column: str | None) -> list[Any] | None:
    """The turns of the response under a key that suggests one, or else in `column`. A failed request has none."""
    if (number(first_of(record, ("status", "status_code"))) or 0) >= 400:
        return None
    named = [
        value
        for holder in objects_in(record, answers=False)
        for key, value in holder.items()
        if key.lower() in _TEXT_KEYS or (suggests_answer(key) and not isinstance(parsed(value), str))
    ]
    candidates = [record[column], *named] if column else named
    turns = _api_answer(record) if is_response(record) else next(filter(None, map(_answer, candidates)), None)
    return _ended(turns, first_of(record, _REASON_KEYS))


def structured_answer(value: Any) -> list[Any] | None:
    """The turns of an API's response, of its stream of events, or of messages that end in an answer."""
    if isinstance(value, str) and value.startswith(_EVENTS):
        lines = (line.removeprefix("data:") for line in value.split("\n"))
        value = [event for event in map(parsed, lines) if isinstance(event, dict)]
    is_object, value = not isinstance(value, str), parsed(value)
    if isinstance(value, list) and value and len(items := list(_dicts(value))) == len(value):
        if all("choices" in item for item in items):
            return _streamed(items)
        if all(item.get("type") in _BLOCKS for item in items) and (is_object or len(items[0]) > 1):
            return [{"role": "assistant", "content": value}]
    if turns := next(filter(None, map(_api_answer, objects_in(value))), None):
        return turns
    if isinstance(value, dict):
        value = [value] if is_message(value) else first_of(value, ("messages", "message", "output"))
    turns = turns_in([value] if isinstance(value, dict) else value)
    return turns if turns and role_of(turns[-1]) == "assistant" else None


def is_failure(value: Any) -> bool:
    """Whether a response in which `structured_answer` finds nothing is an error, rather than an answer's text."""
    if isinstance(body := parsed(value), dict):
        return not body or not _ENVELOPE_KEYS.isdisjoint(body)
    return isinstance(body, str) and (body.startswith(_EVENTS) or body == "null")


def is_response(body: dict[str, Any]) -> bool:
    """Whether this is an API's response. Multiple-choice datasets also have `choices`, but without messages."""
    choice = next(_dicts(first_of(body, ("choices", "candidates"))), {})
    answers = is_message(first_of(choice, ("message", "content"))) or "finish_reason" in choice
    return answers or body.get("object") == "response"


def holds_response(record: dict[str, Any]) -> bool:
    """Whether the record contains a response. Every row of a batch job's output counts, even if its request failed."""
    return any(map(is_response, objects_in(record))) or {"custom_id", "error"} <= record.keys()


def _answer(value: Any) -> list[Any] | None:
    is_text = isinstance(value, str) and not is_failure(value)
    return structured_answer(value) or ([{"role": "assistant", "content": value}] if is_text else None)


def _api_answer(body: dict[str, Any]) -> list[Any] | None:
    """The answer in a response of the chat, completions, Responses, Anthropic or Gemini API, or in a LangChain run."""
    choice = next(_dicts(first_of(body, ("choices", "candidates", "generations"))), {})
    details = next(_dicts([choice.get("generation_info"), body.get("incomplete_details")]), {})
    if is_message(message := first_of(choice, ("message", "content"))):
        turns = [message]
    elif isinstance(choice.get("text"), str):
        turns = [{"role": "assistant", "content": choice["text"]}]
    elif body.get("type") == "message" and body.get("role") == "assistant":
        turns = [body]
    elif body.get("object") == "response" or "incomplete_details" in body:
        turns = turns_in(body.get("output")) or []
    else:
        return None
    return _ended(turns, first_of(body | choice | details, _REASON_KEYS) or details.get("reason"))


def _ended(turns: list[Any] | None, reason: Any) -> list[Any] | None:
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
                _append(calls[str(call.get("index"))], piece)
    message = {**texts, "role": "assistant", "tool_calls": list(calls.values())}
    return _api_answer({"choices": [choices[-1] | {"message": message}]}) if choices else None


def _append(texts: dict[str, str], pieces: dict[str, Any]) -> None:
    for key, piece in pieces.items():
        if isinstance(piece, str):
            texts[key] += piece


def _dicts(value: Any) -> Iterator[dict[str, Any]]:
    for item in value if isinstance(value, list) else ():
        yield from [item] if isinstance(item, dict) else _dicts(item)
