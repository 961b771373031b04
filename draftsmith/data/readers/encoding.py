"""Tokenizing text, without spending time or memory on more tokens than can be used."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from draftsmith.data.images.processor import Expansion
from draftsmith.data.images.tokens import with_placeholders
from draftsmith.data.limits import TemplateRefusal

_CHARACTERS_PER_TOKEN = 8  # more than nearly any text has
_SEAM = 64  # Cutting a text can change its tokenization within this many characters or tokens of the cut.
# In a rendered prompt, image i is the i-th of these characters. They are half surrogate pairs, which no text holds.
_FIRST_MARK, _MARKS = 0xD800, re.compile("[\ud800-\udfff]")


def image_mark(index: int) -> str:
    return chr(_FIRST_MARK + index)


@dataclass(frozen=True)
class Encoder:
    tokenizer: Any
    longest: int | None = None  # A text with more tokens than this may be cut off soon after them.
    images: Callable[[int], Expansion] | None = None  # It gives what stands for each of a conversation's images.

    def __call__(self, text: str, special: bool = False) -> list[int]:
        size = _CHARACTERS_PER_TOKEN * (self.longest + _SEAM) if self.longest else len(text)
        while True:
            tokens = self._encode(text[:size], special)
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
        encode = replace(self, longest=self.longest and self.longest + _SEAM)
        head, tokens = encode(before[-_SEAM:]), encode(before[-_SEAM:] + text)
        return tokens[len(head) :] if tokens[: len(head)] == head else None

    def spell(self, before: list[int], tokens: list[int], special: bool = True) -> str:
        """The text of `tokens` where they follow `before`, which decides on a leading space."""
        before = with_placeholders(before[-4:])
        head, both = (
            self.tokenizer.decode(ids, skip_special_tokens=not special, clean_up_tokenization_spaces=False)
            for ids in (before, before + tokens)
        )
        return both[len(head) :]

    def _encode(self, text: str, special: bool) -> list[int]:
        """Images are expanded in the text, as processors do it, since white space at their ends may join a token."""
        shown = [self.images(ord(mark) - _FIRST_MARK) for mark in _MARKS.findall(text)] if self.images else []
        texts = (expansion.text for expansion in shown)
        text = _MARKS.sub(lambda _: next(texts), text) if shown else text
        tokens = self.tokenizer.encode(text, add_special_tokens=special, verbose=False)
        if not shown:
            return tokens
        places = [place for place, token in enumerate(tokens) if token == shown[0].span.placeholder]
        if len(places) != len(own := [token for expansion in shown for token in expansion.span.tokens()]):
            raise TemplateRefusal("text that spells an image's token, in a conversation with images")
        for place, token in zip(places, own, strict=True):
            tokens[place] = token
        return tokens
