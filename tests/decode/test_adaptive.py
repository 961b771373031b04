"""The controller of captured rounds against fixed choices, with the host's work counted. No real clock is read."""

from collections import Counter
from dataclasses import replace
from functools import cache
from types import SimpleNamespace

import pytest
import torch

from draftsmith import Decoder
from draftsmith.decode import engine, runner
from draftsmith.decode.control import limits_of, lookahead_of
from draftsmith.decode.control.adaptive import AdaptiveController
from draftsmith.decode.control.controller import Controller
from draftsmith.decode.control.shapes import shapes_within
from draftsmith.decode.model_pair import load_pair
from draftsmith.decode.proposals.beam import Beam
from draftsmith.decode.round import Round
from draftsmith.decode.sequence import Request
from draftsmith.decode.state import RoundMode
from draftsmith.decode.tree import Shape
from draftsmith.heads.methods.medusa import Medusa, MedusaOptions
from draftsmith.models.loading.target import load_target
from draftsmith.options.decoding import PRESETS, Sampling, Speculation
from draftsmith.options.loading import Loading
from tests import tiny
from tests.decode.simulation import LARGE, SMALL, STRONG, USELESS, VOCABULARY, WEAK, Simulation, fixed_speed
from tests.operators import Operators

MACHINES = pytest.mark.parametrize("machine", [SMALL, LARGE], ids=["1 ms", "7 ms"])
SKILLS = pytest.mark.parametrize("skill", [USELESS, WEAK, STRONG], ids=["useless", "weak", "strong"])
TEXTS = pytest.mark.parametrize("copying", [1.0, pytest.param(0.0, marks=pytest.mark.exhaustive)])
# Plain decoding, chains, and trees with lookup, the drafter or both. Some are not among the controller's shapes.
FIXED = [Shape(), *(Shape(length, length) for length in (1, 2, 3, 4, 6))] + [
    Shape(nodes, depth, min(8, (nodes + 1) // 2), lookup)
    for nodes in (3, 7, 15, 32)
    for depth in (0, 1, 2, 3, 4, 6, 8)
    for lookup in (False, True)
    if depth <= nodes and (depth or lookup)
]


@pytest.fixture(scope="module")
def simulate(tmp_path_factory):
    """The models only prefill. A skill of None is no drafter."""
    name = tiny.build(
        tmp_path_factory.mktemp("simulated"), vocab_size=VOCABULARY, num_hidden_layers=1, max_position_embeddings=512
    )
    target = replace(load_target(name), eos_ids=frozenset())
    head = Medusa(target, MedusaOptions(num_heads=12), torch.arange(8))

    @cache
    def simulated(skill, machine, copying, slots=1, after=None, **speculation):
        answers = 16 if slots == 1 else 2 * slots
        drafting = skill and head, Speculation(**speculation), skill or 0
        return Simulation(target, *drafting, machine, copying, slots, answers, after=after)

    return simulated


@TEXTS
@MACHINES
@SKILLS
def test_it_is_within_five_percent_of_the_best_fixed_shape(simulate, skill, machine, copying):
    best = max(fixed_speed(shape, skill, machine, copying) for shape in FIXED)
    assert simulate(skill, machine, copying).speed > 0.95 * best


@TEXTS
@MACHINES
@SKILLS
def test_a_second_proposer_costs_no_more_than_its_trials(simulate, skill, machine, copying):
    alone = simulate(None, machine, copying), simulate(skill, machine, copying, lookup=False)
    assert simulate(skill, machine, copying).speed > 0.98 * max(each.speed for each in alone)


@MACHINES
def test_it_seldom_feeds_a_drafter_eagerly_and_captures_few_of_its_shapes(simulate, machine):
    for skill in USELESS, WEAK, STRONG:
        found = simulate(skill, machine, 1.0)
        assert found.eager_feeds < len(found.shapes) / 200 and len(set(found.shapes)) <= 14


@pytest.mark.exhaustive
@MACHINES
@SKILLS
def test_a_batch_is_near_the_fixed_sizes_within_its_first_few_hundred_rounds(simulate, skill, machine):
    fixed = [simulate(None, machine, 1.0, 16, **each) for each in ({"lookup": False}, {"tree_size": 3})]
    fixed += [simulate(skill, machine, 1.0, 16, **each) for each in ({"num_speculative_tokens": 3}, {"tree_size": 7})]
    assert simulate(skill, machine, 1.0, 16).speed > 0.93 * max(each.speed for each in fixed)


@pytest.mark.parametrize(("before", "now", "share"), [(USELESS, STRONG, 0.8), (STRONG, USELESS, 0.93)])
def test_it_follows_a_drafter_whose_skill_changes_with_the_text(simulate, before, now, share):
    """A controller that kept its choice would reach 0.6 of the best speed, and 0.4."""
    changed = simulate(now, SMALL, 0.0, after=simulate.__wrapped__(before, SMALL, 0.0))
    assert changed.speed > share * max(fixed_speed(shape, now, SMALL, 0.0) for shape in FIXED)


def test_most_rounds_reuse_the_last_choice(simulate, monkeypatch):
    reviews, review = [], AdaptiveController._review
    monkeypatch.setattr(AdaptiveController, "_review", lambda *given: reviews.append(1) or review(*given))
    rounds = len(simulate.__wrapped__(USELESS, SMALL, 1.0).shapes)
    assert 0 < len(reviews) < rounds / 10


@pytest.mark.parametrize("preset", PRESETS)
@pytest.mark.parametrize("deepest", [None, 1, 4, 15])
def test_every_shape_fits_the_limits_and_the_reserved_pages(preset, deepest):
    drafter = SimpleNamespace(max_depth=deepest, block_size=0)
    limits = limits_of(Speculation(preset=preset), drafter)
    AdaptiveController(limits)
    for shape in shapes_within(limits):
        assert shape.nodes <= limits.nodes and shape.depth <= limits.depth and shape.width <= limits.width
        assert max(shape.nodes, shape.width * (shape.depth - 1)) < lookahead_of(limits, True, drafter)


@pytest.mark.parametrize(
    ("execution", "layers"), [("graph", 6), pytest.param("eager", 30, marks=pytest.mark.exhaustive)]
)
def test_a_paused_drafter_adds_under_three_percent_to_a_steps_operators(execution, layers, tmp_path, monkeypatch):
    """The clock counts operators, so the controller sees what drafts cost, and the answer's time is their number."""
    name = tiny.build(tmp_path / "target", eos_token_id=tiny.VOCABULARY, num_hidden_layers=layers)
    head, operators = tiny.random_head(load_target(name), tmp_path / "head", "eagle3"), Operators()
    for module in engine, runner:
        monkeypatch.setattr(module, "time", SimpleNamespace(perf_counter=lambda: operators.calls))

    def for_each_token(drafter, *lengths):
        decoder = Decoder.from_pretrained(name, drafter, execution=execution, lookup=False)
        with operators:
            *_, result = (decoder.generate(tiny.random_tokens(8, each), max_new_tokens=each) for each in lengths)
        assert result.execution == execution and result.stats.accepted < 3
        return result.stats.decode_seconds / result.stats.tokens

    # The first answer shows that the drafter is useless.
    paused, plain = for_each_token(head, 30, 240), for_each_token("none", 20)
    assert 1 < paused / plain < 1.03


@pytest.mark.gpu
@pytest.mark.parametrize("method", ["eagle3", "dflash", "llama", "qwen3_5_text"])
def test_a_drafter_that_caught_up_in_a_graph_drafts_as_if_it_had_never_paused(method, tmp_path, monkeypatch):
    name = tiny.build(tmp_path / "target", eos_token_id=tiny.VOCABULARY, num_hidden_layers=2)
    if method in tiny.HEADS:
        drafter = str(tiny.random_head(load_target(name), tmp_path / "head", method))
    else:
        drafter = tiny.build(tmp_path / "model", method, seed=1)
    seen, grow, feeds, catch_up = [], Beam.grow, Counter(), Round.catch_up
    monkeypatch.setattr(Beam, "grow", lambda self, logits, *rest: seen.append(logits) or grow(self, logits, *rest))
    monkeypatch.setattr(
        Round,
        "catch_up",
        lambda self, batch, *rest: feeds.update([batch.mode]) or catch_up(self, batch, *rest),
    )

    def first_logits(execution):
        """After backlogs of ten, five and one, in a batch that has an idle row."""
        pair = load_pair(name, drafter, Speculation(num_speculative_tokens=2), Loading(execution=execution))
        decoding = pair.engine(4)
        decoding.paused = True
        for seed, steps in enumerate([6, 5, 1]):
            decoding.add(Request(tiny.random_tokens(5, seed), Sampling(max_new_tokens=30)))
            for _ in range(steps):
                decoding.step()
        decoding.paused = False
        seen.clear(), feeds.clear()
        monkeypatch.setattr(Controller, "plan", lambda *_: Shape(1, 1))
        monkeypatch.setattr(runner.Runner, "timer", lambda *_: float)  # which would capture the draft once more
        decoding.step()
        return seen[-1][:3].clone()

    expected, found = first_logits("eager"), first_logits("graph")
    assert list(feeds) == [RoundMode.CAPTURED]
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=1e-3)
