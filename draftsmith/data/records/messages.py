"""Converting the many forms of messages, tool calls and tools into those of OpenAI's chat API."""

import json
import unicodedata
from collections.abc import Iterator, Mapping
from typing import Any

from draftsmith.data.limits import MAX_MESSAGES, BrokenRow, UnusableRow
from draftsmith.data.records.image_parts import Unread, image_part
from draftsmith.data.records.values import as_list, first_of, unquoted
from draftsmith.data.rows import CUT_OFF, PARTS, Message, as_sent, is_cut_off, text_of

UNKNOWN_ROLE = "unknown role"
_SPELLINGS = {
    "system": ("system", "developer"),
    "user": ("user", "human", "prompter", "customer"),
    "assistant": ("assistant", "gpt", "chatgpt", "bot", "model", "ai", "bard", "bing", "claude", "agent"),
    "tool": ("tool", "function", "observation", "ipython", "tool_response", "function_response"),
    "call": ("function_call", "tool_call"),  # ShareGPT's role for an assistant turn whose text is a call
}
_ROLES = {spelling: role for role, spellings in _SPELLINGS.items() for spelling in spellings}
_ROLE_KEYS = ("role", "from", "speaker")
_CONTENT_KEYS = (PARTS, "content", "value", "text", "parts")
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")

# The types of blocks in Anthropic's, the Responses API's and OpenTelemetry's messages.
_THOUGHTS = ("thinking", "reasoning", "redacted_thinking")
_CALLS = ("tool_use", "function_call", "tool_call")
_RESULTS = ("tool_result", "function_call_output", "tool_call_response")
_BLOCKS = _THOUGHTS, _CALLS, _RESULTS
_MEDIA = ("text", "image", "audio", "video", "file", "document", "server_tool_use")
_LANGCHAIN_TYPES = {
    "system": "system",
    "human": "user",
    "ai": "assistant",
    "AIMessageChunk": "assistant",
    "tool": "tool",
}


def conversation(turns: list[Any], roles: Mapping[str, str]) -> tuple[Message, ...]:
    """Normalise `turns`, leaving out empty system messages and an empty last answer."""
    if len(turns) > MAX_MESSAGES:
        raise BrokenRow(f"the conversation has more than the limit of {MAX_MESSAGES:,} messages. Split it")
    messages = [
        message for message in normalised(turns, roles) if message["role"] != "system" or not _is_empty(message)
    ]
    if messages and messages[-1]["role"] == "assistant" and _is_empty(messages[-1]):
        messages.pop()
    if all(map(_is_empty, messages)):
        raise UnusableRow("empty")
    if any(map(_is_empty, messages)):
        raise UnusableRow("an empty message")
    if all(message["role"] != "user" for message in messages):
        raise UnusableRow("no user message")
    return tuple(messages)


def normalised(turns: list[Any], roles: Mapping[str, str] | None = None) -> list[Message]:
    """`roles` maps further spellings to roles."""
    known = _ROLES | {_spelling(name): role for name, role in roles.items()} if roles else _ROLES
    return [message for turn in _gathered(turns) for message in _messages(turn, known)]


def is_message(value: Any) -> bool:
    """The Responses API lists reasoning, calls and results alongside its messages, so those count as messages too."""
    return _named_role(value) is not None or role_of(value) is not None


def role_of(value: Any) -> str | None:
    """None unless it is a message with one of the usual roles."""
    if (named := _named_role(value)) is not None:
        return _ROLES.get(_spelling(named))
    kind = _kind(value) or ""
    return "tool" if kind in _RESULTS else "assistant" if kind in (*_THOUGHTS, *_CALLS) or _is_provided(kind) else None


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


def tool_definitions(value: Any) -> tuple[dict[str, Any], ...]:
    tools = [unquoted(tool) for tool in as_list(value, "the tools")]
    if not all(isinstance(tool, dict) for tool in tools):
        raise BrokenRow(f"each tool should be a JSON schema, but the tools are {value!r:.60}")
    return tuple(map(_tool, tools))


