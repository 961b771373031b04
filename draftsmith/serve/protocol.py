"""OpenAI's requests, errors and usage. An option is either obeyed or refused."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator
from pydantic_core import from_json

from draftsmith.decode.stats import Stats

# Options that are not implemented, each with the value that asks for nothing. Clients send these unasked.
_NEUTRAL: dict[str, Any] = {
    "n": 1,
    "best_of": 1,
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "min_p": 0,
    "logit_bias": {},
    "top_logprobs": 0,
    "echo": False,
    "store": False,
    "tools": [],
    "response_format": {"type": "text"},
}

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


class _Message(_Strict):
    role: Literal["system", "developer", "user", "assistant"]
    content: list[_Part]
    name: str | None = None

    @field_validator("content", mode="before")
    @classmethod
    def _as_parts(cls, content: Any) -> Any:
        return [{"type": "text", "text": content}] if isinstance(content, str) else content

    def plain(self) -> dict[str, str]:
        role = "system" if self.role == "developer" else self.role
        named = {"name": self.name} if self.name else {}
        return {"role": role, "content": "\n".join(part.text for part in self.content), **named}


class Body(_Strict):
    model: str | None = None
    max_tokens: int | None = Field(default=None, ge=1)
    temperature: float | None = Field(default=None, ge=0, le=100)
    top_p: float | None = Field(default=None, gt=0, le=1)
    top_k: int | None = Field(default=None, ge=-1)
    repetition_penalty: float | None = Field(default=None, ge=0.01, le=100)
    stop: list[_Stop] | None = Field(default=None, max_length=16)
    seed: int | None = None
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    user: str | None = None  # names the caller, and asks for nothing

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
            if not (value is None or _NEUTRAL.get(key) == value or (key == "logprobs" and value is False))
            and not (key == "tool_choice" and value in ("none", "auto"))
        }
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
        keys = {"temperature", "top_p", "top_k", "repetition_penalty", "stop", "seed"}
        return self.model_dump(include=keys, exclude_none=True)


class ChatBody(Body):
    messages: list[_Message] = Field(min_length=1)
    max_completion_tokens: int | None = Field(default=None, ge=1)

    @field_validator("messages", mode="before")
    @classmethod
    def _without_empty_fields(cls, messages: Any) -> Any:
        """Clients send an earlier answer back whole, with `refusal: null` and the like."""
        if not (isinstance(messages, list) and all(isinstance(each, dict) for each in messages)):
            return messages
        return [{key: value for key, value in each.items() if value not in (None, [])} for each in messages]


class CompletionBody(Body):
    prompt: str | list[int]

    @field_validator("prompt", mode="before")
    @classmethod
    def _only_one(cls, prompt: Any) -> Any:
        if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list):
            if len(prompt) > 1:
                raise ValueError("several prompts in one request are not supported. Send a request for each")
            return prompt[0]
        return prompt


def usage(prompt_tokens: int, cached: int, new_tokens: int, stats: Stats) -> dict[str, Any]:
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": new_tokens,
        "total_tokens": prompt_tokens + new_tokens,
        "prompt_tokens_details": {"cached_tokens": cached},
        "completion_tokens_details": {
            "accepted_prediction_tokens": stats.accepted,
            "rejected_prediction_tokens": stats.drafted - stats.accepted,
        },
    }
