"""Reading the speculative-decoding counters that a running engine publishes for Prometheus."""

import re
from collections import Counter
from dataclasses import dataclass
from typing import Self

_POSITION = re.compile(r'\bposition="(\d+)"')


@dataclass(frozen=True)
class Counters:
    """One reading. Names have neither the engine's prefix nor `_total`."""

    sums: Counter[str]  # over the server's replicas
    maxima: Counter[str]  # likewise, which is how a gauge is read
    accepted_by_position: Counter[int]

    @classmethod
    def parse(cls, metrics: str, prefix: str) -> Self:
        counters = cls(Counter(), Counter(), Counter())
        sample = rf"^{prefix}:(spec_\w+?)(?:_total)?(?:\{{(.*)\}})? +([\d.e+]+)(?: +\d+)?$"
        for name, labels, text in re.findall(sample, metrics, re.MULTILINE):
            value = round(float(text))
            counters.sums[name] += value
            counters.maxima[name] = max(counters.maxima[name], value)
            if name.endswith("accepted_tokens_per_pos") and (position := _POSITION.search(labels)):
                counters.accepted_by_position[int(position[1])] += value
        return counters


@dataclass(frozen=True)
class DraftCounts:
    """What an engine did between two readings."""

    drafts: int
    drafted: int  # tokens
    accepted: int
