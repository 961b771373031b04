"""A target's own processor, which decides how many tokens an image takes and what stands around them."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from threading import Lock
from typing import Any

from draftsmith.data.images.image import Image
from draftsmith.data.images.tokens import ImageSpan, occurrences, with_placeholders
from draftsmith.data.limits import TemplateRefusal
from draftsmith.errors import first_line

_FOLLOWING_TEXT = "."  # It shows at which position the text goes on after an image.
_REMEMBERED = 256


@dataclass(frozen=True)
class Expansion:
    """What the processor puts in the place of one marker."""

    text: str
    span: ImageSpan
    before: int  # This many of the text's tokens come before the span's first one.
    after: int
    tokens: int  # of the whole text


class Processor:
    """`load` returns transformers' processor. It is called only when the first image comes."""

    def __init__(self, load: Callable[[], Any], placeholder: int) -> None:
        self._load, self.placeholder = load, placeholder
        self._lock = Lock()  # A tokenizer is not safe to share, and a decoded image is large.
        self._expansion = lru_cache(_REMEMBERED)(self._expand)

    @cached_property
    def _stock(self) -> Any:
        return self._load()

    @property
    def marker(self) -> str:
        """The text that a chat template prints for an image."""
        return str(self._stock.image_token)

    def inputs(self, image: Image, arguments: str) -> Any:
        """Return the model's inputs for this image alone, followed by a little text."""
        stock, given = self._stock, json.loads(arguments)
        text, settings = self.marker + _FOLLOWING_TEXT, {"add_special_tokens": False, "return_tensors": "pt"}
        with self._lock:
            try:
                return stock(images=[image.pixels()], text=[text], **given | settings)
            except (ValueError, TypeError, ZeroDivisionError) as error:
                raise TemplateRefusal(f"the target's processor refuses an image: {first_line(error):.200}") from None

    def expansion(self, image: Image, arguments: Mapping[str, Any]) -> Expansion:
        return self._expansion(image, json.dumps(arguments, sort_keys=True))

    def collapsed(self, tokens: Sequence[int]) -> tuple[list[int], list[Image]]:
        """Return the tokens with a marker for each image, for an engine to expand again, and the images."""
        plain, found = with_placeholders(tokens), occurrences(tokens)
        collapsed, done, stretches = list[int](), 0, list[tuple[int, int, list[str]]]()
        for occurrence in found:
            expansion = self._expansion(occurrence.span.image, occurrence.span.arguments)
            start, end = occurrence.places[0] - expansion.before, occurrence.places[-1] + 1 + expansion.after
            # The white space that ends one expansion and begins the next may have become one token.
            start, _, texts = stretches.pop() if stretches and start < stretches[-1][1] else (start, end, [])
            stretches.append((start, end, [*texts, expansion.text]))
        for start, end, texts in stretches:
            rest, pieces = self._spelt(plain[start:end]), []
            for text in texts:
                before, _, rest = rest.partition(text)
                pieces.append(before)
            collapsed += plain[done:start] + self._encoded(self.marker.join([*pieces, rest]))
            done = end
        return collapsed + plain[done:], [occurrence.span.image for occurrence in found]

    def _expand(self, image: Image, arguments: str) -> Expansion:
        text = self._spelt(self.inputs(image, arguments)["input_ids"][0].tolist()).removesuffix(_FOLLOWING_TEXT)
        tokens = self._encoded(text)
        if not (length := tokens.count(self.placeholder)):
            raise TemplateRefusal("the target's processor gives an image no tokens")
        before, after = (side.index(self.placeholder) for side in (tokens, tokens[::-1]))
        return Expansion(text, ImageSpan(image, arguments, self.placeholder, length), before, after, len(tokens))

    def _spelt(self, tokens: list[int]) -> str:
        with self._lock:
            return self._stock.tokenizer.decode(tokens, clean_up_tokenization_spaces=False)

    def _encoded(self, text: str) -> list[int]:
        with self._lock:
            return self._stock.tokenizer.encode(text, add_special_tokens=False, verbose=False)
