"""A few seconds of timing, and the division of `--minutes` that follows from it."""

import time
from collections.abc import Callable
from dataclasses import dataclass

import torch

from draftsmith.data.rows import Example
from draftsmith.decode.stopwatch import Stopwatch
from draftsmith.heads.base import Batch
from draftsmith.train.trainee import Trainee

_MEASURING_SHARE = 0.2
_WRITING_SHARE = 0.5  # of what measuring leaves
# Plain decoding, the drafter, lookup and both together cost about this many plain decodings.
_MEASURED_DECODINGS = 3.5
_MARGIN = 0.97
_PROBE_TOKENS = 256


@dataclass(frozen=True)
class Rates:
    """Tokens per second on one rank."""

    decode: float  # one sequence alone
    write: float  # a full batch
    read: float  # the target's pass over given tokens
    train: float  # given the features


def time_rates(trainee: Trainee) -> Rates:
    lm, recipe = trainee.target.lm, trainee.recipe
    length = min(_PROBE_TOKENS, lm.context_length or _PROBE_TOKENS, trainee.drafter.context_length or _PROBE_TOKENS)
    tokens = tuple(index % lm.vocab_size for index in range(length))
    example = Example(tokens, tuple(index >= length // 4 for index in range(length)))

    def decode(sequences: int) -> float:
        stopwatch = Stopwatch(trainee.target, None, tokens[:1], sequences)
        step = stopwatch.verify(0)
        return sequences / min(step(), step())

    @torch.no_grad()
    def read() -> Batch:
        return Batch.pack([example], lm.forward_full([tokens[:-1]], trainee.drafter.taps).to(lm.device))

    def train() -> float:
        with trainee.autocast():
            loss = trainee(batch, step=2**31)
        loss.backward()
        return loss.item()

    batch = read()
    return Rates(
        decode=decode(1),
        write=decode(recipe.data.batch_size),
        read=length / _seconds(lambda: float(read().features.hidden.max())),
        train=length / _seconds(train),
    )


def _seconds(work: Callable[[], float]) -> float:
    """The faster of two runs. `work` returns a number from the device, so it has waited for it."""
    times = []
    for _ in range(2):
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return min(times)


@dataclass(frozen=True)
class Budget:
    """When each part of a timed run should end, on the monotonic clock."""

    writing_ends: float
    training_ends: float
    ends: float
    rates: Rates

    @classmethod
    def divide(cls, started: float, minutes: float, rates: Rates, test_tokens: int) -> "Budget":
        now, ends = time.monotonic(), started + minutes * 60 * _MARGIN
        training_ends = ends - min(minutes * 60 * _MEASURING_SHARE, test_tokens * _MEASURED_DECODINGS / rates.decode)
        return cls(now + (training_ends - now) * _WRITING_SHARE, training_ends, ends, rates)

    def has_enough(self, tokens: float, unwritten: float, rounds: int, features_ready: bool) -> bool:
        """Whether to stop taking rows, with `tokens` taken, of which `unwritten` need `rounds` more rounds.

        Writing stops at its share of the time, or sooner if one pass over the data would fill the rest.
        """
        written_by = time.monotonic() + unwritten / self.rates.write + rounds / self.rates.decode
        one_pass = tokens / self.rates.train + (0 if features_ready else tokens / self.rates.read)
        return written_by >= self.writing_ends or written_by + one_pass >= self.training_ends

    def answer_tokens(self) -> int:
        """The longest answers of which two can still be measured."""
        return max(16, int((self.ends - time.monotonic()) * self.rates.decode / _MEASURED_DECODINGS / 2))
