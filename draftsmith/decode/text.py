"""Turning tokens into text as they arrive."""

from collections.abc import Sequence
from typing import Any

_CONTEXT_TOKENS = 4
_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"


class Transcript:
    """The text of one answer. It only ever grows by whole characters, and ends before a stop string."""

    def __init__(self, tokenizer: Any, prompt: Sequence[int], stop: Sequence[str]) -> None:
        self.tokenizer, self.stop = tokenizer, stop
        self.text = ""
        self.ends: list[int] = []  # the length of the text after each token
        self.stopped = False
        # Some tokenizers spell a token differently at the start of a text, so each is decoded after those before it.
        self._context = list(prompt[-_CONTEXT_TOKENS:])
        self._pending: list[int] = []

    def add(self, token: int) -> None:
        self._pending.append(token)
        addition = self._pending_text()
        if addition and not addition.endswith(_INCOMPLETE):
            self._context, self._pending = self._pending, []
            self._append(addition)
        elif (whole := addition.rstrip(_INCOMPLETE)) and any(stop in self.text + whole for stop in self.stop):
            self.close()
        self.ends.append(len(self.text))

    def close(self) -> None:
        """Take in the bytes of a character that will never be completed."""
        if self._pending and not self.stopped:
            self._append(self._pending_text())
            self._pending = []

    def settled(self) -> int:
        """The length of the text that cannot turn out to be the start of a stop string."""
        held = (size for stop in self.stop for size in range(1, len(stop)) if self.text.endswith(stop[:size]))
        return len(self.text) - max(held, default=0)

    def _pending_text(self) -> str:
        before, after = (
            self.tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)
            for tokens in (self._context, self._context + self._pending)
        )
        if not after.startswith(before):  # the prompt ended inside a character
            before = before.rstrip(_INCOMPLETE)
        return after[len(before) :]

    def _append(self, addition: str) -> None:
        known = len(self.text)
        self.text += addition
        found = [at for stop in self.stop if (at := self.text.find(stop, max(0, known - len(stop) + 1))) >= 0]
        if found:
            self.text, self.stopped = self.text[: min(found)], True
