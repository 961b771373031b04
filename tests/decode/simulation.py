"""The real engine, lookup and controller on a simulated GPU.

Only the graphs are replaced. A replay advances a clock by what the round would cost, and reports what a drafter of a
given skill and lookup's real candidates would get of a given text. The host's work is charged to the same clock.
"""

from dataclasses import dataclass
from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from draftsmith.decode import engine as engine_module
from draftsmith.decode import runner as runner_module
from draftsmith.decode.batching.memory import KVBudget
from draftsmith.decode.control import adaptive, costs
from draftsmith.decode.engine import Engine
from draftsmith.decode.outcome import Report
from draftsmith.decode.proposals.calibration import BINS
from draftsmith.decode.proposals.drafting import Drafting
from draftsmith.decode.proposals.lookup import CONTINUATIONS, PromptLookup, lookup_chains
from draftsmith.decode.round import RoundResult
from draftsmith.decode.sequence import Request
from draftsmith.decode.tree import BY_BOTH, BY_DRAFTER, BY_LOOKUP
from draftsmith.models.model import Features
from draftsmith.options.decoding import Sampling

VOCABULARY, PROMPT, ANSWER, TEXTS = 2000, 64, 256, 8
_JITTER, _STALLS = 0.03, 0.01  # rounds vary by this share, and this share of them stall for a step
USELESS, WEAK, STRONG = 0.002, 0.32, 0.8  # the chance that a drafter's first guess is right
_NEXT_GUESS = 0.2  # each further guess finds this share of what is left, times that chance over a half


@dataclass(frozen=True)
class Machine:
    """Milliseconds. The first five are fitted to an H100's rounds, and the last two are estimates."""

    plain: float
    row: float  # of a verifying pass
    step: float  # of the drafter
    tree: float = 0.25  # selecting, accepting and committing
    merge: float = 0.043  # of lookup's candidates, at each step
    eager_feed: float = 2.0
    switch: float = 0.03  # to another graph than the last


SMALL, LARGE = Machine(plain=1.11, row=0.004, step=0.257), Machine(plain=6.67, row=0.02, step=0.47)
# Milliseconds of the host's work: for each round, and for each sequence in it.
LOOKUP, CALIBRATION, READING = (0.06, 0.03), (0.05, 0.01), (0.0, 0.01)
CONTROLLER = {
    (adaptive.AdaptiveController, "plan"): 0.007,
    (PromptLookup, "latest_match"): 0.008,
    (adaptive.AdaptiveController, "_review"): 0.15,
    (costs._RatioFilter, "update"): 0.06,
}


@cache
def text(seed, copying):
    """Words by Zipf's law. In some texts many stretches repeat earlier ones, and in others few."""
    draws, tokens = np.random.default_rng(seed), []
    chances, copies = 1 / np.arange(3, VOCABULARY + 1), copying * (0.02, 0.06, 0.25, 0.06)[seed % 4]
    words = iter(draws.choice(np.arange(2, VOCABULARY), 2 * ANSWER + PROMPT, p=chances / chances.sum()).tolist())
    while len(tokens) < PROMPT + 2 * ANSWER:
        if len(tokens) > PROMPT and draws.random() < copies:
            start = draws.integers(len(tokens))
            tokens += tokens[start : start + draws.geometric(1 / 16)]
        tokens.append(next(words))
    return tokens, draws.random(len(tokens)).tolist()


@cache
def guesses(skill, width):
    """The chance of each of a drafter's guesses at one depth."""
    chances = [skill]
    while len(chances) < width:
        chances.append((1 - sum(chances)) * _NEXT_GUESS * min(1, 2 * skill) * 0.7 ** (len(chances) - 1))
    return chances


@cache
def beam(skill, shape):
    """The chances of a drafter's candidates in ascending order, and the least that is extended at each depth."""
    found, frontier, cuts = [np.zeros(0)], np.ones(1), []
    for _ in range(shape.depth):
        cuts.append(frontier[0])
        found.append(np.outer(frontier, guesses(skill, shape.width)).ravel())
        frontier = np.sort(found[-1])[-shape.width :]
    return np.sort(np.concatenate(found)), cuts


def accepted_path(skill, shape, tokens, luck, chains):
    """The rank and source of each node that the coming `tokens` accept. `chains` are lookup's, if it takes part."""
    if not shape.nodes:
        return [(0, 0)]
    drafted, cuts = beam(skill, shape)
    copies, chances = (chains[0].T.tolist(), chains[1].T.tolist()) if chains is not None else ([], [])
    rivals = np.sort(np.append(drafted, chains[1].cumprod(axis=0))) if chains is not None else drafted
    path, score, live = [(0, 0)], 1.0, range(len(copies))
    for depth, (token, draw) in enumerate(zip(tokens[: shape.nodes], luck, strict=False)):
        own = 0.0
        for chance in guesses(skill, shape.width) if depth < shape.depth and score >= 0.999 * cuts[depth] else ():
            if (draw := draw - chance) < 0:
                own = chance
                break
        live = [chain for chain in live if copies[chain][depth] == token]
        copied = chances[live[0]][depth] if live else 0.0
        score *= 1 - (1 - own) * (1 - copied)
        rank = max(path[-1][0] + 1, 1 + len(rivals) - int(rivals.searchsorted(1.001 * score)))
        if not score or rank > shape.nodes:
            break
        path.append((rank, BY_DRAFTER if not live else BY_BOTH if own else BY_LOOKUP))
    return path


