"""From finished generations to figures: ratios of sums, never means of ratios. `result_parts.py` defines them."""

from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

import numpy as np

from draftsmith.decode.sequence import Generation
from draftsmith.decode.stats import Stats

_RESAMPLES = 2000
_PERCENTILES = 50, 95, 99
_REPEATED_TOKENS = 4
_LOOPING, _LOOP_WINDOW = 0.5, 128  # of the 4-grams in so many tokens. Code and arithmetic repeat fewer
FEWEST_PROMPTS = 5  # with fewer, a bootstrap interval is far too narrow
UNTIMED = (
    "tokens_per_second",
    "baseline_tokens_per_second",
    "speedup",
    "speedup_with_prefill",
    "latency",
    "baseline_latency",
    "seconds",
)


def counts(total: Stats) -> dict[str, Any]:
    outcomes = list(zip_longest(total.accepted_by_position, total.rejected_by_position, fillvalue=0))
    return {
        "rounds": total.rounds,
        "drafted": total.drafted,
        "accepted": total.accepted,
        "tokens": total.tokens,
        "drafted_by_position": list(total.drafted_by_position),
        "accepted_by_position": list(total.accepted_by_position),
        "mean_accepted_length": total.mean_accepted_length,
        "acceptance_rate": total.acceptance_rate,
        "conditional_acceptance": [accepted / (accepted + rejected) for accepted, rejected in outcomes],
        "cumulative_acceptance": [accepted / total.rounds for accepted, _ in outcomes],
        "rejection_share": sum(total.rejected_by_position) / total.rounds if total.rounds else 0.0,
    }


def figures(rows: Sequence[int], answers: Sequence[Generation], plain: Sequence[Generation] | None) -> dict[str, Any]:
    """`rows` says whose turn each answer is. Without `plain` answers to compare with, nothing was timed."""
    total = sum((answer.stats for answer in answers), Stats())
    lengths = bootstrap(rows, [(answer.stats.tokens, answer.stats.rounds) for answer in answers])
    found = {"prompts": len(set(rows)), "turns": len(rows), **counts(total), "repetition": repetition(answers)}
    intervals = {"mean_accepted_length": interval(ratio(*lengths)), "speedup": None}
    if plain is None:
        return found | dict.fromkeys(UNTIMED) | {"intervals": intervals}

    baseline = sum((answer.stats for answer in plain), Stats())
    ours, theirs = (
        ratio(*bootstrap(rows, [(answer.stats.tokens, answer.stats.decode_seconds) for answer in side]))
        for side in (answers, plain)
    )
    drafting, verifying = total.draft_seconds, total.verify_seconds
    return found | {
        "tokens_per_second": total.tokens_per_second,
        "baseline_tokens_per_second": baseline.tokens_per_second,
        "speedup": total.tokens_per_second / baseline.tokens_per_second if total.rounds and baseline.rounds else None,
        "speedup_with_prefill": _rate_with_prefill(answers) / _rate_with_prefill(plain),
        "intervals": intervals | {"speedup": interval(ratio(ours, theirs))},
        "latency": latency(answers),
        "baseline_latency": latency(plain),
        "seconds": {
            "prefill": total.prefill_seconds,
            "drafting": drafting,
            "verifying": verifying,
            "other": total.decode_seconds - drafting - verifying,
        },
    }


def _rate_with_prefill(answers: Sequence[Generation]) -> float:
    seconds = sum(answer.stats.prefill_seconds + answer.stats.decode_seconds for answer in answers)
    return sum(len(answer.sources) for answer in answers) / seconds


def bootstrap(rows: Sequence[int], values: Sequence[Sequence[float]]) -> np.ndarray:
    """[columns of `values`, resamples]: their sums over resampled rows. Equal `rows` are resampled alike."""
    distinct, owner = np.unique(rows, return_inverse=True)
    times_drawn = np.random.default_rng(0).multinomial(len(distinct), [1 / len(distinct)] * len(distinct), _RESAMPLES)
    return (times_drawn[:, owner] @ np.array(values, dtype=float)).T


def ratio(above: np.ndarray, below: np.ndarray) -> np.ndarray:
    return above / np.where(below > 0, below, np.nan)


def interval(estimates: np.ndarray) -> list[float] | None:
    """The middle 95%, or None if all are the same, as they are with one prompt."""
    finite = estimates[np.isfinite(estimates)]
    return np.percentile(finite, [2.5, 97.5]).tolist() if len(finite) and np.ptp(finite) > 1e-12 else None


def percentiles(values: Sequence[float]) -> dict[str, float] | None:
    return {f"p{rank}": float(np.percentile(values, rank)) for rank in _PERCENTILES} if values else None


def latency(answers: Sequence[Generation]) -> dict[str, dict[str, float] | None]:
    per_token = [
        (answer.times[-1] - answer.times[0]) / (len(answer.times) - 1) for answer in answers if len(answer.times) > 1
    ]
    return {
        "time_to_first_token": percentiles([answer.times[0] - answer.arrived for answer in answers]),
        "time_per_output_token": percentiles(per_token),
        "throughput": percentiles([len(answer.times) / (answer.times[-1] - answer.arrived) for answer in answers]),
    }


def loops(answer: Generation) -> bool:
    """Whether an answer loops. Only its end is judged, since a long answer repeats much without looping."""
    return _repeats([answer.new_tokens[-_LOOP_WINDOW:]]) > _LOOPING


def repetition(answers: Sequence[Generation]) -> float:
    """The share of the answers' 4-grams that came earlier in the same answer."""
    return _repeats([answer.new_tokens for answer in answers])


def _repeats(texts: Sequence[list[int]]) -> float:
    grams = [list(zip(*(text[at:] for at in range(_REPEATED_TOKENS)), strict=False)) for text in texts]
    total = sum(map(len, grams))
    return 1 - sum(len(set(of_text)) for of_text in grams) / total if total else 0.0
