"""How fast a run goes, by a short timing or by a GPU's data sheet."""

import math
import random
import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import repeat
from typing import Self

import psutil
import torch

from draftsmith.data.rows import Example
from draftsmith.decode.engine import DEVICE_PREFILL_TOKENS, Engine
from draftsmith.decode.sequence import Request
from draftsmith.distill.teacher import Teacher
from draftsmith.evaluate.prediction.roofline import Machine
from draftsmith.heads.batch import Batch
from draftsmith.models.hardware import Gpu
from draftsmith.models.loading.target import Target
from draftsmith.models.model import CausalLM, Features
from draftsmith.options.decoding import Sampling
from draftsmith.pipeline.planning.memory import Footprint, count
from draftsmith.pipeline.planning.shapes import depths, longest_example, uses, usual_context
from draftsmith.progress import log
from draftsmith.train.recipe import Recipe
from draftsmith.train.trainee import Trainee

_PROBE_TOKENS = 256
_SERVED_ROUNDS = 12
_LEAST_ROUNDS_SHARE = 0.1  # Noise must not make a server's rounds look free.
_LOAD_SECONDS = 0.5
_TRAINING_MFU = 0.42  # The fastest toolkits reach this, with an 8B target on an H100.
_EAGER_LAYER_SECONDS = 0.7e-3  # a guess: a target on several devices is not captured, and its launches bound a round


@dataclass(frozen=True)
class Rates:
    """Tokens per second of one copy of the target, and of the ranks that share it."""

    decode: float  # one sequence alone
    write: float  # a full batch
    prefill: float  # the target's pass over given tokens
    train: float  # given the features
    capture: float = 0.0  # the seconds that capturing one round as a graph takes, where rounds are captured


@dataclass(frozen=True)
class Probe:
    """The work that is timed. A CPU is as fast on a few tokens as on many, and these are its sizes."""

    row: int = 2 * _PROBE_TOKENS
    example: int = _PROBE_TOKENS
    prompt_share: float = 1 / 4
    context: int = 1  # of the rounds
    rounds: int = 2

    @classmethod
    def of_the_run(cls, recipe: Recipe, lm: CausalLM) -> Self:
        """A GPU shows its rates only on a whole row, and with as many keys to read as the answers will have."""
        return cls(recipe.train.micro_batch_tokens, longest_example(recipe, lm), 1 / 8, usual_context(recipe, lm), 8)

    @classmethod
    def for_device(cls, recipe: Recipe, lm: CausalLM) -> Self:
        return cls.of_the_run(recipe, lm) if lm.device.type == "cuda" else cls()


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


def time_rates(
    trainee: Trainee, probe: Probe | None = None, teacher: Teacher | None = None, replicas: int = 1
) -> Rates:
    """`replicas` share a remote `teacher`."""
    target, lm, sequences = trainee.target, trainee.target.lm, trainee.recipe.data.batch_size
    examples = _examples(trainee, probe := probe or Probe.for_device(trainee.recipe, lm))
    if teacher and teacher.is_remote:
        return _served_rates(teacher, trainee, examples, replicas, training_rate(trainee, probe))

    def prefill() -> float:
        return float(lm.features([example.tokens[:-1] for example in examples], trainee.drafter.taps)[-1].hidden.max())

    captures: list[float] = []
    return Rates(
        decode=1 / _round_seconds(target, 1, probe, captures),
        write=sequences / _round_seconds(target, sequences, probe, captures),
        prefill=sum(len(example.tokens) for example in examples) / _seconds(prefill),
        train=target.ranks * training_rate(trainee, probe),
        capture=min(captures),  # the first also compiles kernels
    )


def _served_rates(teacher: Teacher, trainee: Trainee, examples: list[Example], replicas: int, train: float) -> Rates:
    """Ask as much of the servers as all replicas together will. No prompt comes twice, since servers cache them."""
    target, seeds = teacher.target, (secrets.randbits(32) for _ in repeat(None))

    def seconds(sequences: int, tokens: int) -> float:
        sampling = Sampling(max_new_tokens=tokens, temperature=0.0, ignore_eos=True)
        requests = [Request(_tokens(target, 2, next(seeds)), sampling) for _ in range(sequences)]
        started = time.perf_counter()
        teacher.writer(sequences).run(requests)
        return time.perf_counter() - started

    def writing_rate(sequences: int) -> float:
        """Two lengths separate the time of a round from that of a request, which would dominate a short answer."""
        first, whole = seconds(sequences, 1), seconds(sequences, 1 + _SERVED_ROUNDS)
        one_round = max(whole - first, _LEAST_ROUNDS_SHARE * whole) / _SERVED_ROUNDS
        tokens = trainee.recipe.data.max_new_tokens
        return sequences * tokens / (first + (tokens - 1) * one_round)

    length = min(len(examples[0].tokens), target.context_length or 2**31) - 1
    sequences = [_tokens(target, length, next(seeds)) for _ in range(len(examples) * replicas)]
    started = time.perf_counter()
    teacher.features(sequences, trainee.drafter.taps)
    prefill = length * len(examples) / (time.perf_counter() - started)
    return Rates(writing_rate(1), writing_rate(trainee.recipe.data.batch_size * replicas) / replicas, prefill, train)