def price(machine, shape, sequences, calibrated=False):
    """Of a round."""
    verifying = machine.plain + machine.row * (sequences * (1 + shape.nodes) - 1)
    host = [READING, *[LOOKUP] * shape.lookup, *[CALIBRATION] * calibrated]
    drafting = machine.tree + shape.depth * (machine.step + machine.merge * shape.lookup)
    return verifying + bool(shape.nodes) * (drafting + sum(once + each * sequences for once, each in host))


@cache
def offered(seed, copying):
    """Lookup's chains at each position of the answer."""
    tokens, found = text(seed, copying)[0], []
    lookup = PromptLookup(tokens[: PROMPT + 1], 1, 4)
    for token in tokens[PROMPT + 1 : PROMPT + ANSWER]:
        found.append(lookup_chains([lookup], [PROMPT + ANSWER - len(lookup.tokens) - 1], None, 32, CONTINUATIONS)[:, 0])
        lookup.tokens.append(token)
    return found


@cache
def fixed_rounds(shape, skill, seed, copying):
    """Those that one answer takes."""
    (tokens, luck), rounds, at = text(seed, copying), 0, PROMPT + 1
    while at < PROMPT + ANSWER:
        chains = offered(seed, copying)[at - PROMPT - 1][:, : shape.nodes, : shape.width] if shape.lookup else None
        rounds, at = rounds + 1, at + len(accepted_path(skill, shape, tokens[at:], luck[at:], chains))
    return rounds


def fixed_speed(shape, skill, machine, copying=1.0, slots=1, seed=0):
    """Tokens a millisecond with this shape in every round. It pays for no controller, calibration or catching up."""
    rounds = sum(fixed_rounds(shape, skill * bool(shape.depth), 100 * seed + at, copying) for at in range(TEXTS))
    mean = price(machine, shape, slots) * (1 + _JITTER / 2) + _STALLS * machine.plain
    return slots * TEXTS * (ANSWER - 1) / (rounds * mean)


class Simulation:
    """Decodes `answers` texts, `slots` at a time, with a controller that knows nothing, or what `after` learnt."""

    def __init__(
        self, target, drafter, speculation, skill, machine, copying=1.0, slots=1, answers=TEXTS, seed=0, after=None
    ):
        self.skill, self.machine, self.draws = skill, machine, np.random.default_rng(seed)
        self.now, self.shapes, self.eager_feeds = 0.0, [], 0
        with pytest.MonkeyPatch.context() as patch:
            for module in engine_module, runner_module:
                patch.setattr(module, "time", SimpleNamespace(perf_counter=lambda: self.now / 1000))
            for (owner, name), price in CONTROLLER.items():
                patch.setattr(owner, name, self._charged(getattr(owner, name), price))
            patch.setattr(engine_module, "captures", lambda *_: True)
            patch.setattr(Drafting, "feed", self._eager_feed)
            engine = self.engine = Engine(target, drafter, speculation, slots, budget=KVBudget(30 * slots, 8192))
            engine.runner._captured, engine.runner._captured_feed = self._captured, self._captured_feed
            engine.controllers = after.engine.controllers if after else engine.controllers
            engine.scheduler.contiguous = False

            texts, sampling = (
                [text(100 * seed + at % TEXTS, copying) for at in range(answers)],
                Sampling(max_new_tokens=ANSWER),
            )
            self.texts = {engine.add(Request(each[0][:PROMPT], sampling)): each for each in texts}
            while len(engine) >= slots:
                engine.step()
        self.speed = sum(each.stats.tokens for each in self.texts) / self.now  # tokens a millisecond

    def _charged(self, function, price):
        def charged(*given):
            self.now += price
            return function(*given)

        return charged

    def _eager_feed(self, batch, packing):
        self.now += self.machine.eager_feed
        self.eager_feeds += 1

    def _captured_feed(self, bucket):
        rows = bucket * self.engine.runner.lookahead
        price = self.machine.switch + self.machine.step + rows * self.machine.row / 30  # for one layer of thirty
        return torch.zeros(bucket, dtype=torch.long), self._charged(lambda: None, price)

    def _captured(self, arrays, shape, mode):
        inputs, machine = self.engine.runner.on_device(arrays), self.machine
        slots, lookup, factors = (each if each is None else each.numpy() for each in inputs)
        usual = price(machine, shape, len(slots), factors is not None)
        features = Features(*torch.zeros(2, len(slots), 0))

        def replay():
            self.now += usual * (1 + _JITTER * self.draws.random()) + (self.draws.random() < _STALLS) * machine.plain
            self.now += machine.switch * (self.shapes[-1:] != [shape])
            self.shapes.append(shape)
            fields = np.zeros((5, len(slots), shape.nodes + 1), int)
            running = {each.slot: each for each in self.engine.scheduler.running}
            for row, generation in enumerate(filter(None, map(running.get, slots.tolist()))):
                tokens, luck = (each[len(generation.tokens) :] for each in self.texts[generation])
                chains = None if lookup is None else lookup[:, row]
                path = accepted_path(self.skill, shape, tokens, luck, chains)
                for depth, (rank, source) in enumerate(path):
                    fields[:, row, rank] = tokens[depth], 1, 0, depth, source
            chosen, accepted, parents, depths, sources = torch.from_numpy(fields)
            if not shape.nodes:
                return RoundResult(Report.of_plain_step(chosen), features)
            evidence = None if factors is None else torch.zeros(len(slots), 2, BINS)
            report = Report.of_tree(
                chosen=chosen, accepted=accepted, parents=parents, depths=depths, sources=sources, evidence=evidence
            )
            return RoundResult(report, features)

        return runner_module._Graph(inputs, replay, 0.0)
