"""Turning tokens into text as they arrive."""

from collections.abc import Sequence
from typing import Any

from draftsmith.data.images.tokens import with_placeholders

_CONTEXT_TOKENS = 4
_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"


class Transcript:
    """The text of one answer. It only ever grows by whole characters, and ends before a stop string."""

    def __init__(self, tokenizer: Any, prompt: Sequence[int], stop: Sequence[str], special: bool = False) -> None:
        self.tokenizer, self.stop, self.special = tokenizer, stop, special
        self.ends: list[int] = []  # the length of the text after each token, once the text has been read
        self._text = ""
        self._unspelt: list[int | None] = []  # tokens not yet decoded. None marks the end of the answer.
        self.stopped = False
        # Some tokenizers spell a token differently at the start of a text, so each is decoded after those before it.
        self._context = with_placeholders(prompt[-_CONTEXT_TOKENS:])
        self._pending: list[int] = []

    @property
    def text(self) -> str:
        """Tokens are decoded only when the text is read, unless there are stop strings to watch for."""
        unspelt, self._unspelt = self._unspelt, []
        for token in unspelt:
            if token is None:
                self._flush()
            else:
                self._spell(token)
        return self._text

    def add(self, token: int) -> None:
        if self.stop:
            self._spell(token)
        else:
            self._unspelt.append(token)

    def close(self) -> None:
        if self.stop:
            self._flush()
        else:
            self._unspelt.append(None)

    def _spell(self, token: int) -> None:
        self._pending.append(token)
        addition = self._pending_text()
        if addition and not addition.endswith(_INCOMPLETE):
            self._context, self._pending = self._pending, []
            self._append(addition)
        elif (whole := addition.rstrip(_INCOMPLETE)) and any(stop in self._text + whole for stop in self.stop):
            self._flush()
        self.ends.append(len(self._text))

    def _flush(self) -> None:
        """At the end of the answer, append the bytes of a character that was never completed."""
        if self._pending and not self.stopped:
            self._append(self._pending_text())
            self._pending = []

    def settled(self) -> int:
        """The length of the text that cannot turn out to be the start of a stop string."""
        held = (size for stop in self.stop for size in range(1, len(stop)) if self.text.endswith(stop[:size]))
        return len(self.text) - max(held, default=0)

    def _pending_text(self) -> str:
        before, after = (
            self.tokenizer.decode(tokens, skip_special_tokens=not self.special, clean_up_tokenization_spaces=False)
            for tokens in (self._context, self._context + self._pending)
        )
        if not after.startswith(before):  # the prompt ended inside a character
            before = before.rstrip(_INCOMPLETE)
        return after[len(before) :]

    def _append(self, addition: str) -> None:
        known = len(self._text)
        self._text += addition
        found = [at for stop in self.stop if (at := self._text.find(stop, max(0, known - len(stop) + 1))) >= 0]
        if found:
            self._text, self.stopped = self._text[: min(found)], True