def from_client(message: Mapping[str, Any]) -> Message:
    """A request's message as templates take it. Its role and any further keys stay as they are."""
    *results, known = _messages({**message, "role": "user", "tool_calls": None}, _ROLES)
    if calls := as_list(message.get("tool_calls"), "the tool calls"):
        known["tool_calls"] = [tool_call(call, strict=False) for call in calls]
    if results or known["role"] == "tool":
        raise UnusableRow("a tool's result among its parts. Give each as a message with the role tool")
    return (
        {key: value for key, value in message.items() if value and key not in (*REASONING_KEYS, "images", "image")}
        | known
        | {"role": message["role"]}
    )


def on_the_wire(message: Message) -> Message:
    """The message as OpenAI's API sends it, with each tool call's arguments as a JSON string."""
    calls = [
        {"id": f"call_{number}", **call, "function": {**call["function"], "arguments": arguments}}
        for number, call in enumerate(message.get("tool_calls", ()))
        for arguments in [_as_json(call["function"]["arguments"])]
    ]
    return as_sent(message) | ({"tool_calls": calls} if calls else {})


def tool_call(call: Any, strict: bool = True) -> dict[str, Any]:
    """Unless `strict`, malformed arguments are kept as text, since agents send a bad call back with its error."""
    function = unquoted(call.get("function") or call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not function.get("name"):
        raise UnusableRow("a tool call without a name")
    arguments = unquoted(first_of(function, ("arguments", "parameters", "input", "args")) or {})
    if strict and not isinstance(arguments, dict):
        raise UnusableRow("tool arguments that are not a JSON object")
    identity = {"id": name} if (name := as_text(first_of(call, ("call_id", "id")))) else {}
    return identity | _function({"name": as_text(function["name"]), "arguments": arguments})


def _gathered(turns: list[Any]) -> list[dict[str, Any]]:
    """Join the Responses API's separate items of one answer into one message, as its blocks."""
    gathered: list[dict[str, Any]] = []
    blocks: list[Any] = []  # the content of the last message, while further items may join it
    for turn in turns:
        if not is_message(turn):
            raise BrokenRow(f'a message should look like {{"role": "user", "content": "..."}}, not {turn!r:.60}')
        kind, role = _kind(turn), _named_role(turn)
        if role is None and _is_provided(kind or ""):
            raise UnusableRow("a tool that the provider ran")
        if role is None and kind in _RESULTS:
            gathered.append({"role": "user", "content": [turn]})
        elif role is None or (role == "assistant" and (kind == "message" or blocks)):
            if not blocks:
                gathered.append({"role": "assistant", "content": blocks})
            content = turn if role is None else turn.get("content")
            blocks += content if isinstance(content, list) else [content or ""]
            gathered[-1] |= {key: turn[key] for key in CUT_OFF if key in turn}
            continue
        else:
            gathered.append(
                _lowered(_unserialised(turn) | {key: turn[key] for key in CUT_OFF if key in turn}) | {"role": role}
            )
        blocks = []
    return gathered


def _messages(turn: dict[str, Any], roles: Mapping[str, str]) -> Iterator[Message]:
    """Convert one turn. Each tool result among its blocks becomes a message of its own."""
    if (role := roles.get(_spelling(turn["role"]))) is None:
        raise UnusableRow(f"{UNKNOWN_ROLE} {_spelling(turn['role'])!r:.30}")
    content, calls = first_of(turn, _CONTENT_KEYS), turn.get("tool_calls") or turn.get("function_call")
    reasoning = first_of(turn, REASONING_KEYS)
    if role == "call":
        role, content, calls = "assistant", None, content
    if isinstance(content, list):
        thoughts, called, results = ([block for block in content if _kind(block) in kinds] for kinds in _BLOCKS)
        content = [block for block in content if not any(_kind(block) in kinds for kinds in _BLOCKS)]
        reasoning, calls = list(filter(None, map(_thought, thoughts))) or reasoning, calls or called
        yield from map(_result, results)
        if results and not content:
            return
    extras = {
        "tool_calls": [tool_call(call) for call in as_list(calls, "the tool calls")],
        "reasoning_content": as_text(reasoning),
        "tool_call_id": as_text(turn.get("tool_call_id")),
        "name": as_text(turn.get("name")),
    }
    message: Message = _said(role, content, first_of(turn, ("images", "image")) if role == "user" else None) | {
        key: part for key, part in extras.items() if part
    }
    if role == "assistant":
        message |= ({"weight": 0} if turn.get("weight") == 0 else {}) | (CUT_OFF if is_cut_off(turn) else {})
    yield message


def _said(role: str, content: Any, attached: Any = None) -> Message:
    """`attached` are the images that Ollama lists beside a message's content."""
    given: list[Any] = [Unread(image) for image in (attached if isinstance(attached, list) else [attached]) if image]
    given += content if isinstance(content, list | tuple) else [content]
    images = list(map(image_part, given))
    # A tool may return a list of objects, of which one happens to look like an image part.
    is_data = any(
        not (image or _is_part(part)) for image, part in zip(images, given, strict=True) if isinstance(part, dict)
    )
    if not any(images) or (is_data and role == "tool"):
        return {"role": role, "content": as_text(content)}
    if role not in ("user", "tool"):
        raise UnusableRow("an image outside a user's or a tool's message")
    parts = tuple(filter(None, (image or as_text(part) for image, part in zip(images, given, strict=True))))
    return {"role": role, "content": text_of(parts), PARTS: parts}


def _thought(block: dict[str, Any]) -> str:
    """A summary of reasoning is not what the model wrote, so it is left out."""
    return as_text(first_of(block, ("thinking", "text", "content")))


def _result(block: dict[str, Any]) -> Message:
    call = as_text(first_of(block, ("tool_use_id", "call_id", "id")))
    content = first_of(block, ("content", "output", "response", "result"))
    return _said("tool", content) | ({"tool_call_id": call} if call else {})


def _tool(tool: dict[str, Any]) -> dict[str, Any]:
    """Nest the function, which Anthropic's and the Responses API do not. A provider's built-in tool stays as it is."""
    if "function" in tool or tool.get("type", "function") not in ("function", "custom"):
        return tool
    kept = (key for key in tool if key not in ("type", "cache_control"))
    return _function({"parameters" if key == "input_schema" else key: tool[key] for key in kept})


def _as_json(arguments: Any) -> str:
    return arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)


