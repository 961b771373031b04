"""The limits on a row's size, and the exceptions with which a row is rejected."""

from collections.abc import Sequence
from typing import Any

from draftsmith.errors import DraftsmithError

MAX_ROW_CHARACTERS = 32_000_000  # about eight million tokens
MAX_DEPTH = 64
MAX_MESSAGES = 2_000
MAX_IMAGES = 256

TOO_LARGE = f"the row is longer than the limit of {MAX_ROW_CHARACTERS:,} characters. Split it, or save one row per line"
TOO_DEEP = f"the row is nested deeper than the limit of {MAX_DEPTH} levels. Flatten or remove it"


class UnusableRow(Exception):
    """A well-formed row with nothing to learn from. It is skipped, and counted under this message."""


class TemplateRefusal(DraftsmithError):
    """The target cannot be given a conversation faithfully. A job skips that row, and counts it under `reason`."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = reason

    def __str__(self) -> str:
        remedy = "Change the messages, or the recipe's `chat` settings, to what this model accepts."
        return f"{self.reason[0].upper()}{self.reason[1:].rstrip('.')}. {remedy}"


class BrokenRow(Exception):
    """A malformed row. Unless the source skips such rows, it stops the reading, and the reader says where."""


class CutOff(BrokenRow):
    """The file ends within a row's only line. In a log, that row is still being written."""


class NothingSelected(DraftsmithError):
    """A source is empty, or its filters leave no row. For a log that may simply mean that nothing has happened."""


def check_depth(value: Any) -> None:
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        parents = [item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list)]
        if not parents:
            return
        level = [child for parent in parents for child in parent]
    raise BrokenRow(TOO_DEEP)


def why_unreadable(tokens: Sequence[int], embedded: int | None) -> str | None:
    """Why a model with `embedded` embeddings cannot read `tokens`, if it cannot. A tokenizer may have more tokens."""
    if not tokens:
        return "empty prompt"
    return "a token that the target has no embedding for" if embedded and max(tokens) >= embedded else None
