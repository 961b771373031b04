"""Turning rows into prompts, and into token ids with their loss masks."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from functools import cached_property
from typing import Any

from draftsmith.data.chat.responses import ResponseFormat
from draftsmith.data.chat.template import ANSWER, PROBE, QUESTION, ChatOptions, ChatTemplate, Tools
from draftsmith.data.chat.turns import Turns, copied, first_question
from draftsmith.data.counts import Counts
from draftsmith.data.images.image import NO_FILES, Files
from draftsmith.data.images.processor import Processor
from draftsmith.data.limits import BrokenRow, TemplateRefusal, UnusableRow
from draftsmith.data.readers.encoding import Encoder
from draftsmith.data.records.image_parts import with_images
from draftsmith.data.records.messages import from_client, tool_definitions
from draftsmith.data.records.rendered import Landmarks
from draftsmith.data.rows import Example, Message, Row, images_in, prompt_length, shared_length
from draftsmith.errors import DraftsmithError
from draftsmith.progress import warn

_OPENING_TOKENS = 32
_NO_OPTIONS = ChatOptions()


class ChatFormat:
    """Tokenizing stops soon after `longest` tokens. Templates that print the date get `date` instead of today's."""

    def __init__(
        self,
        tokenizer: Any,
        options: ChatOptions = _NO_OPTIONS,
        longest: int | None = None,
        date: datetime | None = None,
        processor: Processor | None = None,  # Without one, conversations with images are refused.
    ) -> None:
        self.tokenizer, self.options = tokenizer, options
        self.template, self.encode = ChatTemplate(tokenizer, options, date, processor), Encoder(tokenizer, longest)
        self.responses, self.is_chat = ResponseFormat(self.template), self.template.is_chat

    def prompt(
        self, messages: Sequence[Message], tools: Tools = (), template_args: Mapping[str, Any] | None = None
    ) -> list[int]:
        """The tokens from which a server would have the target answer `messages`."""
        text = self.template.render(messages, tools, template_args, ask=True)
        return self._encoder(messages)(text) if self.is_chat else self.encode.document(text)

    def request(
        self,
        messages: Sequence[Mapping[str, Any]],
        tools: Any,
        template_args: Mapping[str, Any] | None,
        files: Files = NO_FILES,
    ) -> tuple[list[int], Tools]:
        """The prompt and the tools of a client's request."""
        try:
            given, offered = with_images(list(map(from_client, messages)), (), files), tool_definitions(tools)
        except (UnusableRow, BrokenRow) as problem:
            raise DraftsmithError(f"The conversation cannot be used: {problem}.") from None
        prompt = self.prompt(given, offered, template_args)
        if offered and (problem_with_tools := self._problem_with_tools):
            self._problem_with_tools = None  # Warn only once.
            warn(problem_with_tools)
        return prompt, offered or self.options.tools

    def row_prompt(self, row: Row, messages: Sequence[Message]) -> list[int]:
        return self.prompt(messages, row.tools, row.template_args)

    def first_prompt(self, row: Row) -> list[int]:
        """The prompt of the row's first answer. A document has none, so its opening serves."""
        if row.messages:
            return self.row_prompt(row, row.messages[: first_question(row.messages) + 1])
        example = self._whole(row)
        length = prompt_length(example.mask) or min(_OPENING_TOKENS, (len(example.tokens) + 1) // 2)
        return list(example.tokens[:length])

    def prompt_key(self, row: Row) -> str:
        """Like `row.content_key()`, but rendered text is identified by its prompt alone, without its answers."""
        if row.text is None:
            return row.content_key()
        return Row(text=self.tokenizer.decode(self.first_prompt(row))).content_key()

    def turns(self, row: Row) -> Turns:
        return Turns(self.template, self._encoder(row.messages), row)

    def examples(self, row: Row) -> tuple[list[Example], Counts]:
        """The row's own answers, and what was left out of them. There are none if the template refuses the row."""
        if not row.messages:
            whole = self._whole(row)
            return [whole] * any(whole.mask), Counts()
        try:
            turns = copied(self.template, self._encoder(row.messages), row)
        except TemplateRefusal as refusal:
            return [], Counts(skipped=Counter([refusal.reason]))
        return turns.examples(), turns.counts + Counts(dropped=self.unprinted(row))

    def unprinted(self, row: Row) -> Counter[str]:
        """What the template leaves out of the row's prompts."""
        system = any(message["role"] == "system" for message in self.options.with_system_prompt(row.messages))
        lost = {
            "system prompts": system and not self.template.prints_system_prompt,
            "lists of tools": bool(row.tools or self.options.tools) and not self.template.prints_tools,
        }
        return Counter(name for name, is_lost in lost.items() if is_lost)

    def message(self, prompt: list[int], answer: list[int], tools: Tools = ()) -> Message:
        """What a client would receive of an answer, and would send back in its next request."""
        reader = self.responses.reader(prompt, tools or self.options.tools)
        return reader.finish(self.encode.spell(prompt, answer, special=reader.parses))

    @cached_property
    def keeps_history(self) -> bool:
        """Whether the template keeps earlier turns unchanged in later prompts, even if they have reasoning."""
        thoughtful = ANSWER | {"content": f"<think>\nWell.\n</think>\n\n{PROBE}"}
        return len(ChatFormat(self.tokenizer, self.options).examples(Row((QUESTION, thoughtful) * 2))[0]) == 1

    def user_opening(self) -> list[int]:
        """The tokens that open a user's turn. Continuing from them, the target writes a prompt of its own."""
        if self.is_chat:
            # A final space may be tokenized with the first word, so keep only the tokens that two words share.
            one, another = (self.encode(self._around_question()[0] + word) for word in ("The", "A"))
            return one[: shared_length(one, another)]
        for token in (self.tokenizer.bos_token_id, self.tokenizer.eos_token_id):
            if token is not None:
                return [token]
        raise DraftsmithError("The target has no chat template, BOS or EOS to write prompts from. Give it --data.")

    def between_turns(self) -> list[int]:
        """The tokens between an answer's text and the next question's. Documents are parted as they are opened."""
        if not self.is_chat:
            return self.user_opening()
        probes = ANSWER | {"content": PROBE}, QUESTION | {"content": PROBE}
        return self.encode(self.template.render([QUESTION, *probes], ask=True).split(PROBE)[-2])

    def user_closing(self) -> int | None:
        """The special token that ends a user's turn, if there is one."""
        markers = self.template.leading_markers(self._around_question()[1]) if self.is_chat else []
        return self.tokenizer.convert_tokens_to_ids(markers[0]) if markers else None

    @cached_property
    def _problem_with_tools(self) -> str | None:
        if not self.template.prints_tools:
            return "The target's chat template prints no list of tools, so the target does not see those of a request."
        if not self.responses.reads_calls:
            return "The target's tool calls stay in the content, since its tokenizer has no response_template for them."
        return None

    def _encoder(self, messages: Sequence[Message]) -> Encoder:
        if not ((processor := self.template.processor) and (images := images_in(messages))):
            return self.encode
        return replace(self.encode, images=lambda index: processor.expansion(images[index], self.options.image_args))

    def _around_question(self) -> tuple[str, str]:
        before, found, after = self.template.render([QUESTION | {"content": PROBE}], ask=True).rpartition(PROBE)
        if not found:
            raise DraftsmithError("The target's chat template leaves out a message's text. Check the template.")
        return before, after

    def _whole(self, row: Row) -> Example:
        """Supervise the answers in text that the target's template rendered, and otherwise all but the first token."""
        if row.input_ids is None:
            tokens, marks = self.encode.document(row.text or ""), self._landmarks
            is_rendered = marks and self.tokenizer.decode(marks.header).rstrip() in (row.text or "")
            mask = marks.mask(tokens) if marks and is_rendered else tuple(index > 0 for index in range(len(tokens)))
            return Example(tuple(tokens), mask)
        if outside := [token for token in row.input_ids if not 0 <= token < self._vocabulary_size]:
            raise DraftsmithError(
                f"{row.origin}: Token id {outside[0]} is outside the target's vocabulary of {self._vocabulary_size:,}. "
                "Tokenize the data with the target's tokenizer, or give it as text."
            )
        return Example(row.input_ids, row.loss_mask or (True,) * len(row.input_ids))

    @cached_property
    def _landmarks(self) -> Landmarks | None:
        """None unless the template marks its turns with special tokens."""
        marks = Landmarks.of(self.template, Encoder(self.tokenizer)) if self.is_chat else None
        return marks if marks and marks.stops and marks.header and self.user_closing() is not None else None

    @cached_property
    def _vocabulary_size(self) -> int:
        return max(self.tokenizer.get_vocab().values()) + 1