def _examples(trainee: Trainee, probe: Probe) -> list[Example]:
    length = min(filter(None, (probe.example, trainee.target.lm.context_length, trainee.drafter.context_length)))
    mask = tuple(index >= length * probe.prompt_share for index in range(length))
    return [Example(_tokens(trainee.target, length), mask)] * max(1, probe.row // probe.example)


def _tokens(target: Target, length: int, seed: int = 0) -> tuple[int, ...]:
    return tuple(random.Random(seed).choices(range(target.lm.vocab_size), k=length))


def _round_seconds(target: Target, sequences: int, probe: Probe, captures: list[float]) -> float:
    """A round's time grows in step with its context, so two short ones tell that of a long one.

    What each of the two spent on capturing is added to `captures`.
    """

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
        captures.append(engine.runner.capture_seconds)
        written, seconds = min(times)  # the fastest of the fullest rounds
        return seconds * sequences / max(1, -written)

    shortest, near = timed(1), min(probe.context // 2, _PROBE_TOKENS)
    return shortest + max(0.0, timed(near) - shortest) * probe.context / near if near > 1 else shortest


def training_rate(trainee: Trainee, probe: Probe | None = None) -> float:
    """Tokens per second of one rank's passes, not compiled: a probe that compiled would cost what it is to save."""
    lm, drafter = trainee.target.lm, trainee.drafter
    examples = _examples(trainee, probe or Probe.for_device(trainee.recipe, lm))
    hidden = torch.ones(
        sum(len(example.tokens) - 1 for example in examples), lm.width, dtype=lm.dtype, device=lm.device
    )
    batch = Batch.pack(examples, Features(hidden, hidden.repeat(1, len(drafter.taps))), drafter.anchor_share)

    def train() -> float:
        with trainee.arithmetic():
            with trainee.autocast():
                loss = trainee(batch, step=2**31)
            loss.backward()
        return loss.item()

    return sum(len(example.tokens) for example in examples) / _seconds(train)


def _seconds(work: Callable[[], float]) -> float:
    """The faster of two runs. `work` returns a number from the device, so it has waited for it."""
    times = []
    for _ in range(2):
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return min(times)


def estimate_rates(footprint: Footprint, gpu: Gpu) -> Rates:
    """Estimate the target's passes by the roofline, and the drafter's training from its FLOPs."""
    recipe, lm, drafter = footprint.recipe, footprint.trainee.target.lm, footprint.trainee.drafter
    ranks, context, work = recipe.loading.tensor_parallel_size, usual_context(recipe, lm), footprint.work
    machine, copies = Machine(gpu, ranks), 1.0  # A replica has this many copies of the target to itself.
    if server := footprint.server:
        machine, work, copies = server.machine, server.work, footprint.servers_per_replica

    def round_seconds(sequences: int) -> float:
        if server:
            return machine.seconds(work, math.ceil(sequences / copies), 1, context)
        held = min(context, footprint.pool_tokens / sequences)  # The sequences that the pool has no room for wait.
        launches = len(lm.layers) * _EAGER_LAYER_SECONDS * (footprint.shards > 1)
        return max(launches, machine.seconds(work, sequences, 1, held))

    # In a long pass, recurrent states are not written back after each token.
    prefill = DEVICE_PREFILL_TOKENS / machine.seconds(
        replace(work.without_output(), state_bytes=0), 1, DEVICE_PREFILL_TOKENS, context
    )

    # A trained weight takes 6 FLOPs where it is used, a frozen one on a gradient's way 4, and the teacher's 2.
    lookups = {part.weight for part in drafter.modules() if isinstance(part, torch.nn.Embedding)}
    others = lookups | set(drafter.output_parameters())
    layers = sum(
        weight.numel() * uses(drafter, name) for name, weight in drafter.named_parameters() if weight not in others
    )
    guesses = depths(drafter) * drafter.anchor_share
    train = 6 * layers + (4 * guesses * count(drafter.output_parameters()[:1]) + 2 * len(drafter.vocabulary) * lm.width)
    sequences, flops = recipe.data.batch_size, ranks * gpu.flops * _TRAINING_MFU
    return Rates(1 / round_seconds(1), sequences / round_seconds(sequences), copies * prefill, flops / train)
