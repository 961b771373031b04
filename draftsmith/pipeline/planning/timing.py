"""How fast a run goes, by a short timing or by a card's data sheet, and the division of `--minutes` that follows."""

import random
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import psutil
import torch
from torch._dynamo.exc import TorchDynamoException

from draftsmith.data.rows import Example
from draftsmith.decode.engine import Engine
from draftsmith.decode.sequence import Request
from draftsmith.heads.batch import Batch
from draftsmith.models.cards import Gpu
from draftsmith.models.footprint import active_weights
from draftsmith.models.loading import Target
from draftsmith.models.model import CausalLM, Features
from draftsmith.models.sizes import Sizes
from draftsmith.options.decoding import Sampling
from draftsmith.pipeline.planning.memory import Footprint, count
from draftsmith.pipeline.planning.shapes import depths, longest_example, uses, usual_context
from draftsmith.progress import log
from draftsmith.train.packing import Packer
from draftsmith.train.recipe import Recipe
from draftsmith.train.trainee import Trainee

_MEASURING_SHARE = 0.2
_WRITING_SHARE = 0.5  # of what measuring leaves
PHASE_SHARE = (1 - _MEASURING_SHARE) * _WRITING_SHARE  # of the minutes, that writing gets, and training at least
# Replay, and then timing plain decoding, the drafter, lookup and both, cost about this many plain decodings.
_MEASURED_DECODINGS = 5
_LEAST_MEASURING = 10.0  # seconds
_MARGIN = 0.97
_PROBE_TOKENS = 256
_LOAD_SECONDS = 0.5
# The shares of a card's bandwidth and arithmetic that the fastest toolkits reach, with an 8B model on an H100.
_BANDWIDTH_SHARE, _FLOPS_SHARE = 0.72, 0.42
_EAGER_LAYER_SECONDS = 0.7e-3  # a guess: a target on several devices is not captured, and its launches bound a round


@dataclass(frozen=True)
class Rates:
    """Tokens per second of one copy of the target, and of the ranks that share it."""

    decode: float  # one sequence alone
    write: float  # a full batch
    prefill: float  # the target's pass over given tokens
    train: float  # given the features


@dataclass(frozen=True)
class Probe:
    """The work that is timed. A CPU is as fast on a few tokens as on many, and these are its sizes."""

    row: int = _PROBE_TOKENS
    example: int = _PROBE_TOKENS
    prompt_share: float = 1 / 4
    context: int = 1  # of the rounds
    rounds: int = 2
    compiled: bool = False

    @classmethod
    def of_the_run(cls, recipe: Recipe, lm: CausalLM) -> Self:
        """A GPU shows its rates only on a whole row, and with as many keys to read as the answers will have."""
        row, compiled = recipe.train.micro_batch_tokens, bool(recipe.train.compile)
        return cls(row, longest_example(recipe, lm), 1 / 8, usual_context(recipe, lm), 8, compiled)


@contextmanager
def on_idle_cores() -> Iterator[None]:
    """Use no more threads than there are idle cores. Each operator waits for its slowest thread, however slow."""
    threads = torch.get_num_threads()
    if threads > 1:
        idle = sum(1 - busy / 100 for busy in psutil.cpu_percent(_LOAD_SECONDS, percpu=True))
        if (fewer := max(1, round(idle))) < threads:
            log(f"Other work keeps some cores busy, so this run uses {fewer} of {threads} threads.")
            torch.set_num_threads(fewer)
    try:
        yield
    finally:
        if torch.get_num_threads() != threads:
            torch.set_num_threads(threads)


