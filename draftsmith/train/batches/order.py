"""The order of the examples and the learning-rate schedule. Both depend only on the seed and the step."""

import math
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import count
from typing import TypeVar

T = TypeVar("T")

DECAY_SHARE = 0.4


def global_batches(lengths: Sequence[int], batch_tokens: int, seed: int) -> Iterator[list[int]]:
    """Yield endless batches of example indices. Each just reaches `batch_tokens`, whatever the number of ranks."""
    batch, tokens = [], 0
    for epoch in count():
        for index in random.Random(f"{seed}/{epoch}").sample(range(len(lengths)), len(lengths)):
            batch.append(index)
            tokens += lengths[index]
            if tokens >= batch_tokens or len(batch) == len(lengths):
                yield batch
                batch, tokens = [], 0


def steps_for(epochs: float, lengths: Sequence[int], batch_tokens: int, seed: int) -> int:
    batches, steps, examples = global_batches(lengths, batch_tokens, seed), 0, 0
    while examples < epochs * len(lengths):
        steps, examples = steps + 1, examples + len(next(batches))
    return steps


def packed(items: Iterable[T], size: Callable[[T], int], limit: int) -> Iterator[list[T]]:
    """Yield consecutive groups whose total size is at most `limit`. A larger item gets a group of its own."""
    group: list[T] = []
    for item in items:
        if group and sum(map(size, group)) + size(item) > limit:
            yield group
            group = []
        group.append(item)
    if group:
        yield group


def rate_factor(step: int, steps: int, warmup: int, start: int = 0) -> float:
    """Return the learning rate's factor: it warms up from step `start`, holds, and then decays linearly to zero."""
    return max(0.0, min(1.0, (step - start + 1) / (warmup + 1), (steps - step) / (DECAY_SHARE * steps)))


def refit(step: int, steps: int, most: int, affordable: float) -> int:
    """Return the new length of a timed run, given how many more steps the clock allows.

    The learning rate is flat until the decay starts. Up to that point the length can change, and the run is still
    exactly the one that would have been planned with the new length.
    """
    if step > (1 - DECAY_SHARE) * steps:
        return steps
    return min(most, max(1, math.ceil(step / (1 - DECAY_SHARE)), step + int(affordable)))
