"""The division of `--minutes` between writing data, training and measuring."""

import math
import time
from dataclasses import dataclass
from typing import Self

from draftsmith.evaluate.contexts import ANSWER_TOKENS, PROMPTS
from draftsmith.pipeline.planning.schedule import compile_seconds
from draftsmith.pipeline.planning.timing import Rates
from draftsmith.train.priming import priming_tokens
from draftsmith.train.trainee import Trainee

_MARGIN = 0.97
_USUAL_MEASURING_SHARE, _MOST_MEASURING_SHARE = 0.1, 0.2
# Of what measuring and the fixed costs leave. Between these, it is the share that allows so many epochs.
_LEAST_WRITING_SHARE, _MOST_WRITING_SHARE, _USEFUL_EPOCHS = 0.45, 0.55, 5
PHASE_SHARE = 0.4  # of the minutes: about what writing and training each get in a run of some length
# Replay, and then timing plain decoding, the drafter, lookup and both, cost about this many plain decodings.
_MEASURED_DECODINGS = 5
_TOKENS_FOR_A_SPEEDUP = 480  # ten short answers
_LEAST_MEASURING = 10.0  # seconds
_MEASURING_GRAPHS = 12  # roughly, over all the ways of decoding that are compared
_REPLAY_COST = 1.5  # Writing answers and replaying them takes about this many times as long as the writing.
# The rates are timed at a short context. A long one takes at least the first multiple, and several points the second.
_LEAST_CONTEXT_COST, _CONTEXT_COST = 2, 10
_PRIMING_COST = 1.5  # of a token, in training passes over it


@dataclass(frozen=True)
class TimeBudget:
    """When each part of a timed run should end, on the monotonic clock."""

    writing_ends: float
    training_ends: float
    ends: float
    rates: Rates
    set_up: float = 0.0  # the seconds between the end of writing and the first step
    contexts: float = 0.0  # the seconds for measuring acceptance by context

    @classmethod
    def divide(cls, started: float, minutes: float, rates: Rates, trainee: Trainee, reloading: float = 0.0) -> Self:
        """`reloading` is the time that it takes to load the target again for measuring."""
        now, ends = time.monotonic(), started + minutes * 60 * _MARGIN
        data = trainee.recipe.data
        if trainee.recipe.teacher.endpoints:
            training_ends = ends - _replaying(minutes * 60, rates, data.test_prompts, data.max_new_tokens)
        else:
            training_ends = ends - _measuring(minutes * 60, rates, data.test_prompts * data.max_new_tokens, reloading)
        contexts = _measuring_contexts(minutes * 60, rates, trainee.recipe.max_context)
        left = (training_ends := training_ends - contexts) - now
        priming = _PRIMING_COST * priming_tokens(trainee.drafter) / rates.train
        balanced = rates.train / (rates.train + _USEFUL_EPOCHS * rates.write)
        share = min(_MOST_WRITING_SHARE, max(_LEAST_WRITING_SHARE, balanced))
        set_up = min(left / 4, priming + compile_seconds(trainee, left * (1 - share)))
        # As the last batch empties, a graph is captured for each smaller size: about two for each halving.
        emptying = min(left / 8, 2 * math.log2(data.batch_size) * rates.capture)
        return cls(now + (left - set_up) * share - emptying, training_ends, ends, rates, set_up, contexts)

    def contexts_end(self) -> float:
        """Return when measuring by context must end, if it begins now."""
        return min(self.ends, time.monotonic() + self.contexts)

    def has_enough(
        self, tokens: float, unwritten: float, rounds: int, features_ready: bool, rate: float = math.inf
    ) -> bool:
        """Whether to stop taking rows, with `tokens` taken, of which `unwritten` need `rounds` more rounds.

        Writing stops at its share of the time, or sooner if one pass over the data would fill the rest. Its `rate` so
        far includes what the first timing leaves out, such as sampling, storing features and capturing graphs. The
        batch empties toward the end, so the longest answer sets a time of its own.
        """
        written_by = time.monotonic() + unwritten / min(rate, self.rates.write) + rounds / self.rates.decode
        one_pass = tokens / self.rates.train + (0 if features_ready else tokens / self.rates.prefill)
        return written_by >= self.writing_ends or written_by + self.set_up + one_pass >= self.training_ends


def rate_so_far(written: int, unwritten: int, seconds: float) -> float:
    """Return the tokens per second to expect for the answers that are under way.

    The first batch's prompts and images are read before much is written, and that can take minutes. It is not repeated
    for the tokens that remain, so they are expected to take no longer than the time that has passed.
    """
    return max(written, unwritten, 1) / (seconds + 1e-9)


def _measuring(seconds: float, rates: Rates, test_tokens: int, reloading: float) -> float:
    """Return the seconds for measuring: its usual share, less if that is enough, or more if a speedup needs it."""
    fixed, token = (
        _LEAST_MEASURING + _MEASURING_GRAPHS * rates.capture + 2 * reloading,
        _MEASURED_DECODINGS / rates.decode,
    )
    whole = fixed + test_tokens * token
    least = fixed + test_tokens / rates.write + _TOKENS_FOR_A_SPEEDUP * token
    return min(whole, _MOST_MEASURING_SHARE * seconds, max(least, _USUAL_MEASURING_SHARE * seconds))


def _measuring_contexts(seconds: float, rates: Rates, context: int | None) -> float:
    """Return the seconds for writing earlier turns, reading them and answering after them. A brief run has none."""
    if not context:
        return 0.0
    usual = (
        context / rates.write + context / rates.prefill + ANSWER_TOKENS * max(1 / rates.decode, PROMPTS / rates.write)
    )
    allowed = min(_CONTEXT_COST * usual, _MOST_MEASURING_SHARE * seconds)
    return allowed if allowed >= _LEAST_CONTEXT_COST * usual else 0.0


def _replaying(seconds: float, rates: Rates, prompts: int, answer_tokens: int) -> float:
    """Return the seconds for measuring with a served teacher, which only writes the answers that are replayed."""
    writing = answer_tokens * max(1 / rates.decode, prompts / rates.write)
    return min(_MOST_MEASURING_SHARE * seconds, _LEAST_MEASURING + _REPLAY_COST * writing)
