"""Timing the parts of a round in an engine that reports its own clock in its replies.

A request cannot choose its draft length. But a prompt that adds n tokens to the cached one is a pass over n tokens, as
verifying is, and a streamed answer tells each round's length and time. What a round takes beyond its pass is drafting.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle, islice, pairwise
from statistics import median
from typing import Any

from draftsmith.distill.endpoint import Endpoint
from draftsmith.errors import DraftsmithError
from draftsmith.evaluate.prediction.cost_model import LONGEST, monotone
from draftsmith.formats.engines.base import ServingEngine
from draftsmith.progress import progress_bar

_SWEEPS = 7  # over all sizes of a pass
_TOKENS = 8  # whose rounds are timed in each sweep


@dataclass(frozen=True)
class Timings:
    """The milliseconds of one sweep. Ratios are taken within a sweep, so that a drift of the machine cancels."""

    passes: list[float]  # over 1, 2, 3, ... tokens, with the drafter's catching up
    rounds: list[tuple[int, float]]  # the tokens drafted, and the time
    plain_step: float | None  # of the server without a drafter


def time_rounds(
    engine: ServingEngine, server: Endpoint, baseline: Endpoint | None, prompt: Sequence[int], length: int
) -> list[Timings]:
    """`length` is the server's longest draft."""
    sizes, sweeps = range(1, max(LONGEST, length) + 2), []
    with progress_bar("Timing the engine's rounds") as show:
        for sweep in range(_SWEEPS):
            if not engine.timings(server, tokens := list(prompt), 1):
                raise DraftsmithError(f"{server.name} reports no timings. Ask the engine itself, not a proxy.")
            passes = {}
            for size in [*sizes[sweep:], *sizes[:sweep]]:  # so that none always follows the same other
                tokens += islice(cycle(prompt), size)
                (timed,) = engine.timings(server, tokens, 1)
                if timed.prefilled != size:
                    raise DraftsmithError(
                        f"{server.name} computed {timed.prefilled} tokens where {size} were new, so its passes "
                        "cannot be timed. Keep other traffic away from it, and leave its prompt cache on."
                    )
                passes[size] = timed.prefill_ms
            plain = median(time for _, time in _rounds(engine, baseline, prompt, 0)) if baseline else None
            sweeps.append(Timings([passes[size] for size in sizes], _rounds(engine, server, prompt, length), plain))
            show((sweep + 1) / _SWEEPS, f"{sweep + 1} sweeps")
    return sweeps


def costs_of(sweeps: Sequence[Timings], length: int, drafts_blocks: bool) -> dict[str, Any]:
    """Return the costs in plain steps, under the keys of `EngineCosts`."""
    units = [median(sweep.passes) for sweep in sweeps]  # steadier than any one pass
    passes = monotone(
        [
            median(sweep.passes[at] / unit for sweep, unit in zip(sweeps, units, strict=True))
            for at in range(len(sweeps[0].passes))
        ]
    )
    # A draft that stopped early took a step for the token that it dropped.
    rounds = [
        (passes[drafted], 1 if drafts_blocks else min(drafted + 1, length), time / unit)
        for sweep, unit in zip(sweeps, units, strict=True)
        for drafted, time in sweep.rounds
    ]
    step = max(0.0, median((time - verifying) / steps for verifying, steps, time in rounds))
    # A prompt's pass can cost more than a round's. The rounds that were seen then set the scale.
    scale = median(time / (verifying + steps * step) for verifying, steps, time in rounds)
    if plain_steps := [sweep.plain_step / unit for sweep, unit in zip(sweeps, units, strict=True) if sweep.plain_step]:
        plain = median(plain_steps) / scale
    else:  # the drafter catches up with one token in about one of its steps
        plain = passes[0] if drafts_blocks else max(passes[0] - step, passes[0] / 2)
    return {
        "verify": [cost / passes[0] for cost in passes],
        "first_draft_step": step / plain,
        "further_draft_step": 0.0 if drafts_blocks else step / plain,
        "catch_up": passes[0] / plain - 1,
    }


def _rounds(engine: ServingEngine, server: Endpoint, prompt: Sequence[int], length: int) -> list[tuple[int, float]]:
    """Time an answer's first rounds, whose drafts its end cannot shorten. A round's tokens all report one time."""
    ends = {timing.writing_ms: timing for timing in engine.timings(server, prompt, 1 + _TOKENS + length)}
    rounds = [
        (after.drafted - before.drafted, after.writing_ms - before.writing_ms)
        for before, after in pairwise(ends.values())
        if before.written <= _TOKENS
    ]
    # A token that is half a character is not streamed, which joins two rounds.
    if not (rounds := [(drafted, time) for drafted, time in rounds if drafted <= length]):
        raise DraftsmithError(f"{server.name} timed no round with up to {length} draft tokens. Check its drafter.")
    return rounds
