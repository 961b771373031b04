"""An answer in OpenAI's shapes, whole or as a stream of events."""

import json
import time
import uuid
from collections.abc import AsyncIterator
from typing import Any

from draftsmith.serve.protocol import Refusal
from draftsmith.serve.worker import Progress

FAILURES = {
    "error": Refusal(500, "The request failed. The server's log says why."),
    "cancelled": Refusal(503, "The server is stopping."),  # or the client has gone, and hears nothing
}


def failure_of(answer: Progress) -> Refusal | None:
    return Refusal(500, answer.error) if answer.error else FAILURES.get(answer.finish_reason or "")


class Reply:
    def __init__(self, model: str, chat: bool) -> None:
        self.chat = chat
        self.head = {
            "id": f"{'chatcmpl' if chat else 'cmpl'}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": model,
        }

    def whole(self, answer: Progress) -> dict[str, Any]:
        content = {"message": {"role": "assistant", "content": answer.text}} if self.chat else {"text": answer.text}
        choices = _choices(content, answer.finish_reason)
        kind = "chat.completion" if self.chat else "text_completion"
        return {**self.head, "object": kind, "choices": choices, "usage": answer.usage}

    async def events(self, updates: AsyncIterator[Progress], with_usage: bool) -> AsyncIterator[str]:
        head = {**self.head, "object": "chat.completion.chunk" if self.chat else "text_completion"}
        sent, role = 0, {"role": "assistant"}
        async for answer in updates:
            if failure := failure_of(answer):
                yield _event(failure.body)
                return
            if (text := answer.text[sent:]) or answer.finish_reason:
                content = {"delta": {**role, "content": text}} if self.chat else {"text": text}
                yield _event({**head, "choices": _choices(content, answer.finish_reason)})
                sent, role = sent + len(text), {}
        if with_usage:
            yield _event({**head, "choices": [], "usage": answer.usage})
        yield "data: [DONE]\n\n"


def _choices(content: dict[str, Any], finish_reason: str | None) -> list[dict[str, Any]]:
    return [{"index": 0, **content, "logprobs": None, "finish_reason": finish_reason}]


def _event(value: dict[str, Any]) -> str:
    return f"data: {json.dumps(value)}\n\n"  # in ASCII, so no character of an answer can end the line
