"""Judging each interval's counters against what the drafter should achieve."""

import math
import time
from collections import deque
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, Literal

from draftsmith.health.expectation import BROKEN_SHARE, ENOUGH_REQUESTS, FEWEST_REQUESTS, Expectation
from draftsmith.health.replica import Activity, Reading

Verdict = Literal["unknown", "healthy", "drifted", "broken"]

_NEAR_ZERO = 0.03  # accepted tokens in a round, if nothing is recorded
_USUAL_ROUNDS = 100  # of a request, likewise
_CAUSES = {
    "drifted": "Acceptance has clearly fallen. The likely causes are traffic of another kind or language, a higher "
    "temperature, another system prompt or thinking mode, structured output, much longer contexts, or a target that "
    "was fine-tuned or quantized since. `draftsmith refresh` trains on recent logs.",
    "broken": "Acceptance is near zero, which is a broken deployment and not a drift. The likely causes are another "
    "model or tokenizer than the drafter's target, an engine older than `export` names, a wrong or missing drafter in "
    "its command, or weights that a live update dropped. `draftsmith eval --endpoint` compares it with our decoder.",
}


@dataclass(frozen=True, kw_only=True)
class Interval:
    """What all the replicas did between two readings. The figures are None if no round drafted."""

    time: float  # its end, in seconds since 1970
    rounds: int
    mean_accepted_length: float | None  # 1 + accepted tokens / rounds, as engines count it
    mean_draft_length: float | None
    cumulative_acceptance: list[float]  # by position, if the engine counts that
    running: int  # requests at the interval's end, over all replicas
    expected: float | None  # the recorded τ, for drafts of this length
    break_even: float | None  # the τ below which speculation costs time at this load
    verdict: Verdict  # the worst of the replicas'. Each rests on its latest intervals with enough rounds
    causes: str | None
    replicas: dict[str, dict[str, Any]]  # by address: its `state`, `verdict`, `rounds` and `mean_accepted_length`

    @property
    def has_fallen(self) -> bool:
        return self.verdict in _CAUSES

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


class Watch:
    """The replicas are judged together, and also alone, so that healthy ones cannot hide a broken one."""

    def __init__(self, expectation: Expectation | None) -> None:
        self.expectation = expectation
        self._recent: dict[str | None, deque[Activity]] = {}

    @property
    def _per_request(self) -> float:
        return self.expectation.rounds_per_request if self.expectation else _USUAL_ROUNDS

    def judge(self, readings: Mapping[str, Reading]) -> Interval:
        total, replicas = sum((reading.activity for reading in readings.values()), Activity()), {}
        for name, reading in readings.items():
            # Its earlier rounds no longer say what is being served.
            if reading.state != "up" and name in self._recent:
                del self._recent[name]
                self._recent.pop(None, None)
            counts = reading.activity.counts
            replicas[name] = {
                "state": reading.state,
                "verdict": "broken" if reading.state == "without a drafter" else self._verdict(name, reading.activity),
                "rounds": counts.drafts,
                "mean_accepted_length": 1 + counts.accepted / counts.drafts if counts.drafts else None,
            }
        verdicts = {self._verdict(None, total), *(replica["verdict"] for replica in replicas.values())}
        worst_first: tuple[Verdict, ...] = "broken", "drifted", "healthy", "unknown"
        verdict = next(verdict for verdict in worst_first if verdict in verdicts)

        rounds, running = total.counts.drafts, sum(reading.running for reading in readings.values())
        known, length = self.expectation if rounds else None, total.counts.drafted / max(1, rounds)
        serving = sum(reading.state != "down" for reading in readings.values())
        return Interval(
            time=time.time(),
            rounds=rounds,
            mean_accepted_length=1 + total.counts.accepted / rounds if rounds else None,
            mean_draft_length=length if rounds else None,
            cumulative_acceptance=[total.accepted_by_position[at] / rounds for at in range(total.longest) if rounds],
            running=running,
            expected=1 + _expected_gain(known, total) if known else None,
            break_even=known.break_even(running / serving, length) if known else None,
            verdict=verdict,
            causes=_CAUSES.get(verdict),
            replicas=replicas,
        )

    def _verdict(self, name: str | None, latest: Activity) -> Verdict:
        recent = self._recent.setdefault(name, deque())
        if latest.counts.drafts and latest.counts.drafted:
            recent.append(latest)
        while sum(part.counts.drafts for part in list(recent)[1:]) >= ENOUGH_REQUESTS * self._per_request:
            recent.popleft()
        pooled = sum(recent, Activity())
        if (rounds := pooled.counts.drafts) < FEWEST_REQUESTS * self._per_request:
            return "unknown"
        gain = pooled.counts.accepted / rounds
        if not self.expectation:
            return "broken" if gain < _NEAR_ZERO else "unknown"
        expected = _expected_gain(self.expectation, pooled)
        if gain < BROKEN_SHARE * expected:
            return "broken"
        return "drifted" if gain < self.expectation.least_share(rounds) * expected else "healthy"


def _expected_gain(expectation: Expectation, activity: Activity) -> float:
    mean_length = activity.counts.drafted / activity.counts.drafts
    return expectation.gain(mean_length, max(activity.longest, math.ceil(mean_length)))
