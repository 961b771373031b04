"""Counts and times of decoding, kept as sums so that they add up over rounds and prompts."""

from dataclasses import dataclass
from itertools import zip_longest


@dataclass(frozen=True, slots=True)
class Stats:
    """An answer's first token comes from the prefill, so it belongs to no round and is not counted here.

    The last token of every round counts as the bonus token and not as accepted, even if the draft had it too.
    """

    rounds: int = 0
    drafted: int = 0
    accepted: int = 0
    drafted_by_position: tuple[int, ...] = ()  # rounds whose draft was at least this deep
    accepted_by_position: tuple[int, ...] = ()  # rounds that accepted at least this many tokens
    rejected_by_position: tuple[int, ...] = ()  # rounds that got this far, and whose candidates there were all wrong
    prefill_seconds: float = 0.0
    decode_seconds: float = 0.0  # sequences that share a pass share its time
    draft_seconds: float = 0.0  # Drafting and verifying are both parts of the decode time.
    verify_seconds: float = 0.0

    @classmethod
    def of_round(cls, drafted: int, depth: int, accepted: int, rejected: bool, *seconds: float) -> "Stats":
        """`seconds` are the times of the whole round, of drafting and of verifying, in that order."""
        rejections = (*(0,) * accepted, 1) if rejected else ()
        return cls(1, drafted, accepted, (1,) * depth, (1,) * accepted, rejections, 0.0, *seconds)

    @property
    def tokens(self) -> int:
        return self.rounds + self.accepted

    @property
    def mean_accepted_length(self) -> float:
        return self.tokens / self.rounds if self.rounds else 1.0

    @property
    def acceptance_rate(self) -> float:
        return self.accepted / self.drafted if self.drafted else 0.0

    @property
    def tokens_per_second(self) -> float:
        return self.tokens / self.decode_seconds if self.decode_seconds else 0.0

    def __add__(self, other: "Stats") -> "Stats":
        return Stats(
            self.rounds + other.rounds,
            self.drafted + other.drafted,
            self.accepted + other.accepted,
            _add(self.drafted_by_position, other.drafted_by_position),
            _add(self.accepted_by_position, other.accepted_by_position),
            _add(self.rejected_by_position, other.rejected_by_position),
            self.prefill_seconds + other.prefill_seconds,
            self.decode_seconds + other.decode_seconds,
            self.draft_seconds + other.draft_seconds,
            self.verify_seconds + other.verify_seconds,
        )


def _add(first: tuple[int, ...], second: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(map(sum, zip_longest(first, second, fillvalue=0))) if second else first
