"""What logged requests say about how the target is used."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice
from statistics import median_low
from typing import Self

import numpy as np

from draftsmith.data.rows import Logged
from draftsmith.data.source import Reader, Source

SAMPLED_ROWS = 1000  # This many rows are read from the start of each source.
_COVERED = 95  # the percentile of the logged lengths that is reported


@dataclass(frozen=True)
class Traffic:
    """Each field is None unless at least half of the rows record it."""

    temperature: float | None = None  # the median
    max_tokens: int | None = None  # the median
    prompt_tokens: int | None = None  # a length that nearly all stay within
    answer_tokens: int | None = None
    top_p: float | None = None  # the median

    @classmethod
    def of(cls, logged: Iterable[Logged]) -> Self:
        rows = list(logged)

        def recorded(name: str) -> list[int]:
            values = [value for row in rows if (value := getattr(row, name)) is not None]
            return values if 2 * len(values) >= len(rows) else []

        temperature, limit, top_p = (
            median_low(values) if values else None for values in map(recorded, ("temperature", "max_tokens", "top_p"))
        )
        prompt, answer = (
            int(np.percentile(lengths, _COVERED, method="higher")) if (lengths := recorded(name)) else None
            for name in ("prompt_tokens", "answer_tokens")
        )
        return cls(temperature, limit, prompt, answer, top_p)

    @classmethod
    def sampled(cls, sources: Iterable[Source]) -> Self:
        return cls.of(row.logged for source in sources for row in islice(Reader(source), SAMPLED_ROWS))

    def answer_length(self, shortest: int) -> int | None:
        """A limit that cuts off few more answers than the logged one did.

        Short answers do not lower it below `shortest`, since that would save nothing.
        """
        enough = self.answer_tokens and max(shortest, self.answer_tokens * 5 // 4)
        return min(filter(None, (enough, self.max_tokens)), default=None)

    def sampling(self) -> dict[str, float]:
        """Return the recipe's keys for the sampling settings that the logs record."""
        keys = {"data.temperature": self.temperature, "data.top_p": self.top_p}
        return {key: value for key, value in keys.items() if value is not None}

    def describe(self) -> str:
        parts = {
            "temperature {:g}": self.temperature,
            "top-p {:g}": self.top_p,
            "a limit of {:,} tokens": self.max_tokens,
            f"{_COVERED}% of prompts within {{:,}} tokens": self.prompt_tokens,
            f"{_COVERED}% of answers within {{:,}} tokens": self.answer_tokens,
        }
        return ", ".join(text.format(value) for text, value in parts.items() if value is not None)


UNLOGGED = Traffic()
