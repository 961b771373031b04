"""Turning the body of an HTTP request into requests for the engine."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from draftsmith.data.chat.format import ChatFormat
from draftsmith.data.chat.responses import ResponseReader, verbatim_reader
from draftsmith.data.images.image import pixel_count
from draftsmith.data.limits import UnusableRow
from draftsmith.data.records.logs import template_args
from draftsmith.decode.model_pair import ModelPair
from draftsmith.decode.sequence import Request, remaining_context
from draftsmith.errors import DraftsmithError
from draftsmith.options.decoding import Sampling
from draftsmith.options.server import ServerSettings
from draftsmith.serve.protocol import ChatBody, CompletionBody, Refusal

_COMPLETION_TOKENS = 16  # OpenAI's default for that route


@dataclass(frozen=True)
class Intake:
    pair: ModelPair
    name: str
    context: int
    defaults: dict[str, Any]  # the sampling flags that the server was started with
    limits: ServerSettings

    def choices(self, body: ChatBody | CompletionBody) -> list[tuple[Request, ResponseReader]]:
        """A request and a parser for each of the `n` answers."""
        if body.model not in (None, self.name):
            raise Refusal(404, f"This server has only the model {self.name!r}.", "model", "model_not_found")
        chat, config = isinstance(body, ChatBody), self.pair.target.generation_config
        key = "messages" if chat else "prompt"
        try:
            prompt, new_reader = self._tokens(body)
            if len(prompt) < self.context:
                remaining_context(prompt, self.pair.target)
        except DraftsmithError as error:
            raise Refusal(400, str(error), key) from None
        asked = getattr(body, "max_completion_tokens", None) or body.max_tokens
        if len(prompt) + (asked or 1) > self.context:
            excess = (
                "the prompt alone has more. Shorten it."
                if len(prompt) > self.context
                else f"this request needs {len(prompt):,} for its prompt and {asked or 1:,} for its answer. "
                "Shorten the prompt, or lower max_tokens."
            )
            cause = f"The context holds {self.context:,} tokens, and {excess}"
            raise Refusal(400, cause, key, "context_length_exceeded")
        usual = self.defaults.get("max_new_tokens") or config.max_new_tokens
        length = min(asked or usual or (self.context if chat else _COMPLETION_TOKENS), self.context - len(prompt))
        sampling = Sampling.resolve(self.defaults | body.sampling() | {"max_new_tokens": length}, config)
        try:
            sampling.require_known_tokens(self.pair.target.lm.vocab_size)
        except DraftsmithError as error:
            raise Refusal(400, str(error), "logit_bias") from None
        readers = [new_reader() for _ in range(body.n)]
        return [
            (Request(prompt, sampling.for_sequence(index), spells_special=reader.parses), reader)
            for index, reader in enumerate(readers)
        ]

    @cached_property
    def _chat(self) -> ChatFormat:
        """Tokenizing stops once the context is full, since a tokenizer takes hundreds of bytes for each token."""
        return self.pair.target.chat(self.pair.chat.options, longest=self.context)

    def _check_images(self, body: ChatBody) -> None:
        urls = [part.image_url.url for message in body.messages for part in message.content or () if part.image_url]
        if len(urls) > self.limits.max_images:
            raise DraftsmithError(f"A request may have at most {self.limits.max_images} images.")
        try:
            pixels = sum(map(pixel_count, urls))
        except UnusableRow as problem:
            raise DraftsmithError(f"The conversation cannot be used: {problem}.") from None
        if pixels > self.limits.max_image_pixels:
            raise DraftsmithError(f"A request's images may have {self.limits.max_image_pixels:,} pixels. Shrink them.")

    def _tokens(self, body: ChatBody | CompletionBody) -> tuple[list[int], Callable[[], ResponseReader]]:
        if isinstance(body, CompletionBody):
            prompt = self._chat.encode(body.prompt, special=True) if isinstance(body.prompt, str) else body.prompt
            return prompt, verbatim_reader
        self._check_images(body)
        chat, given = self._chat, body.model_dump(include={"tools", "chat_template_kwargs", "reasoning_effort"})
        prompt, tools = chat.request(
            [message.plain() for message in body.messages], given["tools"], template_args(given)
        )
        return prompt, partial(chat.responses.reader, prompt, tools, calls=body.tool_choice != "none")
