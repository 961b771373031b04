"""OpenAI's requests and errors. An option is either obeyed or refused."""

from itertools import islice
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, ValidationInfo, field_validator, model_validator
from pydantic_core import from_json

from draftsmith.options.decoding import MOST_LOGPROBS, Sampling

# Clients send these default values unasked. They are accepted even where any other value would be refused.
_NEUTRAL: dict[str, Any] = {
    "n": 1,
    "best_of": 1,
    "top_logprobs": 0,
    "logit_bias": {},
    "echo": False,
    "suffix": "",
    "modalities": ["text"],
    "verbosity": "medium",
    "response_format": {"type": "text"},
    # The rest are vLLM's.
    "min_tokens": 0,
    "length_penalty": 1,
    "use_beam_search": False,
    "skip_special_tokens": True,
    "spaces_between_special_tokens": True,
    "include_stop_str_in_output": False,
    "add_generation_prompt": True,
    "continue_final_message": False,
}
# These fields change no answer, so they are dropped wherever they occur in a request.
_IGNORED = {
    *("user", "metadata", "safety_identifier", "request_id", "store"),  # who asks, and what a provider should record
    *("service_tier", "priority", "prediction", "parallel_tool_calls", "include_obfuscation"),
    *("cache_control", "cache_prompt", "prompt_cache_key", "prompt_cache_retention"),
    *("prompt_cache_options", "prompt_cache_breakpoint"),
    *("annotations", "parsed", "parsed_arguments", "provider_specific_fields"),  # Clients add these to answers.
}
_CONSTRAINTS = "response_format", "structured_outputs", "guided_", "tool_choice"
_MOST_CHOICES, _MOST_BIASES = 128, 4096

_Stop = Annotated[str, Field(min_length=1, max_length=256)]
_TokenId = Annotated[str, Field(pattern=r"^[0-9]{1,9}$")]  # the keys of a JSON object are strings
_Bias = Annotated[float, Field(ge=-100, le=100)]
_Item = TypeVar("_Item")
_List = Annotated[list[_Item], Field(fail_fast=True)]  # An error for each wrong item would take a kilobyte.


class Refusal(Exception):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        kind = "server_error" if status >= 500 else "rate_limit_error" if status == 429 else "invalid_request_error"
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_idle_fields(cls, values: Any) -> Any:
        """Drop ignored and empty fields, since clients send earlier answers back with `refusal: null` and the like.

        One unknown key is enough to refuse an object, so only the first is kept. Each would become a costly error.
        """
        if not isinstance(values, dict):
            return values
        asked = {key: value for key, value in values.items() if key not in _IGNORED and value not in (None, [])}
        asked |= {key: [] for key, field in cls.model_fields.items() if field.is_required() and values.get(key) == []}
        unknown = (key for key in asked if key not in cls.model_fields)
        return {key: asked[key] for key in (*filter(asked.__contains__, cls.model_fields), *islice(unknown, 1))}


class StreamOptions(_Strict):
    include_usage: bool = False
    continuous_usage_stats: bool = False  # vLLM's: with `include_usage`, every chunk has the usage so far


class _ImageUrl(_Strict):
    url: str
    detail: Literal["auto", "low", "high"] = "auto"  # As in vLLM, the processor alone decides.

    @field_validator("url")
    @classmethod
    def _holds_the_image(cls, url: str) -> str:
        if not url.startswith("data:"):
            raise ValueError("it must be a data URL, since this server reads no file and fetches nothing")
        return url


class _Part(_Strict):
    type: Literal["text", "image_url"]
    text: str | None = None
    image_url: _ImageUrl | None = None

    @model_validator(mode="after")
    def _is_what_it_says(self) -> Self:
        if self.model_fields_set != {"type", self.type}:
            raise ValueError(f"a part of this type has the key {self.type}, and no other")
        return self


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
    content: _List[_Part] | None = None
    name: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: _List[_ToolCall] | None = None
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
    logit_bias: dict[_TokenId, _Bias] | None = None
    ignore_eos: bool | None = None
    n: int = Field(default=1, ge=1, le=_MOST_CHOICES)
    stop: _List[_Stop] | None = Field(default=None, max_length=16)
    seed: int | None = None
    tool_choice: Literal["auto", "none"] = "auto"
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    @field_validator("stop", mode="before")
    @classmethod
    def _one_or_many(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _not_too_many(cls, biases: Any) -> Any:
        """Count the entries first, since pydantic would report every wrong one before it checked their number."""
        if isinstance(biases, dict) and len(biases) > _MOST_BIASES:
            raise ValueError(f"it may have at most {_MOST_BIASES:,} tokens")
        return biases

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
            if not (value is None or _NEUTRAL.get(key) == value or (key == "logprobs" and value is False))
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
    messages: _List[_Message] = Field(min_length=1)
    max_completion_tokens: int | None = Field(default=None, ge=1)
    tools: _List[_Tool] = Field(default_factory=list)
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


class CompletionBody(Body):
    prompt: str | _List[int]
    logprobs: int | None = Field(default=None, ge=0, le=MOST_LOGPROBS)

    @field_validator("prompt", mode="before")
    @classmethod
    def _only_one(cls, prompt: Any) -> Any:
        if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list):
            if len(prompt) > 1:
                raise ValueError("several prompts in one request are not supported. Send a request for each")
            return prompt[0]
        return prompt
