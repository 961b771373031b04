"""Tokenizing text, without spending time or memory on more tokens than can be used."""

from dataclasses import dataclass
from typing import Any

_CHARACTERS_PER_TOKEN = 8  # more than nearly any text has
_SEAM = 64  # Cutting a text can change its tokenization within this many characters or tokens of the cut.


@dataclass(frozen=True)
class Encoder:
    tokenizer: Any
    longest: int | None = None  # A text with more tokens than this may be cut off soon after them.

    def __call__(self, text: str, special: bool = False) -> list[int]:
        size = _CHARACTERS_PER_TOKEN * (self.longest + _SEAM) if self.longest else len(text)
        while True:
            tokens = self.tokenizer.encode(text[:size], add_special_tokens=special, verbose=False)
            if size >= len(text) or not self.longest:
                return tokens
            if len(tokens) > self.longest + _SEAM:
                return tokens[: self.longest + 1]
            size *= 4

    def document(self, text: str) -> list[int]:
        """With the tokenizer's usual special tokens, unless the text brings its own BOS."""
        return self(text, special=not (self.tokenizer.bos_token and text.startswith(self.tokenizer.bos_token)))

    def after(self, before: str, text: str) -> list[int] | None:
        """The tokens of `text` where it follows `before`, or None if one token would span both."""
        encode = Encoder(self.tokenizer, self.longest and self.longest + _SEAM)
        head, tokens = encode(before[-_SEAM:]), encode(before[-_SEAM:] + text)
        return tokens[len(head) :] if tokens[: len(head)] == head else None

    def spell(self, before: list[int], tokens: list[int], special: bool = True) -> str:
        """The text of `tokens` where they follow `before`, which decides on a leading space."""
        head, both = (
            self.tokenizer.decode(ids, skip_special_tokens=not special, clean_up_tokenization_spaces=False)
            for ids in (before[-4:], before[-4:] + tokens)
        )
        return both[len(head) :]
