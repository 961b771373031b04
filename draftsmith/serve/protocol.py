"""OpenAI's requests and errors. An option is either obeyed or refused."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, ValidationInfo, field_validator, model_validator
from pydantic_core import from_json

from draftsmith.options.decoding import MOST_LOGPROBS, Sampling

# Defaults that clients send unasked. They pass even where another value of the option would be refused.
_NEUTRAL: dict[str, Any] = {
    "n": 1,
    "best_of": 1,
    "top_logprobs": 0,
    "tools": [],
    "logit_bias": {},
    "echo": False,
    "store": False,
    "response_format": {"type": "text"},
}
# These say who asks, or how a provider should route or bill, and change no answer.
_IGNORED = {"user", "metadata", "safety_identifier", "prompt_cache_key", "service_tier", "parallel_tool_calls"}
_CONSTRAINTS = "response_format", "structured_outputs", "guided_", "tool_choice"
_MOST_CHOICES = 128

_Stop = Annotated[str, Field(min_length=1, max_length=256)]


class Refusal(Exception):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        kind = "server_error" if status >= 500 else "rate_limit_error" if status == 429 else "invalid_request_error"
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)


class _StreamOptions(_Strict):
    include_usage: bool | None = None


class _Part(_Strict):
    type: Literal["text"]
    text: str


class _Function(_Strict):
    name: str = Field(min_length=1)
    arguments: str | dict[str, Any] = "{}"


class _ToolCall(_Strict):
    id: str | None = None
    type: Literal["function"] = "function"
    index: int | None = None  # left by a client that joined a stream's deltas
    function: _Function


class _Tool(_Strict):
    type: Literal["function"]
    function: dict[str, Any]


class _Message(_Strict):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: list[_Part] | None = None
    name: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[_ToolCall] | None = None
    tool_call_id: str | None = None

    @field_validator("content", mode="before")
    @classmethod
    def _as_parts(cls, content: Any) -> Any:
        return [{"type": "text", "text": content}] if isinstance(content, str) else content

    @model_validator(mode="after")
    def _says_something(self) -> Self:
        if self.content is None and self.role != "assistant":
            raise ValueError("content is required")
        return self

    def plain(self) -> dict[str, Any]:
        return self.model_dump(exclude_none=True) | ({"role": "system"} if self.role == "developer" else {})


class Body(_Strict):
    model: str | None = None
    max_tokens: int | None = Field(default=None, ge=1)
    temperature: float | None = Field(default=None, ge=0, le=100)
    top_p: float | None = Field(default=None, gt=0, le=1)
    top_k: int | None = Field(default=None, ge=-1)
    min_p: float | None = Field(default=None, ge=0, le=1)
    repetition_penalty: float | None = Field(default=None, ge=0.01, le=100)
    presence_penalty: float | None = Field(default=None, ge=-2, le=2)
    frequency_penalty: float | None = Field(default=None, ge=-2, le=2)
    ignore_eos: bool | None = None
    n: int = Field(default=1, ge=1, le=_MOST_CHOICES)
    stop: list[_Stop] | None = Field(default=None, max_length=16)
    seed: int | None = None
    tool_choice: Literal["auto", "none"] = "auto"
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()

    @field_validator("stop", mode="before")
    @classmethod
    def _one_or_many(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    @classmethod
    def read(cls, raw: bytes) -> Self:
        try:
            values = from_json(raw, allow_inf_nan=False)
        except ValueError as error:
            raise Refusal(400, f"The body is not JSON: {error}.") from None
        if not isinstance(values, dict):
            raise Refusal(400, "The body must be a JSON object.")
        asked = {
            key: value
            for key, value in values.items()
            if not (value is None or key in _IGNORED or _NEUTRAL.get(key) == value)
            and not (key == "logprobs" and value is False)
        }
        for key, value in asked.items():
            if key.startswith(_CONSTRAINTS) and not (key == "tool_choice" and value in ("none", "auto")):
                cause = f"This {key:.200} asks for constrained output, which is not supported. Leave it out."
                raise Refusal(400, cause, key[:200], "unsupported_parameter")
        if asked.get("stream_options") and not asked.get("stream"):
            raise Refusal(400, "stream_options needs stream to be true.", "stream_options")
        try:
            return cls.model_validate(asked)
        except ValidationError as error:
            problem = error.errors()[-1]
            key = ".".join(str(part) for part in problem["loc"] if part not in ("str", "list[int]"))[:200]
            if problem["type"] == "extra_forbidden":
                raise Refusal(400, f"{key} is not supported. Leave it out.", key, "unsupported_parameter") from None
            raise Refusal(400, f"{key}: {problem['msg'].removeprefix('Value error, ')}.", key) from None

    def sampling(self) -> dict[str, Any]:
        return self.model_dump(include=set(Sampling.model_fields), exclude_none=True)


class ChatBody(Body):
    messages: list[_Message] = Field(min_length=1)
    max_completion_tokens: int | None = Field(default=None, ge=1)
    tools: list[_Tool] = Field(default_factory=list)
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    reasoning_effort: str | None = None
    logprobs: bool = False
    top_logprobs: int = Field(default=0, ge=0, le=MOST_LOGPROBS)

    @field_validator("top_logprobs")
    @classmethod
    def _with_logprobs(cls, count: int, others: ValidationInfo) -> int:
        if count and not others.data.get("logprobs"):
            raise ValueError("it needs logprobs to be true")
        return count

    def sampling(self) -> dict[str, Any]:
        return super().sampling() | {"logprobs": self.top_logprobs if self.logprobs else None}

    @field_validator("messages", mode="before")
    @classmethod
    def _without_empty_fields(cls, messages: Any) -> Any:
        """Clients send an earlier answer back whole, with `refusal: null` and the like."""
        return _pruned(messages)


class CompletionBody(Body):
    prompt: str | list[int]
    logprobs: int | None = Field(default=None, ge=0, le=MOST_LOGPROBS)

    @field_validator("prompt", mode="before")
    @classmethod
    def _only_one(cls, prompt: Any) -> Any:
        if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list):
            if len(prompt) > 1:
                raise ValueError("several prompts in one request are not supported. Send a request for each")
            return prompt[0]
        return prompt


def _pruned(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_pruned, value))
    if not isinstance(value, dict):
        return value
    kept = {key: each for key, each in value.items() if each not in (None, []) and key != "parsed_arguments"}
    return {key: each if key == "arguments" else _pruned(each) for key, each in kept.items()}
