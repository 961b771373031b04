"""A corpus's images. Its shards hold only their tokens, from which each image's file is found.

A file is named after its content, so any rank may write it, and the shards' checksums cover it too.
"""

import json
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from draftsmith.data.images.image import Image
from draftsmith.data.images.tokens import ImageSpan, ids_of, occurrences
from draftsmith.errors import DraftsmithError
from draftsmith.files import atomic

IMAGES = "images"


class ImageFolder:
    def __init__(self, corpus: Path) -> None:
        self.path = corpus / IMAGES

    def add(self, tokens: Sequence[int]) -> None:
        for span in (found.span for found in occurrences(tokens)):
            if not (file := self.path / span.name).exists():
                with atomic(file, durable=False) as partial:
                    header = json.dumps([span.arguments, span.placeholder, span.length])
                    partial.write_bytes(f"{header}\n".encode() + span.image.content)

    def restored(self, ids: list[int]) -> list[int]:
        """Return an example's tokens, with their images."""
        places, tokens, done = [place for place, token in enumerate(ids) if token < 0], ids[:], 0
        values = [ids[place] for place in places]
        while done < len(places):
            own = self._span(values, done).tokens()
            for place, token in zip(places[done : done + len(own)], own, strict=False):
                tokens[place] = token
            done += len(own)
        return tokens

    @cached_property
    def _by_first_token(self) -> dict[int, list[str]]:
        names = defaultdict(list)
        for file in self.path.glob("[0-9a-f]" * 32):
            names[ids_of(file.name, 1)[0]].append(file.name)
        return names

    def _span(self, values: list[int], start: int) -> ImageSpan:
        """Among many images, some share their first token."""
        for span in filter(None, map(self._read, self._by_first_token.get(values[start], ()))):
            if (own := values[start : start + span.length]) == ids_of(span.name, len(own)):
                return span
        raise DraftsmithError(
            f"An image in {self.path} is missing or damaged. Delete {self.path.parent}, and run the same command again."
        )

    def _read(self, name: str) -> ImageSpan | None:
        try:
            header, _, content = (self.path / name).read_bytes().partition(b"\n")
            return ImageSpan(Image(content), *json.loads(header))
        except (OSError, ValueError, TypeError):
            return None
