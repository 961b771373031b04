"""Reading the counters that a running engine publishes for Prometheus."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self

Reply = dict[str, Any]  # the body of a completion

_POSITION = re.compile(r'\bposition="(\d+)"')


@dataclass(frozen=True)
class Counters:
    """One reading. Names have neither the engine's prefix nor `_total`."""

    sums: Counter[str]  # over the server's replicas
    maxima: Counter[str]  # likewise, which is how a gauge is read
    accepted_by_position: Counter[int]
    totals: frozenset[str] = frozenset()  # the names of those that only grow

    @classmethod
    def parse(cls, metrics: str, prefix: str) -> Self:
        sample = rf"^{prefix}:(\w+?)(_total)?(?:\{{(.*)\}})? +(\d[\d.]*(?:e\+?\d\d?)?)(?: +\d+)?\r?$"
        samples = re.findall(sample, metrics, re.MULTILINE)
        counters = cls(Counter(), Counter(), Counter(), frozenset(name for name, total, *_ in samples if total))
        for name, _, labels, text in samples:
            value = round(float(text))
            counters.sums[name] += value
            counters.maxima[name] = max(counters.maxima[name], value)
            if name.endswith("accepted_tokens_per_pos") and (position := _POSITION.search(labels)):
                counters.accepted_by_position[int(position[1])] += value
        return counters

    @property
    def has_drafter(self) -> bool:
        return any(name.startswith("spec_") for name in self.sums)

    def follows_restart(self, earlier: Self) -> bool:
        """A busy server may have passed its earlier counts again, but then its counters were created anew."""
        created = (name for name in earlier.sums if name.endswith("_created") and name.startswith("spec_"))
        has_fallen = any(self.sums[name] < earlier.sums[name] for name in earlier.totals)
        return has_fallen or any(self.maxima[name] != earlier.maxima[name] for name in created)


@dataclass(frozen=True)
class DraftCounts:
    """What an engine did between two readings."""

    drafts: int
    drafted: int  # tokens
    accepted: int

    def __add__(self, other: "DraftCounts") -> "DraftCounts":
        return DraftCounts(self.drafts + other.drafts, self.drafted + other.drafted, self.accepted + other.accepted)


def decoded_tokens(replies: Iterable[Reply]) -> int:
    """Count the tokens that rounds produced. An answer's first comes from the prefill."""
    return sum(reply["usage"]["completion_tokens"] - 1 for reply in replies)
