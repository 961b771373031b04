"""The cost model of a chain of K draft tokens, in units of one plain step of the target.

With conditional acceptance a, a round yields (1 − a^(K+1)) / (1 − a) tokens and costs K·r + v(K+1), where r is a
drafting step and v(n) the verifying pass over n tokens.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from operator import mul
from typing import Self

from draftsmith.errors import DraftsmithError
from draftsmith.evaluate.results import Evaluation

_LONGEST = 8
_BISECTIONS = 40


@dataclass(frozen=True)
class CostModel:
    acceptance: Sequence[float]  # conditional, by position; the last holds for those after it
    first_step: float
    further_step: float  # next to nothing for a head that drafts all depths in one pass
    verify: Sequence[float] = (1.0,)  # v(1), v(2), ...; the last holds for larger passes
    longest: int = _LONGEST

    @classmethod
    def measured(cls, results: Evaluation) -> Self:
        if not (results.costs and results.chain and results.chain["conditional_acceptance"]):
            raise DraftsmithError(
                "These results hold no timed drafter. Give those of `train`, or of `eval` without --acceptance-only."
            )
        costs, longest = results.costs, min(results.chain["longest"] or _LONGEST, _LONGEST)
        acceptance = results.chain["conditional_acceptance"]
        return cls(acceptance, costs["first_draft_step"], costs["further_draft_step"], costs["verify"], longest)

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
        return min(self.lengths, key=self.time_per_token)

    def at_acceptance(self, acceptance: float) -> Self:
        return replace(self, acceptance=[acceptance])

    def break_even(self) -> float | None:
        """The acceptance above which some chain beats plain decoding, or None if none ever does."""

        def pays(acceptance: float) -> bool:
            model = self.at_acceptance(acceptance)
            return model.time_per_token(model.best_length()) < 1

        low, high = 0.0, 1.0
        for _ in range(_BISECTIONS):
            middle = (low + high) / 2
            low, high = (low, middle) if pays(middle) else (middle, high)
        return high if pays(1.0) else None
