"""The cost model of a chain of K draft tokens, in units of one plain step of the target.

With conditional acceptance a, a round yields (1 − a^(K+1)) / (1 − a) tokens and costs K·r + v(K+1), where r is a
drafting step and v(n) the verifying pass over n tokens.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from operator import mul
from statistics import fmean
from typing import Any, Self

from draftsmith.errors import DraftsmithError
from draftsmith.evaluate.results import Evaluation

LONGEST = 8
_BISECTIONS = 40
_TIE = 0.01  # of the time per token


def monotone(costs: Sequence[float]) -> list[float]:
    """The nearest sequence that never falls, by least squares (isotonic regression)."""
    ends = range(len(costs))
    return [max(min(fmean(costs[start : end + 1]) for end in ends[at:]) for start in ends[: at + 1]) for at in ends]


def best_of(times_per_token: Mapping[int, float]) -> int:
    """Of the lengths that are as good as the best, the shortest, which wastes least under load."""
    least = min(times_per_token.values())
    return min(length for length, time in times_per_token.items() if time <= least * (1 + _TIE))


@dataclass(frozen=True)
class CostModel:
    acceptance: Sequence[float]  # conditional, by position; the last holds for those after it
    first_step: float
    further_step: float  # next to nothing for a head that drafts all depths in one pass
    verify: Sequence[float] = (1.0,)  # v(1), v(2), ...; the last holds for larger passes
    longest: int = LONGEST

    @classmethod
    def of(cls, chain: Mapping[str, Any], costs: Mapping[str, Any]) -> Self:
        """From those two parts of the results. A larger pass cannot be cheaper, so where it seems so that is noise."""
        longest = min(chain["longest"] or LONGEST, max(LONGEST, chain.get("length", 0)))
        steps, verify = (costs["first_draft_step"], costs["further_draft_step"]), monotone(costs["verify"])
        return cls(chain["conditional_acceptance"] or [0.0], *steps, [each / verify[0] for each in verify], longest)

    @classmethod
    def measured(cls, results: Evaluation) -> Self:
        if not (results.costs and (chain := results.credited["chain"])):
            raise DraftsmithError(
                "These results hold no timed drafter. Add --hardware, or give those of `train`, or of `eval` without "
                "--acceptance-only."
            )
        return cls.of(chain, results.costs)

    @property
    def lengths(self) -> range:
        return range(1, self.longest + 1)

    def tokens(self, length: int) -> float:
        chances = [self.acceptance[min(at, len(self.acceptance) - 1)] for at in range(length)]
        return 1 + sum(accumulate(chances, mul))

    def cost(self, length: int) -> float:
        return self.first_step + (length - 1) * self.further_step + self.verify[min(length, len(self.verify) - 1)]

    def time_per_token(self, length: int) -> float:
        """Relative to plain decoding: the speedup's inverse."""
        return self.cost(length) / self.tokens(length)

    def best_length(self) -> int:
        return best_of({length: self.time_per_token(length) for length in self.lengths})

    def at_acceptance(self, acceptance: float) -> Self:
        return replace(self, acceptance=[acceptance])

    def break_even(self) -> float | None:
        """The acceptance above which some chain beats plain decoding, or None if none ever does."""

        def pays(acceptance: float) -> bool:
            model = self.at_acceptance(acceptance)
            return min(map(model.time_per_token, model.lengths)) < 1

        low, high = 0.0, 1.0
        for _ in range(_BISECTIONS):
            middle = (low + high) / 2
            low, high = (low, middle) if pays(middle) else (middle, high)
        return high if pays(1.0) else None
