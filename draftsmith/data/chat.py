"""Rows -> token ids and loss masks. All that is known about a chat template is learned by rendering it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from itertools import islice
from typing import Any

from jinja2 import TemplateError
from pydantic import Field, field_validator

from draftsmith.data.rows import NO_TURNS, Example, Message, Row, prompt_length, shared_length
from draftsmith.errors import DraftsmithError
from draftsmith.schema import Schema

Tools = Sequence[dict[str, Any]]

_OPENING_TOKENS = 32
# Stands in for a message's text, to show what the template writes before and after it.
_PROBE = "Draftsmithprobe"
_QUESTION: Message = {"role": "user", "content": "Hello"}
_PROBE_QUESTION: Message = {"role": "user", "content": _PROBE}
_PROBE_ANSWER: Message = {"role": "assistant", "content": _PROBE}
_RESERVED_ARGS = frozenset(
    {"conversation", "messages", "tools", "chat_template", "add_generation_prompt", "continue_final_message"}
    | {"tokenize", "return_dict", "return_tensors", "return_assistant_tokens_mask", "padding", "truncation"}
)


class ChatOptions(Schema):
    """What production traffic adds to every conversation."""

    system_prompt: str | None = None
    tools: list[dict[str, Any]] = Field(default_factory=list)
    template_args: dict[str, Any] = Field(default_factory=dict)

    @field_validator("template_args")
    @classmethod
    def _only_template_variables(cls, args: dict[str, Any]) -> dict[str, Any]:
        if reserved := sorted(args.keys() & _RESERVED_ARGS):
            raise ValueError(f"Draftsmith sets {reserved[0]!r} itself. Give only variables such as enable_thinking")
        return args

    def with_system_prompt(self, messages: Sequence[Message]) -> list[Message]:
        if self.system_prompt is None or any(message["role"] == "system" for message in messages):
            return list(messages)
        return [{"role": "system", "content": self.system_prompt}, *messages]


_NO_OPTIONS = ChatOptions()


class ChatFormat:
    def __init__(self, tokenizer: Any, options: ChatOptions = _NO_OPTIONS) -> None:
        self.tokenizer = tokenizer
        self.options = options
        self.is_chat = bool(tokenizer.chat_template)

    def prompt(self, messages: Sequence[Message], tools: Tools = ()) -> list[int]:
        """The tokens from which a server would have the target answer `messages`."""
        if self.is_chat:
            return self._render(messages, tools, ask=True, tokenize=True)
        return self._encode_document(self._plain_text(messages))

    def row_prompt(self, row: Row, messages: Sequence[Message]) -> list[int]:
        """The prompt for `messages` with the row's tools. An error names the row."""
        with _naming(row):
            return self.prompt(messages, row.tools)

    def first_prompt(self, row: Row) -> list[int]:
        """The prompt of the row's first answer. A document has none, so its opening serves."""
        if row.messages:
            return self.row_prompt(row, row.messages[: _first_question(row) + 1])
        with _naming(row):
            example = self._whole(row)
        length = prompt_length(example.mask) or min(_OPENING_TOKENS, (len(example.tokens) + 1) // 2)
        return list(example.tokens[:length])

    def prompt_key(self, row: Row) -> str:
        """`row.content_key()`, except that rendered text is known by its prompt and not by its answers too."""
        if row.text is None:
            return row.content_key()
        return Row(text=self.tokenizer.decode(self.first_prompt(row))).content_key()

    def examples(self, row: Row) -> list[Example]:
        """The row's own answers, each after the prompt that a server would build for it.

        A turn joins the example before it when its prompt continues that example. It does not when the template
        rewrites history, by dropping earlier reasoning for instance.
        """
        with _naming(row):
            if not row.messages:
                whole = self._whole(row)
                return [whole] if any(whole.mask) else []
            examples: list[Example] = []
            for turn in range(_first_question(row) + 1, len(row.messages)):
                if row.messages[turn]["role"] != "assistant":
                    continue
                prompt = tuple(self.prompt(row.messages[:turn], row.tools))
                if not (answer := tuple(self._answer(row.messages[: turn + 1], row.tools, prompt))):
                    continue
                earlier = NO_TURNS
                if examples and (bridge := self._beyond(examples[-1].tokens, prompt)) is not None:
                    earlier, prompt = examples.pop(), bridge
                examples.append(earlier.with_turn(prompt, answer))
            return examples

    def bridge(self, messages: Sequence[Message], tools: Tools, turn: int, stop: int | None) -> list[int] | None:
        """The tokens from the end of the answer `messages[turn]` to the start of the next, or None if the template
        rewrites that answer or what precedes it.

        Texts are compared, since the tokens that a model writes are often not those that its text is encoded as.
        `stop` is the token that ended the answer. One that was cut off has none, and is closed by the bridge.
        """
        asked, text = self._text(messages[:turn], tools, ask=True), self._text(messages, tools, ask=True)
        answer, rest = messages[turn]["content"], text[len(asked) :].lstrip()
        if not (text.startswith(asked) and rest.startswith(answer.strip())):
            return None
        # Some templates trim an answer, and others keep its white space.
        tokens = self._encode(rest.removeprefix(answer.strip()).removeprefix(answer[len(answer.rstrip()) :]))
        if stop is not None:
            if self._leading_marker(tokens) != stop:
                return None
            tokens = tokens[tokens.index(stop) + 1 :]
        return tokens if _starts_with(self.prompt(messages, tools)[::-1], tokens[::-1]) else None

    @cached_property
    def keeps_history(self) -> bool:
        """Whether a prompt continues the turn before it, even if that has reasoning."""
        answer = {"role": "assistant", "content": f"<think>\nWell.\n</think>\n\n{_PROBE}"}
        return self.bridge([_QUESTION, answer, _QUESTION], (), 1, self._end_of_turn) is not None

    def user_opening(self) -> list[int]:
        """The tokens after which the target, left to write, plays the user."""
        if self.is_chat:
            return self._around_probe([_PROBE_QUESTION], (), ask=True)[0]
        for token in (self.tokenizer.bos_token_id, self.tokenizer.eos_token_id):
            if token is not None:
                return [token]
        raise DraftsmithError("The target has no chat template, BOS or EOS to write prompts from. Give it --data.")

    def user_closing(self) -> int | None:
        """The special token that ends a user's turn, if there is one."""
        return self._leading_marker(self._around_probe([_PROBE_QUESTION], (), ask=True)[1]) if self.is_chat else None

    def _answer(self, messages: Sequence[Message], tools: Tools, prompt: Sequence[int]) -> list[int]:
        """The tokens that the target would write after `prompt` to give the last of `messages`."""
        if self.is_chat:
            tokens = self._render(messages, tools, ask=False, tokenize=True)
        else:
            tokens = self._encode_document(self._plain_text(messages))
        if _starts_with(tokens, prompt):
            answer = tokens[len(prompt) :]
        elif (text := self._text(messages, tools, ask=False)).startswith(
            asked := self._text(messages[:-1], tools, ask=True)
        ):
            # One token spans the seam, but a server has fixed the prompt's tokens before the answer exists.
            answer = self._encode(text[len(asked) :])
        else:
            # The template writes the prompt differently once it is answered: it moves the system prompt, say.
            before, _ = self._around_probe([*messages[:-1], _PROBE_ANSWER], tools, ask=False)
            answer = tokens[shared_length(before, tokens) :]
        if not self.is_chat:
            return answer if not answer or self._end_of_turn is None else [*answer, self._end_of_turn]
        # Generation stops at the end of the turn, so what the template writes after it is not the target's.
        return _through_last(answer, self._end_of_turn) or answer

    def _beyond(self, earlier: tuple[int, ...], prompt: tuple[int, ...]) -> tuple[int, ...] | None:
        """What `prompt` adds to the text of `earlier`, which it may split into other tokens, if it starts with it."""
        if _starts_with(prompt, earlier):
            return prompt[len(earlier) :]
        ends = (at for at, token in enumerate(prompt, start=1) if token == earlier[-1])
        end = next(islice(ends, earlier.count(earlier[-1]) - 1, None), 0)
        return prompt[end:] if self.tokenizer.decode(prompt[:end]) == self.tokenizer.decode(earlier) else None

    def _whole(self, row: Row) -> Example:
        if row.input_ids is None:
            tokens = self._encode_document(row.text or "")
            return Example(tuple(tokens), self._rendered_mask(tokens))
        if outside := [token for token in row.input_ids if not 0 <= token < self._vocabulary_size]:
            raise DraftsmithError(
                f"Token id {outside[0]} is outside the target's vocabulary of {self._vocabulary_size:,}. "
                "Tokenize the data with the target's tokenizer, or give it as text."
            )
        return Example(row.input_ids, row.loss_mask or (True,) * len(row.input_ids))

    def _rendered_mask(self, tokens: list[int]) -> tuple[bool, ...]:
        """The answers, in text that the target's template rendered. In any other text, every token but the first."""
        mask = [False] * len(tokens)
        if self.is_chat and self._end_of_turn is not None and (header := self._header):
            answering = False
            for index, token in enumerate(tokens):
                answering = answering or tokens[max(0, index - len(header)) : index] == header
                mask[index] = answering
                answering = answering and token != self._end_of_turn
            if any(mask) or tokens[-len(header) :] == header:
                return tuple(mask)
        return tuple(index > 0 for index in range(len(tokens)))

    @cached_property
    def _vocabulary_size(self) -> int:
        return max(self.tokenizer.get_vocab().values()) + 1

    @cached_property
    def _markers(self) -> frozenset[int]:
        """The added tokens. Templates use some that are not flagged as special."""
        return frozenset(index for index, token in self.tokenizer.added_tokens_decoder.items() if token.content.strip())

    @cached_property
    def _header(self) -> list[int]:
        """What stands between a user's text and the answer, from the closing token on."""
        before, _ = self._around_probe([_QUESTION, _PROBE_ANSWER, _QUESTION], (), ask=True)
        closed = _through_last(before, self.user_closing())
        return before[len(closed) - 1 :] if closed else []

    @cached_property
    def _end_of_turn(self) -> int | None:
        if not self.is_chat:
            return self.tokenizer.eos_token_id
        _, after = self._around_probe([_QUESTION, _PROBE_ANSWER], (), ask=False)
        return self._leading_marker(after)

    def _leading_marker(self, tokens: list[int]) -> int | None:
        first = next((token for token in tokens if self.tokenizer.decode([token]).strip()), None)
        return first if first in self._markers else None

    def _around_probe(self, messages: Sequence[Message], tools: Tools, *, ask: bool) -> tuple[list[int], list[int]]:
        before, found, after = self._text(messages, tools, ask=ask).rpartition(_PROBE)
        if not found:
            raise DraftsmithError("The target's chat template leaves out a message's text. Check the template.")
        # The tokens before the text are those that do not depend on it: a space may join its first word.
        one, another = self._encode(before + "The"), self._encode(before + "A")
        return one[: shared_length(one, another)], self._encode(after)

    def _text(self, messages: Sequence[Message], tools: Tools, *, ask: bool) -> str:
        return self._render(messages, tools, ask=ask, tokenize=False) if self.is_chat else self._plain_text(messages)

    def _render(self, messages: Sequence[Message], tools: Tools, *, ask: bool, tokenize: bool) -> Any:
        messages = self.options.with_system_prompt(messages)
        try:
            return self.tokenizer.apply_chat_template(
                messages,
                tools=list(tools or self.options.tools) or None,
                add_generation_prompt=ask,
                tokenize=tokenize,
                return_dict=False,
                **self.options.template_args,
            )
        except (TemplateError, TypeError, ValueError) as error:
            roles = ", ".join(str(message.get("role")) for message in messages)
            raise DraftsmithError(
                f"The target's chat template refuses a conversation with the roles [{roles:.200}]: {error}. "
                "Change the messages, or the recipe's `chat` settings, to what this model accepts."
            ) from None

    def _plain_text(self, messages: Sequence[Message]) -> str:
        """The contents, with a blank line wherever they bring no white space of their own."""
        text = ""
        for message in self.options.with_system_prompt(messages):
            content = message["content"]
            text += f"\n\n{content}" if text[-1:].strip() and content[:1].strip() else content
        return text

    def _encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def _encode_document(self, text: str) -> list[int]:
        """With the tokenizer's usual special tokens, unless the text brings its own BOS."""
        has_bos = bool(self.tokenizer.bos_token) and text.startswith(self.tokenizer.bos_token)
        return self.tokenizer.encode(text, add_special_tokens=not has_bos, verbose=False)


@contextmanager
def _naming(row: Row) -> Iterator[None]:
    try:
        yield
    except DraftsmithError as error:
        raise DraftsmithError(f"{row.origin}: {error}" if row.origin else str(error)) from None


def _first_question(row: Row) -> int:
    return [message["role"] for message in row.messages].index("user")


def _through_last(tokens: list[int], token: int | None) -> list[int]:
    """`tokens` up to and including the last `token`, or [] without one."""
    return tokens[: max((index + 1 for index, other in enumerate(tokens) if other == token), default=0)]


def _starts_with(tokens: Sequence[int], prefix: Sequence[int]) -> bool:
    return tuple(tokens[: len(prefix)]) == tuple(prefix)
