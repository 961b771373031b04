"""The tokens at an image's positions.

A target reads the same placeholder token at all of them, whatever the picture. Here each is instead a negative number
that comes from the image's digest. Every hash of tokens then covers the picture, be it the key of a cached answer or
of a page of the KV cache. The token also carries its image, so that whoever holds a sequence can compute it.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from hashlib import sha256

from draftsmith.data.images.image import Image

_DIGITS, _WORDS = 8, 4  # Four tokens in a row spell 124 bits of the digest, and each fits an int32.


@dataclass(frozen=True)
class ImageSpan:
    """An image as a target's processor lays it out."""

    image: Image
    arguments: str  # the processor's, as JSON
    placeholder: int
    length: int  # its tokens, without any that the processor puts around them or between its tiles

    @cached_property
    def name(self) -> str:
        content = json.dumps([self.image.digest, self.arguments, self.placeholder, self.length])
        return sha256(content.encode()).hexdigest()[: _DIGITS * _WORDS]

    def tokens(self) -> list["ImageToken"]:
        tokens = list(map(ImageToken, ids_of(self.name, self.length)))
        for index, token in enumerate(tokens):
            token.span, token.index = self, index
        return tokens


class ImageToken(int):
    span: ImageSpan
    index: int  # among the span's tokens


def ids_of(name: str, length: int) -> list[int]:
    """Return the values of the first tokens of the span with this name."""
    words = [~(int(name[at * _DIGITS :][:_DIGITS], 16) >> 1) for at in range(min(length, _WORDS))]
    return [words[index % _WORDS] for index in range(length)]


def has_images(tokens: Sequence[int]) -> bool:
    return min(tokens, default=0) < 0


def with_placeholders(tokens: Sequence[int]) -> list[int]:
    """Return the tokens as a tokenizer, an engine or an embedding knows them."""
    if not has_images(tokens):
        return list(tokens)
    return [token.span.placeholder if isinstance(token, ImageToken) else token for token in tokens]


@dataclass(frozen=True)
class Occurrence:
    """An image in a sequence, which may begin or end within it."""

    span: ImageSpan
    places: list[int]
    first: int  # the index in the span of the token at the first place

    @property
    def indices(self) -> slice:
        return slice(self.first, self.first + len(self.places))


def occurrences(tokens: Sequence[int]) -> list[Occurrence]:
    found: list[Occurrence] = []
    for place, token in enumerate(tokens if has_images(tokens) else ()):
        if isinstance(token, ImageToken):
            if not (found and token.index):
                found.append(Occurrence(token.span, [], token.index))
            found[-1].places.append(place)
    return found
