"""Answers from an OpenAI-compatible server."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import httpx2
import openai

from draftsmith.data.chat.template import ChatOptions, Tools
from draftsmith.data.images.processor import Processor
from draftsmith.data.images.tokens import has_images
from draftsmith.data.rows import Message
from draftsmith.errors import DraftsmithError
from draftsmith.options.decoding import Sampling

KEY_VARIABLE = "OPENAI_API_KEY"
_RETRIES = 6
_USUAL_SECONDS, _CONNECT_SECONDS = 600.0, 10.0
# These are sent even where they are off, because servers have defaults of their own for them.
_ALWAYS_SENT = {"temperature", "top_p", "top_k", "min_p", "repetition_penalty", "seed", "stop"}
_ABOUT_THE_ROW = frozenset({400, 413, 422})
_ONLY_FOR_COMPLETIONS = "return_token_ids", "return_tokens_as_token_ids"
_IMAGE_ROUTE = "takes no images with tokens. That needs vLLM, started with --enable-scale-out."
_BESIDE_SAMPLING = "request_id", "kv_transfer_params"
_PASSING = frozenset({408, 409, 429, *range(500, 600)})


class RowRefused(Exception):
    """The server will not answer this conversation, for example because it is too long."""


class Unreachable(DraftsmithError):
    """The server is down or overloaded, so the same request may succeed later."""

    def __init__(self, message: str, problem: str = "") -> None:
        super().__init__(message)
        self.problem = problem


class NoImageRoute(DraftsmithError):
    """The server is up, and takes no images with tokens."""


def address_of(url: str) -> httpx2.URL:
    try:
        address = httpx2.URL(url)
    except httpx2.InvalidURL:
        address = httpx2.URL()
    if address.scheme not in ("http", "https") or not address.host:
        raise DraftsmithError("--endpoint takes the server's URL, such as http://localhost:8000/v1.")
    return address


class Endpoint:
    """A client that threads may share. The `openai` package retries, follows redirects and obeys `Retry-After`."""

    def __init__(self, url: str, model: str, chat: ChatOptions, connections: int, retries: int = _RETRIES) -> None:
        self._address = address = address_of(url)
        self._path = address.path.rstrip("/").removesuffix("/chat/completions") or "/v1"
        self._root = self._path.removesuffix("/v1")
        self.name = str(address.copy_with(userinfo=b"", query=None))  # Either part may hold a secret.
        self.is_local = address.host in ("localhost", "::1") or address.host.startswith("127.")
        self.model, self.chat = model, chat
        # This gives the server's own fields for our sampling settings, in a sequence of some length.
        self.request_fields: Callable[[dict[str, Any], int], dict[str, Any]] = lambda settings, _: settings
        self.processor: Processor | None = None  # It is the target's, and is needed for tokens with images.
        self._key = os.environ.get(KEY_VARIABLE, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise DraftsmithError(f"{KEY_VARIABLE} holds characters that no key has. Set it again.")
        self._client = openai.OpenAI(
            api_key=self._key or "unused",  # The client insists on a key, even if no request sends it.
            base_url=self.name,
            max_retries=retries,
            http_client=openai.DefaultHttpxClient(limits=httpx2.Limits(max_connections=connections)),
        )

    def close(self) -> None:
        self._client.close()

    def answer(
        self, messages: Sequence[Message], tools: Tools, template_args: Mapping[str, Any], sampling: Sampling
    ) -> Message:
        """Return the server's message as it was sent, with its `finish_reason`."""
        body = {
            "model": self.model,
            "messages": messages,
            "max_completion_tokens": sampling.max_new_tokens,
            "temperature": sampling.temperature,
            "seed": sampling.seed,
        }
        optional = {"tools": list(tools), "chat_template_kwargs": {**self.chat.template_args, **template_args}}
        optional["mm_processor_kwargs"] = self.chat.image_args
        response = self._send(
            f"{self._path}/chat/completions", body | {key: value for key, value in optional.items() if value}
        )
        try:
            choice = response.json()["choices"][0]
            return {**choice["message"], "role": "assistant", "finish_reason": choice.get("finish_reason")}
        except (ValueError, LookupError, TypeError):
            raise DraftsmithError(
                f"{self.name} did not answer with a chat completion: {self._redacted(response.text)}. Check the URL."
            ) from None

    def complete(self, prompt: Sequence[int], sampling: Sampling) -> dict[str, Any]:
        """Have the server continue these tokens. Return its reply, which has `usage.completion_tokens`."""
        settings = sampling.model_dump(include=_ALWAYS_SENT)
        settings |= sampling.model_dump(exclude_defaults=True, exclude={"max_new_tokens", "suppress_tokens"})
        settings["top_k"] = sampling.top_k or -1  # Not every server takes 0 for off.
        if sampling.suppress_tokens:  # OpenAI's API has no such field, and forbids a token with the lowest bias
            settings["logit_bias"] = sampling.logit_bias | dict.fromkeys(sampling.suppress_tokens, -100)
        fields = self.request_fields(settings, len(prompt) + sampling.max_new_tokens)
        try:
            reply = self.completion(prompt, sampling.max_new_tokens, fields).json()
            return {**reply, "usage": {"completion_tokens": int(reply["usage"]["completion_tokens"])}}
        except (ValueError, LookupError, TypeError):
            raise DraftsmithError(f"{self.name} did not say how many tokens it wrote. Check the URL.") from None

    def completion(
        self, prompt: Sequence[int], tokens: int, settings: Mapping[str, Any], seconds: float = _USUAL_SECONDS
    ) -> httpx2.Response:
        if has_images(prompt):
            return self._with_images(prompt, {"max_tokens": tokens, **settings}, seconds)
        body = {"model": self.model, "prompt": list(prompt), "max_tokens": tokens, **settings}
        return self._send(f"{self._path}/completions", body, seconds)

    def models(self) -> list[dict[str, Any]]:
        """Return what the server lists. There is at least one model, and each has an `id`."""
        try:
            if listed := [
                {**model, "id": str(model["id"])} for model in self._send(f"{self._path}/models").json()["data"]
            ]:
                return listed
        except (ValueError, LookupError, TypeError):
            pass
        raise DraftsmithError(f"{self.name} does not list a model. Check the URL.")

    def served_model(self, adapted: bool) -> str:
        """Return the name that requests must give. That is the first listed, or for an `adapted` target its adapter."""
        first, *others = self.models()
        adapters = [model["id"] for model in others if adapted and model.get("parent")]
        if len(adapters) > 1:
            raise DraftsmithError(f"{self.name} has several adapters. Start it with the target's alone.")
        prefix = f"{first['id']}:" if first.get("owned_by") == "sglang" else ""
        return f"{prefix}{adapters[0]}" if adapters else first["id"]

    def check_health(self, seconds: float) -> None:
        """Raise `Unreachable` if the server is silent or reports a failure. A proxy may not know the route."""
        try:
            self._send(f"{self._root}/health", seconds=seconds)
        except Unreachable:
            raise
        except (DraftsmithError, RowRefused):
            return

    def metrics(self, seconds: float = _USUAL_SECONDS) -> str:
        return self._send(f"{self._root}/metrics", seconds=seconds).text

    def properties(self, route: str) -> dict[str, Any]:
        """Return the server's description of itself, which not every engine gives."""
        return dict(self._send(f"{self._root}/{route}").json())

    def _with_images(self, prompt: Sequence[int], settings: Mapping[str, Any], seconds: float) -> httpx2.Response:
        """Only this route of vLLM's takes tokens together with images. Its replies are shaped like completions."""
        assert self.processor is not None
        tokens, images = self.processor.collapsed(prompt)
        sampling = {
            key: value for key, value in settings.items() if key not in (*_ONLY_FOR_COMPLETIONS, *_BESIDE_SAMPLING)
        }
        body = {
            "model": self.model,
            "token_ids": tokens,
            "content_parts": [{"type": "image_url", "url": image.data_url()} for image in images],
            "sampling_params": sampling,
            **{key: settings[key] for key in _BESIDE_SAMPLING if key in settings},
        }
        return self._send(f"{self._root}/inference/v1/generate", body, seconds, _IMAGE_ROUTE)

    def _send(
        self, path: str, body: dict[str, Any] | None = None, seconds: float = _USUAL_SECONDS, if_missing: str = ""
    ) -> httpx2.Response:
        url = str(self._address.copy_with(path=path))
        options: openai.RequestOptions = {
            "headers": {} if self._key else {"Authorization": openai.Omit()},
            "timeout": httpx2.Timeout(seconds, connect=_CONNECT_SECONDS),
        }
        try:
            if body is None:
                return self._client.get(url, cast_to=httpx2.Response, options=options)
            return self._client.post(url, body=body, cast_to=httpx2.Response, options=options)
        except openai.APIConnectionError as error:
            last = error.request
            cause = error.__cause__ or error
            problem = self._redacted(f"{type(cause).__name__}: {cause}")
        except openai.APIStatusError as error:
            last, problem = error.request, f"status {error.status_code}: {self._redacted(error.response.text)}"
            if error.status_code in _ABOUT_THE_ROW:
                raise RowRefused(problem) from None
            if error.status_code == 404 and if_missing:
                raise NoImageRoute(f"{self.name} {if_missing}") from None
            if error.status_code not in _PASSING:
                raise DraftsmithError(
                    f"{self.name} answered with {problem}. Check the URL, --target and the key in {KEY_VARIABLE}."
                ) from None
        tries = 1 + int(last.headers["x-stainless-retry-count"])
        raise Unreachable(
            f"{self.name} failed {tries} times, last with {problem}. Once it is back, run the same command again.",
            problem,
        )

    def _redacted(self, text: str) -> str:
        """Shorten a server's text and remove the key from it, since some servers quote the key that they refuse."""
        return " ".join((text.replace(self._key, "[key]") if self._key else text).split())[:300]
