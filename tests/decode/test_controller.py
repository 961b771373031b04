"""The controller's choices, on machines whose times are given. Nothing here reads a clock."""

import random

import pytest

from draftsmith import Decoder, DraftsmithError
from draftsmith.decode.calibration import Calibration
from draftsmith.decode.controller import Controller
from draftsmith.decode.costs import PassCosts
from draftsmith.decode.growth import Tree
from draftsmith.decode.tree import Candidate, Claim, Shape
from draftsmith.heads.draft_model import DraftModelSession
from tests import tiny

PROMPT = tiny.random_tokens(8)


def in_blocks_of_six(rows):
    return 1 + 0.01 * rows + 0.5 * ((rows - 1) // 6)


def test_costs_keep_the_steps_of_the_curve_through_stalls_and_a_general_slowdown():
    costs, draws = PassCosts(), random.Random(0)
    for turn in range(600):
        rows = draws.randint(1, 12)
        costs.record(rows, in_blocks_of_six(rows) * (1 + turn / 600) * (20 if turn % 50 == 7 else 1))
    for rows in 1, 6, 7, 12:
        assert costs.seconds(rows) == pytest.approx(2 * in_blocks_of_six(rows), rel=0.08)


@pytest.mark.parametrize(
    ("chances", "nodes"), [([0.5, 0.2, 0.1, 0.05, 0.04, 0.03, 0.03], 5), ([0.9] * 8, 8), ([0.005] * 8, 0)]
)
def test_a_pass_takes_the_nodes_that_are_worth_their_time(chances, nodes):
    controller = Controller()
    for rows in [*range(1, 13)] * 2:
        controller.costs.record(rows, in_blocks_of_six(rows))
    assert controller.nodes_to_verify(chances, sequences=1) == nodes


def test_each_kind_of_claim_is_calibrated_against_what_was_emitted():
    shared = Calibration()
    own = Calibration(shared)
    for turn in range(400):
        root = Candidate(0)
        root.offer(1, 0.5, Claim(("drafter", 0), 0.5)).offer(3, 0.5, Claim(("drafter", 1), 0.5))
        root.offer(2, 0.5, Claim(("lookup", 3), 0.5))
        own.settle(root, [2] if turn % 4 else [1, 3])
    for calibration in own, Calibration(shared):
        ratios = [calibration.ratio(kind) for kind in (("drafter", 0), ("drafter", 1), ("lookup", 3), ("lookup", 1))]
        assert ratios == pytest.approx([0.5, 2.0, 1.5, 1.0], abs=0.1)


def test_a_drafter_gets_no_credit_for_what_lookup_proposes_too():
    root = Candidate(0)
    root.offer(1, 0.5, Claim(("lookup", 3), 0.5))
    root.offer(1, 0.6, Claim(("drafter", 2), 0.6)).offer(3, 0.5, Claim(("drafter", 4), 0.5))
    tree = Tree(None, Shape(size=8, depth=8, branches=2), root)
    assert tree.surplus(price=0.1) == pytest.approx(0.8 * 0.5 - 0.1)


def test_drafts_are_larger_where_nodes_are_cheaper(llama, near_copy):
    def nodes_per_round(price):
        decoder = Decoder.from_pretrained(llama, near_copy)
        tiny.fix_costs(decoder, lambda rows: 1 + price * rows)
        result = decoder.generate(PROMPT, max_new_tokens=100)
        assert result.token_ids == expected
        return result.stats.drafted / result.stats.rounds

    expected = tiny.greedy(tiny.stock(llama), PROMPT, 100)
    assert nodes_per_round(0.001) > 2 * nodes_per_round(0.2) > 4 * nodes_per_round(100)


def test_a_useless_drafter_rests_but_is_tried_again_and_reads_what_it_missed(tmp_path, monkeypatch):
    endless = tiny.build(tmp_path / "target", eos_token_id=tiny.VOCABULARY)
    wrong = tiny.build(tmp_path / "drafter", seed=1, initializer_range=1.0)
    read, observe = [], DraftModelSession.observe
    monkeypatch.setattr(
        DraftModelSession, "observe", lambda self, updates: read.extend(updates) or observe(self, updates)
    )
    decoder = Decoder.from_pretrained(endless, wrong, lookup=False)
    tiny.fix_costs(decoder, lambda rows: 1 + 0.1 * rows, draft_seconds=0.3)

    result = decoder.generate(PROMPT, max_new_tokens=200)

    assert len(result.token_ids) == 200 and len(read) < 30 and result.stats.drafted < 30
    told = [read[0].tokens[0], *(token for update in read for token in update.tokens[1:])]
    assert len(told) > 150 and told == [*PROMPT, *result.token_ids][: len(told)]


@pytest.mark.parametrize(("preset", "most_nodes"), [("chat", 5), ("batch", 8), ("code", 64)])
def test_a_preset_bounds_the_drafts_and_leaves_the_output(preset, most_nodes, llama):
    decoder = Decoder.from_pretrained(llama, llama, preset=preset)
    tiny.fix_costs(decoder, lambda rows: 1.0)
    result = decoder.generate(PROMPT, max_new_tokens=80)
    assert result.token_ids == tiny.greedy(tiny.stock(llama), PROMPT, 80)
    assert 0 < result.stats.drafted <= most_nodes * result.stats.rounds
    assert (result.stats.drafted == sum(result.stats.drafted_by_position)) == (preset == "code")  # only chains


def test_an_unknown_preset_is_refused(llama):
    with pytest.raises(DraftsmithError, match="'chat', 'batch' or 'code'"):
        Decoder.from_pretrained(llama, preset="fast")
