"""Answers from an OpenAI-compatible server."""

import os
import random
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any

import httpx

from draftsmith.data.chat.template import ChatOptions, Tools
from draftsmith.data.rows import Message
from draftsmith.errors import DraftsmithError
from draftsmith.options.decoding import Sampling

KEY_VARIABLE = "OPENAI_API_KEY"
ATTEMPTS = 7
FIRST_WAIT, LONGEST_WAIT = 0.5, 60.0  # seconds
_RETRIED = frozenset({408, 409, 429, *range(500, 600)})
_ABOUT_THE_ROW = frozenset({400, 413, 422})


class RowRefused(Exception):
    """The server will not answer this conversation: it is too long, say."""


class Endpoint:
    """Safe to share between threads."""

    def __init__(self, url: str, model: str, chat: ChatOptions, connections: int) -> None:
        try:
            address = httpx.URL(url)
        except httpx.InvalidURL:
            address = httpx.URL()
        if address.scheme not in ("http", "https") or not address.host:
            raise DraftsmithError("--endpoint takes the server's URL, such as http://localhost:8000/v1.")
        path = address.path.rstrip("/").removesuffix("/chat/completions") or "/v1"
        self._address, self._path = address, path
        self.name = str(address.copy_with(userinfo=b"", query=None))  # either may hold a secret
        self.is_local = address.host in ("localhost", "::1") or address.host.startswith("127.")
        self.model, self.chat = model, chat
        self._key = os.environ.get(KEY_VARIABLE, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise DraftsmithError(f"{KEY_VARIABLE} holds characters that no key has. Set it again.")
        self._closed = threading.Event()
        self._client = httpx.Client(
            headers={"Authorization": f"Bearer {self._key}"} if self._key else {},
            timeout=httpx.Timeout(600, connect=10),
            limits=httpx.Limits(max_connections=connections),
        )

    def close(self) -> None:
        self._closed.set()
        self._client.close()

    def answer(
        self, messages: Sequence[Message], tools: Tools, template_args: Mapping[str, Any], sampling: Sampling
    ) -> Message:
        """The server's message as it sent it, with its `finish_reason`."""
        body = {
            "model": self.model,
            "messages": messages,
            "max_completion_tokens": sampling.max_new_tokens,
            "temperature": sampling.temperature,
            "seed": sampling.seed,
        }
        optional = {"tools": list(tools), "chat_template_kwargs": {**self.chat.template_args, **template_args}}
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

    def complete(self, prompt: Sequence[int], sampling: Sampling) -> int:
        """Have the server continue these tokens. Returns how many it wrote."""
        settings = sampling.model_dump(include={"temperature", "top_p", "top_k", "repetition_penalty", "seed", "stop"})
        settings |= sampling.model_dump(exclude_defaults=True, exclude={"max_new_tokens", "suppress_tokens"})
        if sampling.suppress_tokens:  # OpenAI's API has no such field, and forbids a token with the lowest bias
            settings["logit_bias"] = sampling.logit_bias | dict.fromkeys(sampling.suppress_tokens, -100)
        try:
            return int(self.completion(prompt, sampling.max_new_tokens, settings).json()["usage"]["completion_tokens"])
        except (ValueError, LookupError, TypeError):
            raise DraftsmithError(f"{self.name} did not say how many tokens it wrote. Check the URL.") from None

    def completion(self, prompt: Sequence[int], tokens: int, settings: Mapping[str, Any]) -> httpx.Response:
        body = {"model": self.model, "prompt": list(prompt), "max_tokens": tokens, **settings}
        return self._send(f"{self._path}/completions", body)

    def served_model(self, adapted: bool) -> str:
        """The first that it lists, or for an `adapted` target the adapter, where requests must ask for that."""
        try:
            first, *others = self._send(f"{self._path}/models").json()["data"]
            adapters = [each["id"] for each in others if adapted and each.get("parent")]
            if len(adapters) > 1:
                raise DraftsmithError(f"{self.name} has several adapters. Start it with the target's alone.")
            prefix = f"{first['id']}:" if first.get("owned_by") == "sglang" else ""
            return f"{prefix}{adapters[0]}" if adapters else str(first["id"])
        except (ValueError, LookupError, TypeError, AttributeError):
            raise DraftsmithError(f"{self.name} does not list a model. Check the URL.") from None

    def metrics(self) -> str:
        return self._send(f"{self._path.removesuffix('/v1')}/metrics").text

    def properties(self) -> dict[str, Any]:
        """llama-server's."""
        return dict(self._send(f"{self._path.removesuffix('/v1')}/props").json())

    def _send(self, path: str, body: dict[str, Any] | None = None) -> httpx.Response:
        for attempt in range(ATTEMPTS):
            wait = FIRST_WAIT * 2**attempt * random.uniform(0.5, 1)
            try:
                response = self._client.request(
                    "POST" if body else "GET", self._address.copy_with(path=path), json=body
                )
            except httpx.RequestError as error:
                problem = self._redacted(f"{type(error).__name__}: {error}")
            else:
                if response.is_success:
                    return response
                problem = f"status {response.status_code}: {self._redacted(response.text)}"
                if not _should_retry(response):
                    if response.status_code in _ABOUT_THE_ROW:
                        raise RowRefused(problem)
                    raise DraftsmithError(
                        f"{self.name} answered with {problem}. Check the URL, --target and the key in {KEY_VARIABLE}."
                    )
                wait = asked if (asked := _asked_wait(response.headers)) > 0 else wait
            if attempt + 1 < ATTEMPTS and self._closed.wait(min(wait, LONGEST_WAIT)):
                break
        raise DraftsmithError(
            f"{self.name} failed {ATTEMPTS} times, last with {problem}. Once it is back, run the same command again."
        )

    def _redacted(self, text: str) -> str:
        """Some servers quote the key that they refuse."""
        return " ".join((text.replace(self._key, "[key]") if self._key else text).split())[:300]


def _should_retry(response: httpx.Response) -> bool:
    """As OpenAI's client decides."""
    return {"true": True, "false": False}.get(response.headers.get("x-should-retry"), response.status_code in _RETRIED)


def _asked_wait(headers: httpx.Headers) -> float:
    """In seconds, or 0."""
    for name, seconds in ("retry-after-ms", 1e-3), ("retry-after", 1):
        with suppress(ValueError):
            return float(headers.get(name, "")) * seconds
    with suppress(ValueError):
        return parsedate_to_datetime(headers.get("retry-after", "")).timestamp() - time.time()
    return 0
