"""From a request's body to what the decoder is asked."""

from dataclasses import dataclass
from typing import Any

from draftsmith.decode.pairing import Pairing
from draftsmith.decode.sequence import Request
from draftsmith.decode.settings import Sampling
from draftsmith.errors import DraftsmithError
from draftsmith.serve.protocol import ChatBody, CompletionBody, Refusal

_COMPLETION_TOKENS = 16  # OpenAI's default for that route


@dataclass(frozen=True)
class Intake:
    pairing: Pairing
    name: str
    context: int
    defaults: dict[str, Any]  # the sampling flags that the server was started with

    def request(self, body: ChatBody | CompletionBody) -> Request:
        if body.model not in (None, self.name):
            raise Refusal(404, f"This server has only the model {self.name!r}.", "model", "model_not_found")
        chat, config = isinstance(body, ChatBody), self.pairing.target.generation_config
        key, prompt = "messages" if chat else "prompt", self._tokens(body)
        if not prompt:
            raise Refusal(400, "The prompt is empty.", key)
        asked = getattr(body, "max_completion_tokens", None) or body.max_tokens
        if len(prompt) + (asked or 1) > self.context:
            raise Refusal(
                400,
                f"The context holds {self.context:,} tokens, and this request needs {len(prompt):,} for its prompt "
                f"and {asked or 1:,} for its answer. Shorten the prompt, or lower max_tokens.",
                key,
                "context_length_exceeded",
            )
        usual = self.defaults.get("max_new_tokens") or config.max_new_tokens
        length = min(asked or usual or (self.context if chat else _COMPLETION_TOKENS), self.context - len(prompt))
        return Request(prompt, Sampling.resolve(self.defaults | body.sampling() | {"max_new_tokens": length}, config))

    def _tokens(self, body: ChatBody | CompletionBody) -> list[int]:
        target = self.pairing.target
        if isinstance(body, ChatBody):
            try:
                return self.pairing.chat.prompt([message.plain() for message in body.messages])
            except DraftsmithError as error:
                raise Refusal(400, str(error), "messages") from None
        if isinstance(body.prompt, str):
            return target.tokenizer.encode(body.prompt)
        if not all(0 <= token < target.lm.vocab_size for token in body.prompt):
            raise Refusal(400, f"Token ids must be from 0 to {target.lm.vocab_size - 1}.", "prompt")
        return body.prompt
