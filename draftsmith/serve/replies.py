"""An answer in OpenAI's shapes, whole or as a stream of events."""

import json
import time
import uuid
from collections.abc import AsyncIterator, Sequence
from itertools import accumulate
from typing import Any

from draftsmith.data.chat.responses import Delta, ResponseReader
from draftsmith.data.records.messages import on_the_wire
from draftsmith.decode.sequence import Request
from draftsmith.decode.stats import Stats
from draftsmith.models.token_bytes import token_bytes
from draftsmith.serve.protocol import Refusal, StreamOptions
from draftsmith.serve.worker import Progress

FAILURES = {
    "error": Refusal(500, "The request failed. The server's log says why."),
    "cancelled": Refusal(503, "The server is stopping."),  # A client that cancelled has gone, and never sees this.
}
_LEAST_LOGPROB = -9999.0  # JSON has no infinity


def failure_of(answers: Sequence[Progress]) -> Refusal | None:
    failures = (
        Refusal(500, answer.error) if answer.error else FAILURES.get(answer.finish_reason or "") for answer in answers
    )
    return next(filter(None, failures), None)


class Choice:
    """One of a request's answers, and how much of it has been sent."""

    def __init__(self, index: int, request: Request, reader: ResponseReader, tokenizer: Any, chat: bool) -> None:
        self.index, self.request, self.reader, self.tokenizer, self.chat = index, request, reader, tokenizer, chat
        self._characters = self._tokens = self._offset = 0
        self._began = self._ended = False

    def whole(self, answer: Progress) -> dict[str, Any]:
        message = self.reader.finish(answer.text)
        calls = on_the_wire(message).get("tool_calls", [])
        sent = _fields(Delta(message["content"], message.get("reasoning_content", "")), calls)
        return self._choice("message", {"role": "assistant", "content": None if calls else ""} | sent, answer)

    def delta(self, answer: Progress) -> dict[str, Any] | None:
        """The next chunk of a stream, if there is anything new. Tool calls are sent whole, in the last chunk."""
        if self._ended:
            return None
        if answer.finish_reason:
            self._ended, message = True, self.reader.finish(answer.text)
            calls = [{"index": at, **call} for at, call in enumerate(on_the_wire(message).get("tool_calls", ()))]
            fields = _fields(self.reader.rest(message), calls)
        else:
            fields = _fields(self.reader.feed(answer.text[self._characters :]), [])
            self._characters = len(answer.text)
        if not (fields or self._ended):
            return None
        opening, self._began = {} if self._began else {"role": "assistant"}, True
        return self._choice("delta", opening | {"content": ""} | fields, answer)

    def _choice(self, key: str, message: dict[str, Any], answer: Progress) -> dict[str, Any]:
        called = "tool_calls" in message and answer.finish_reason == "stop"
        return {
            "index": self.index,
            **({key: message} if self.chat else {"text": message["content"]}),
            "logprobs": None if self.request.sampling.logprobs is None else self._logprobs(answer),
            "finish_reason": "tool_calls" if called else answer.finish_reason,
        }

    def _logprobs(self, answer: Progress) -> dict[str, Any]:
        scored = answer.logprobs[self._tokens :]
        self._tokens += len(scored)
        own = [self._entry(score.token_id, score.logprob) for score in scored]
        tops = [[self._entry(*pair) for pair in score.top.items()] for score in scored]
        if self.chat:
            return {"content": [entry | {"top_logprobs": top} for entry, top in zip(own, tops, strict=True)]}
        *offsets, self._offset = accumulate((len(entry["token"]) for entry in own), initial=self._offset)
        return {
            "tokens": [entry["token"] for entry in own],
            "token_logprobs": [entry["logprob"] for entry in own],
            "top_logprobs": [{entry["token"]: entry["logprob"] for entry in reversed(top)} for top in tops],
            "text_offset": offsets,
        }

    def _entry(self, token: int, logprob: float) -> dict[str, Any]:
        text = self.tokenizer.decode([token])
        return {
            "token": text,
            "logprob": max(_LEAST_LOGPROB, logprob),
            "bytes": token_bytes(self.tokenizer, token, text),
        }


class Reply:
    def __init__(self, model: str, choices: Sequence[Choice]) -> None:
        self.choices, self.chat = choices, choices[0].chat
        self.head = {
            "id": f"{'chatcmpl' if self.chat else 'cmpl'}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": model,
        }

    def whole(self, answers: Sequence[Progress]) -> dict[str, Any]:
        choices = [choice.whole(answer) for choice, answer in zip(self.choices, answers, strict=True)]
        kind = "chat.completion" if self.chat else "text_completion"
        return {**self.head, "object": kind, "choices": choices, "usage": self._usage(answers)}

    async def events(self, updates: AsyncIterator[Sequence[Progress]], options: StreamOptions) -> AsyncIterator[str]:
        head = {**self.head, "object": "chat.completion.chunk" if self.chat else "text_completion"}
        running = options.include_usage and options.continuous_usage_stats
        async for answers in updates:
            if failure := failure_of(answers):
                yield _event(failure.body)
                return
            for choice, answer in zip(self.choices, answers, strict=True):
                if delta := choice.delta(answer):
                    yield _event({**head, "choices": [delta], **({"usage": self._usage(answers)} if running else {})})
        if options.include_usage:
            yield _event({**head, "choices": [], "usage": self._usage(answers)})
        yield "data: [DONE]\n\n"

    def _usage(self, answers: Sequence[Progress]) -> dict[str, Any]:
        prompt, written = len(self.choices[0].request.prompt), sum(answer.tokens for answer in answers)
        stats = sum((answer.stats for answer in answers), Stats())
        return {
            "prompt_tokens": prompt,
            "completion_tokens": written,
            "total_tokens": prompt + written,
            "prompt_tokens_details": {"cached_tokens": answers[0].cached},
            "completion_tokens_details": {
                "accepted_prediction_tokens": stats.accepted,
                "rejected_prediction_tokens": stats.drafted - stats.accepted,
            },
        }


def _fields(delta: Delta, calls: list[dict[str, Any]]) -> dict[str, Any]:
    """vLLM has had both names for reasoning, and clients read either."""
    thought = dict.fromkeys(("reasoning", "reasoning_content"), delta.reasoning)
    return {key: value for key, value in {"content": delta.content, **thought, "tool_calls": calls}.items() if value}


def _event(value: dict[str, Any]) -> str:
    return f"data: {json.dumps(value)}\n\n"  # The JSON is ASCII, so no character of an answer can end the line.
