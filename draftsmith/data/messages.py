"""Messages, tool calls and tools in their many spellings -> OpenAI's."""

import ast
import json
import unicodedata
import warnings
from typing import Any

from draftsmith.data.limits import MAX_MESSAGES, TOO_DEEP, BrokenRow, UnusableRow, check_depth
from draftsmith.data.rows import Message

_SPELLINGS = {
    "system": ("system", "developer"),
    "user": ("user", "human", "prompter", "customer"),
    "assistant": ("assistant", "gpt", "chatgpt", "bot", "model", "ai", "bard", "bing", "claude", "agent"),
    "tool": ("tool", "function", "observation", "ipython", "tool_response", "function_response"),
    "call": ("function_call", "tool_call"),  # ShareGPT's role for an assistant turn whose text is a call
}
_ROLES = {spelling: role for role, spellings in _SPELLINGS.items() for spelling in spellings}
_ROLE_KEYS = ("role", "from", "speaker")
_CONTENT_KEYS = ("content", "value", "text", "parts")
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")


def conversation(turns: list[Any]) -> tuple[Message, ...]:
    """Normalise `turns`, leaving out empty system messages and an empty last answer."""
    if len(turns) > MAX_MESSAGES:
        raise BrokenRow(f"the conversation has more than the limit of {MAX_MESSAGES:,} messages. Split it")
    messages = [message for message in map(_message, turns) if message["role"] != "system" or not _is_empty(message)]
    if messages and messages[-1]["role"] == "assistant" and _is_empty(messages[-1]):
        messages.pop()
    if all(map(_is_empty, messages)):
        raise UnusableRow("empty")
    if any(map(_is_empty, messages)):
        raise UnusableRow("an empty message")
    if all(message["role"] != "user" for message in messages):
        raise UnusableRow("no user message")
    return tuple(messages)


def is_message(value: Any) -> bool:
    return isinstance(value, dict) and _first(_lowered(value), _ROLE_KEYS) is not None


def as_text(content: Any) -> str:
    """Parts are joined by newlines, as vLLM joins them. Numbers and objects become their JSON."""
    if content is None or isinstance(content, str):
        return content or ""
    if isinstance(content, bytes):
        raise UnusableRow("content that is not text")
    if _is_part(content):
        return as_text([content])
    if isinstance(content, list) and all(isinstance(part, str) or _is_part(part) for part in content):
        return "\n".join(map(_part_text, content))
    return json.dumps(content, ensure_ascii=False, default=str) if isinstance(content, dict | list) else str(content)


def as_list(value: Any, what: str) -> list[Any]:
    """A list, which a table's cell holds as text."""
    value = _unquoted(value)
    if value is None or value == "":
        return []
    if not isinstance(value, list | dict):
        raise BrokenRow(f"{what} should be a list, not {value!r:.60}")
    return value if isinstance(value, list) else [value]


def tool_definitions(value: Any) -> tuple[dict[str, Any], ...]:
    tools = [_unquoted(tool) for tool in as_list(value, "the tools")]
    if not all(isinstance(tool, dict) for tool in tools):
        raise BrokenRow(f"each tool should be a JSON schema, but the tools are {value!r:.60}")
    return tuple(tool if "type" in tool or "function" in tool else _function(tool) for tool in tools)


def _message(turn: Any) -> Message:
    if not is_message(turn):
        raise BrokenRow(f'a message should look like {{"role": "user", "content": "..."}}, not {turn!r:.60}')
    turn = _lowered(turn)
    spelling = unicodedata.normalize("NFKC", str(_first(turn, _ROLE_KEYS))).strip().rstrip(":.").lower()
    if spelling not in _ROLES:
        raise UnusableRow(f"unknown role {spelling!r:.30}")
    role, content = _ROLES[spelling], _first(turn, _CONTENT_KEYS)
    calls, reasoning = turn.get("tool_calls") or turn.get("function_call"), _first(turn, _REASONING_KEYS)
    if role == "call":
        role, content, calls = "assistant", None, content
    if isinstance(content, list) and (thoughts := [part for part in content if _is_thought(part)]):
        reasoning = [as_text(_first(part, ("thinking", "text"))) for part in thoughts]
        content = [part for part in content if not _is_thought(part)]
    extras = {
        "tool_calls": [_tool_call(call) for call in as_list(calls, "the tool calls")],
        "reasoning_content": as_text(reasoning),
        "tool_call_id": as_text(turn.get("tool_call_id")),
        "name": as_text(turn.get("name")),
    }
    return {"role": role, "content": as_text(content)} | {key: value for key, value in extras.items() if value}


def _tool_call(call: Any) -> dict[str, Any]:
    function = _unquoted(call.get("function") or call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not function.get("name"):
        raise UnusableRow("a tool call without a name")
    arguments = _unquoted(_first(function, ("arguments", "parameters")) or {})
    if not isinstance(arguments, dict):
        raise UnusableRow("tool arguments that are not a JSON object")
    identity = {"id": as_text(call["id"])} if call.get("id") else {}
    return identity | _function({"name": as_text(function["name"]), "arguments": arguments})


def _function(body: dict[str, Any]) -> dict[str, Any]:
    return {"type": "function", "function": body}


def _unquoted(value: Any) -> Any:
    """The list or object that a string spells in JSON, or in Python as pandas writes it. Otherwise, `value`."""
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    for parse in (json.loads, _python_literal):
        try:
            parsed = parse(value)
        except (ValueError, SyntaxError, TypeError):
            continue
        except (RecursionError, MemoryError):
            raise BrokenRow(TOO_DEEP) from None
        check_depth(parsed)
        return parsed
    return value


def _python_literal(text: str) -> Any:
    with warnings.catch_warnings(action="ignore"):  # the compiler warns about odd escapes in the user's text
        return json.loads(json.dumps(ast.literal_eval(text.strip())))


def _is_part(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    kind = str(value.get("type"))
    media = ("text", "image", "audio", "video", "file", "document", "tool_use", "tool_result")
    return value.keys() == {"text"} or kind.removeprefix("input_").removeprefix("output_").removesuffix("_url") in media


def _part_text(part: str | dict[str, Any]) -> str:
    if isinstance(part, str):
        return part
    if not part.get("type", "text").endswith("text"):
        raise UnusableRow("content that is not text")
    return as_text(_first(part, _CONTENT_KEYS))


def _is_thought(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in ("thinking", "reasoning")


def _is_empty(message: Message) -> bool:
    says_more = message["role"] == "tool" or "tool_calls" in message or "reasoning_content" in message
    return not (says_more or message["content"].strip())


def _lowered(mapping: dict[str, Any]) -> dict[str, Any]:
    return {key.strip().lower(): value for key, value in mapping.items()}


def _first(mapping: dict[str, Any], keys: tuple[str, ...]) -> Any:
    return next((mapping[key] for key in keys if mapping.get(key) is not None), None)