def _function(body: dict[str, Any]) -> dict[str, Any]:
    return {"type": "function", "function": body}


def _named_role(value: Any) -> Any:
    if not isinstance(value, dict):
        return None
    if (role := first_of(_lowered(value), _ROLE_KEYS)) is not None:
        return role
    fields = _unserialised(value)
    return _LANGCHAIN_TYPES.get(_kind(fields) or "") if "content" in fields else None


def _unserialised(turn: dict[str, Any]) -> dict[str, Any]:
    """LangChain saves a message as the arguments of its constructor, or as its type and its data."""
    fields = turn.get("kwargs") if "lc" in turn else turn.get("data") if turn.keys() == {"type", "data"} else turn
    if not isinstance(fields, dict):
        return turn
    further = fields.get("additional_kwargs")
    return (further if isinstance(further, dict) else {}) | {"type": turn.get("type")} | fields


def _is_provided(kind: str) -> bool:
    """Whether the provider ran this tool itself, as with `web_search_call`. The log then lacks its result."""
    return kind.endswith(("_call", "_call_output", "_list_tools", "_reference")) and kind not in (*_CALLS, *_RESULTS)


def _spelling(role: Any) -> str:
    return unicodedata.normalize("NFKC", str(role)).strip().rstrip(":.").lower()


def _kind(value: Any) -> str | None:
    return str(value.get("type")) if isinstance(value, dict) else None


def _is_part(value: Any) -> bool:
    if not (kind := _kind(value)):
        return False
    plain = kind.removeprefix("input_").removeprefix("output_").removeprefix("reasoning_").removesuffix("_url")
    return value.keys() == {"text"} or plain in (*_MEDIA, "refusal")


def _part_text(part: str | dict[str, Any]) -> str:
    if isinstance(part, str):
        return part
    if not part.get("type", "text").endswith(("text", "refusal")):
        raise UnusableRow("content that is not text")
    return as_text(first_of(part, (*_CONTENT_KEYS, "refusal")))


def _is_empty(message: Message) -> bool:
    says_more = (
        message["role"] == "tool" or "tool_calls" in message or "reasoning_content" in message or PARTS in message
    )
    return not (says_more or message["content"].strip())


def _lowered(mapping: dict[str, Any]) -> dict[str, Any]:
    return {key.strip().lower(): value for key, value in mapping.items()}