def time_rates(trainee: Trainee, probe: Probe | None = None) -> Rates:
    target, lm, sequences = trainee.target, trainee.target.lm, trainee.recipe.data.batch_size
    probe = probe or (Probe.of_the_run(trainee.recipe, lm) if lm.device.type == "cuda" else Probe())
    length = min(filter(None, (probe.example, lm.context_length, trainee.drafter.context_length)))
    example = Example(_tokens(target, length), tuple(index >= length * probe.prompt_share for index in range(length)))
    examples = [example] * max(1, probe.row // probe.example)

    def prefill() -> Features:
        return Features.join(lm.features([each.tokens[:-1] for each in examples], trainee.drafter.taps)).to(lm.device)

    return Rates(
        decode=1 / _round_seconds(target, 1, probe),
        write=sequences / _round_seconds(target, sequences, probe),
        prefill=len(examples) * length / _seconds(lambda: float(prefill().hidden.max())),
        train=len(examples) * length * target.ranks / _training_seconds(trainee, examples, prefill(), probe),
    )


def _tokens(target: Target, length: int, seed: int = 0) -> tuple[int, ...]:
    return tuple(random.Random(seed).choices(range(target.lm.vocab_size), k=length))


def _round_seconds(target: Target, sequences: int, probe: Probe) -> float:
    """A round's time grows in step with its context, so two short ones tell that of a long one."""

    def timed(length: int) -> float:
        engine = Engine(replace(target, eos_ids=frozenset()), slots=sequences)
        for seed in range(sequences):  # they differ, or they would share their keys
            engine.add(
                Request(_tokens(target, length, seed), Sampling(max_new_tokens=probe.rounds + 1, temperature=0.0))
            )
        times = []
        while len(engine):
            started = engine.clock()  # which leaves out capture
            engine.step()
            times.append((-len(engine.last_round), engine.clock() - started))
        written, seconds = min(times)  # the fastest of the fullest rounds
        return seconds * sequences / max(1, -written)

    shortest, near = timed(1), min(probe.context // 2, _PROBE_TOKENS)
    return shortest + max(0.0, timed(near) - shortest) * probe.context / near if near > 1 else shortest


def _training_seconds(trainee: Trainee, examples: list[Example], features: Features, probe: Probe) -> float:
    """Of one pass, compiled where training's will be. The first run compiles, and only the faster one counts."""
    share = trainee.drafter.anchor_share

    def train(batch: Batch) -> float:
        with trainee.autocast():
            loss = trainee(batch, step=2**31)
        loss.backward()
        return loss.item()

    if probe.compiled:
        lengths, supervised = [len(each.tokens) for each in examples], [sum(each.mask[1:]) for each in examples]
        shape = Packer.of(lengths, supervised, probe.row, share, padded=True).shape
        with suppress(TorchDynamoException):  # the loop says so, and trains uncompiled too
            return _seconds(partial(train, Batch.pack(examples, features, share, shape=shape)))
    return _seconds(partial(train, Batch.pack(examples, features, share)))


def _seconds(work: Callable[[], float]) -> float:
    """The faster of two runs. `work` returns a number from the device, so it has waited for it."""
    times = []
    for _ in range(2):
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return min(times)


def estimate_rates(footprint: Footprint, card: Gpu) -> Rates:
    """A round reads the weights and its sequences' keys, and the other passes are bound by arithmetic."""
    recipe, lm, drafter = footprint.recipe, footprint.trainee.target.lm, footprint.trainee.drafter
    ranks, context, sizes = recipe.loading.tensor_parallel_size, usual_context(recipe, lm), Sizes.of(lm)
    bandwidth, flops = ranks * card.bandwidth * _BANDWIDTH_SHARE, ranks * card.flops * _FLOPS_SHARE
    prefill = 2 * active_weights(lm) + 4 * len(lm.layers) * sizes.heads * sizes.head_size * context

    def round_seconds(sequences: int) -> float:
        weights = footprint.layer_bytes + ranks * lm.vocab_size * lm.width * lm.dtype.itemsize
        keys = footprint.shards * footprint.kv_bytes * min(sequences * context, footprint.pool_tokens)
        launches = len(lm.layers) * _EAGER_LAYER_SECONDS * (footprint.shards > 1)
        return max(launches, max(weights / bandwidth, sequences * prefill / flops) + keys / bandwidth)

    # A trained weight takes 6 FLOPs where it is used, a frozen one on a gradient's way 4, and the teacher's 2.
    lookups = {part.weight for part in drafter.modules() if isinstance(part, torch.nn.Embedding)}
    others = lookups | set(drafter.output_parameters())
    layers = sum(each.numel() * uses(drafter, name) for name, each in drafter.named_parameters() if each not in others)
    guesses = depths(drafter) * drafter.anchor_share
    train = 6 * layers + (4 * guesses * count(drafter.output_parameters()[:1]) + 2 * len(drafter.vocabulary) * lm.width)
    sequences = recipe.data.batch_size
    return Rates(1 / round_seconds(1), sequences / round_seconds(sequences), flops / prefill, flops / train)


@dataclass(frozen=True)
class TimeBudget:
    """When each part of a timed run should end, on the monotonic clock."""

    writing_ends: float
    training_ends: float
    ends: float
    rates: Rates

    @classmethod
    def divide(cls, started: float, minutes: float, rates: Rates, test_tokens: int) -> "TimeBudget":
        now, ends = time.monotonic(), started + minutes * 60 * _MARGIN
        measuring = _LEAST_MEASURING + test_tokens * _MEASURED_DECODINGS / rates.decode
        training_ends = ends - min(minutes * 60 * _MEASURING_SHARE, measuring)
        return cls(now + (training_ends - now) * _WRITING_SHARE, training_ends, ends, rates)

    def has_enough(self, tokens: float, unwritten: float, rounds: int, features_ready: bool) -> bool:
        """Whether to stop taking rows, with `tokens` taken, of which `unwritten` need `rounds` more rounds.

        Writing stops at its share of the time, or sooner if one pass over the data would fill the rest.
        """
        written_by = time.monotonic() + unwritten / self.rates.write + rounds / self.rates.decode
        one_pass = tokens / self.rates.train + (0 if features_ready else tokens / self.rates.prefill)
        return written_by >= self.writing_ends or written_by + one_pass >= self.training_ends
