"""How model families write reasoning and tool calls, as fields of transformers' response templates.

They are used for tokenizers that have no response template of their own.
"""

from typing import Any

Field = dict[str, Any]

VERBATIM: Field = {"content_args": {"strip": False}, "repeats": True, "join": ""}

# The keys are the markers that open reasoning. A marker counts only at the start of an answer.
REASONING: dict[str, Field] = {
    "<think>": {"open_pattern": r"^\s*<think>", "close_pattern": r"</think>\s*"},
    "[THINK]": {"open_pattern": r"^\s*\[THINK\]", "close_pattern": r"\[/THINK\]\s*"},
    "<|channel>": {"open_pattern": r"^\s*<\|channel>thought", "close_pattern": r"<channel\|>\s*"},
}


def _call(opening: str, closing: str, content: str = "json", **arguments: Any) -> Field:
    """A field for tool calls. If `opening` captures the function's name, the body holds only its arguments."""
    field = {"open_pattern": rf"\s*{opening}", "close_pattern": rf"(?:{closing})(?:\s*(?=<|$))?", "repeats": True}
    named = {"name": "{name}", "arguments": "{content}"} if "?P<name>" in opening else "{content}"
    return field | {"content": content, "content_args": arguments, "transform": {"type": "function", "function": named}}


_NAME = r"(?P<name>[\w.-]+)"
_DEEPSEEK, _END_DEEPSEEK = (
    "(?:<｜tool▁calls▁begin｜>)?<｜tool▁call▁begin｜>",
    "<｜tool▁call▁end｜>(?:<｜tool▁calls▁end｜>)?",
)
CALLS: dict[str, Field] = {
    "Hermes": _call("<tool_call>", "</tool_call>"),
    "Qwen's XML": _call(
        rf"<tool_call>\s*<function={_NAME}>",
        "</tool_call>",
        "xml-inline",
        tag_pattern=r"<parameter=(?P<key>[^>]+)>\n?(?P<value>.*?)\n?</parameter>",
    ),
    "GLM": _call(
        rf"<tool_call>{_NAME}",
        "</tool_call>",
        "xml-inline",
        tag_pattern=r"<arg_key>(?P<key>.*?)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>",
    ),
    "Llama": _call(r'^\s*(?:<\|python_tag\|>)?(?=\{[^{]*"parameters"\s*:)', r"<\|eo[tm]_id\|>"),
    "Mistral": _call(rf"\[TOOL_CALLS\]{_NAME}\[ARGS\]", r"</s>|(?=\[TOOL_CALLS\])"),
    "DeepSeek-V3": _call(rf"{_DEEPSEEK}function<｜tool▁sep｜>{_NAME}\s*```json", rf"```\s*{_END_DEEPSEEK}"),
    "DeepSeek-V3.1": _call(f"{_DEEPSEEK}{_NAME}<｜tool▁sep｜>", _END_DEEPSEEK),
    "Gemma 4": _call(
        rf"<\|tool_call>call:{_NAME}", r"<tool_call\|>", unquoted_keys=True, string_delims=[['<|"|>', '<|"|>']]
    ),
}

_TO_BODY = r"(?:(?!<\|message\|>).)*<\|message\|>"


def _channels(thought: str, text: str, call: Field, closing: str) -> dict[str, Field]:
    parts = {"reasoning_content": thought, "content": text}
    fields = {name: VERBATIM | {"open_pattern": opening, "close_pattern": closing} for name, opening in parts.items()}
    return fields | {"tool_calls": call}


_END_HARMONY, _END_MUSE, _END_INKLING = r"<\|(?:end|return|call)\|>", r"<\|eo[mt]\|>", r"<\|end_message\|>"
# These families write every part in its own channel. Each key is a marker that identifies the family's chat template.
CHANNELS: dict[str, dict[str, Field]] = {
    "<|channel|>final": _channels(  # gpt-oss, which names a call's recipient before the channel or after it
        r"<\|channel\|>analysis<\|message\|>",
        rf"<\|channel\|>(?:final|commentary)(?! to=){_TO_BODY}",
        _call(rf"(?:<\|channel\|>\w+ )?to=(?:functions\.)?{_NAME}{_TO_BODY}", _END_HARMONY),
        _END_HARMONY,
    ),
    "<atem:invoke": _channels(  # Muse
        r"to=self<\|message\|>",
        r"to=(?:user|commentary)<\|message\|>",
        _call(
            rf'<atem:invoke name="{_NAME}">',
            "</atem:invoke>",
            "xml-inline",
            tag_pattern=r'<atem:parameter name="(?P<key>[^"]+)">(?P<value>.*?)</atem:parameter>',
        ),
        _END_MUSE,
    ),
    "<|content_thinking|>": _channels(  # Inkling
        r"<\|content_thinking\|>",
        r"<\|content_text\|>",
        _call(r"<\|content_invoke_tool_json\|>", _END_INKLING),
        _END_INKLING,
    ),
}
