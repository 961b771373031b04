"""The cost model of a chain of K draft tokens, in units of one plain step of the target.

With conditional acceptance a, a round yields (1 − a^(K+1)) / (1 − a) tokens and costs K·r + v(K+1), where r is a
drafting step and v(n) the verifying pass over n tokens. A chain that stops where the drafter is unsure has the
mean cost of its lengths.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from operator import mul
from statistics import fmean
from typing import Any, Self, TypeVar

from draftsmith.errors import DraftsmithError
from draftsmith.evaluate.results import Evaluation

Setting = TypeVar("Setting", int, float)

LONGEST = 8
_BISECTIONS = 40
_TIE = 0.01  # of the time per token


def monotone(costs: Sequence[float]) -> list[float]:
    """The nearest sequence that never falls, by least squares (isotonic regression)."""
    ends = range(len(costs))
    return [max(min(fmean(costs[start : end + 1]) for end in ends[at:]) for start in ends[: at + 1]) for at in ends]


def _at(values: Sequence[float], position: int) -> float:
    return values[min(position, len(values) - 1)]


def _reaching(conditional: Sequence[float], length: int) -> list[float]:
    return list(accumulate((_at(conditional, position) for position in range(length)), mul))


def _conditional(rounds: int, by_position: Sequence[int]) -> list[float]:
    return [after / max(1, before) for before, after in pairwise([rounds, *by_position])]


def best_of(times_per_token: Mapping[Setting, float]) -> Setting:
    """Return the smallest setting that is as good as the best, since the shortest chain wastes least under load."""
    least = min(times_per_token.values())
    return min(length for length, time in times_per_token.items() if time <= least * (1 + _TIE))


@dataclass(frozen=True)
class CostModel:
    acceptance: Sequence[float]  # conditional, by position; the last holds for those after it
    first_step: float
    further_step: float  # next to nothing for a head that drafts all depths in one pass
    verify: Sequence[float] = (1.0,)  # v(1), v(2), ...; the last holds for larger passes
    longest: int = LONGEST
    catch_up: float = 0.0  # the drafter's own pass over the verified tokens, as a share of the target's
    min_probability: float = 0.0  # below which the chain stops
    drafting: Sequence[float] = (1.0,)  # by position, the chance that it goes on; the last holds for those after it

    @classmethod
    def of(cls, chain: Mapping[str, Any], costs: Mapping[str, Any]) -> Self:
        """Build it from those two parts of the results. A larger pass that seems cheaper is noise, and is smoothed."""
        longest = min(chain["longest"] or LONGEST, max(LONGEST, chain.get("length", 0)))
        steps, verify = (costs["first_draft_step"], costs["further_draft_step"]), monotone(costs["verify"])
        conditional, room = chain["conditional_acceptance"] or [0.0], chain.get("room_by_position")
        acceptance = [_at(conditional, at) * share for at, share in enumerate(room)] if room else conditional
        return cls(acceptance, *steps, [cost / verify[0] for cost in verify], longest, costs.get("catch_up", 0.0))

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
        return 1 + sum(_reaching(self.acceptance, length))

    def cost(self, length: int) -> float:
        """A draft that stops early has also paid for the token that it drops."""
        at_least = [1.0, *_reaching(self.drafting, length), 0.0]
        drafting = self.first_step + self.further_step * sum(at_least[1:length])
        verifying = sum((here - more) * _at(self.verify, size) for size, (here, more) in enumerate(pairwise(at_least)))
        return drafting + (1 + self.catch_up) * verifying

    def time_per_token(self, length: int) -> float:
        """Return the time of a token relative to plain decoding, which is the inverse of the speedup."""
        return self.cost(length) / self.tokens(length)

    def best_length(self) -> int:
        return best_of({length: self.time_per_token(length) for length in self.lengths})

    def at_acceptance(self, acceptance: float) -> Self:
        return replace(self, acceptance=[acceptance], min_probability=0.0, drafting=(1.0,))

    def stopping_rules(self, chain: Mapping[str, Any]) -> dict[float, Self]:
        """This model and, for each threshold that the `chain` was counted at, that of a chain which stops below it."""
        return {0.0: self} | {
            counted["min_probability"]: replace(
                self,
                min_probability=counted["min_probability"],
                acceptance=_conditional(chain["rounds"], counted["accepted_by_position"]),
                drafting=_conditional(chain["rounds"], counted["drafted_by_position"]),
            )
            for counted in chain.get("by_min_probability") or ()
        }

    def with_best_stopping(self, chain: Mapping[str, Any]) -> Self:
        """A threshold is taken only if it pays. Otherwise the best one would be that at which nothing is drafted."""
        rules = self.stopping_rules(chain)
        times = {threshold: rule.time_per_token(rule.best_length()) for threshold, rule in rules.items()}
        return rules[best_of(times)] if min(times.values()) < 1 else self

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
