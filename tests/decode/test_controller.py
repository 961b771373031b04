"""The controller's choices, on machines whose times are given. Nothing here reads a clock."""

import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from draftsmith import Decoder, DraftsmithError
from draftsmith.decode.control.costs import ShapeCosts
from draftsmith.decode.control.trimming import Trimmer
from draftsmith.decode.outcome import Outcome, Verdict
from draftsmith.decode.proposals.calibration import Calibration, evidence, no_evidence
from draftsmith.decode.tree import Candidates, Shape
from draftsmith.heads.methods.draft_model import DraftModel
from tests import tiny

BOTH_PATHS = pytest.mark.parametrize("execution", ["eager", "graph"])
PROMPT = tiny.random_tokens(8)


@pytest.fixture(scope="module")
def endless(tmp_path_factory):
    return tiny.build(tmp_path_factory.mktemp("endless"), eos_token_id=tiny.VOCABULARY, pad_token_id=None)


@pytest.fixture(scope="module")
def good(tmp_path_factory):
    return tiny.build(tmp_path_factory.mktemp("good"), noise=0.006, pad_token_id=None)


def test_a_nodes_price_is_found_through_stalls_and_a_general_slowdown():
    trimmer, draws, tokens, total = Trimmer(), random.Random(0), 0, 0.0
    for turn in range(60):
        nodes = draws.randrange(12)
        seconds = (1 + 0.1 * nodes) * (1 + turn / 600) + 2 * (turn % 10 == 7)
        trimmer.record(Outcome([Verdict([5, 6], [1], [1], nodes)], None, 0, 0.0, seconds, 0.0, False))
        tokens, total = tokens + 2, total + seconds
    trimmer.update_prices()
    price = 0.105 * tokens / total
    assert trimmer.prune(torch.tensor([[1, 1.1 * price, 0.9 * price], [1, 0.9 * price, 0]]).log()) == [2, 1]


def test_a_machine_bound_by_arithmetic_is_known_within_a_few_rounds_and_at_the_next_batch_size():
    def seconds(sequences, nodes):
        return 14 + 1.5 * sequences * (1 + nodes)

    shapes = [Shape(nodes, 0, lookup=nodes > 0) for nodes in (0, 1, 2, 3, 7)]
    costs = ShapeCosts(shapes, 16)
    for index in (1, 3, 0, 4, 1, 2) * 2:
        costs.record(index, seconds(16, shapes[index].nodes), capture_failed=False)
    for sequences, known in (16, costs), (24, ShapeCosts(shapes, 24, similar=costs)):
        expected = [seconds(sequences, nodes) / seconds(sequences, 0) for nodes in (1, 3)]
        assert known.costs[[1, 3]] == pytest.approx(expected, rel=0.2)


@pytest.mark.parametrize(("probs", "width"), [([0.6, 0.3, 0.05], 2), ([0.9, 0.02, 0.01], 1), ([0.25, 0.2, 0.15], 0)])
def test_drafting_goes_on_from_the_likely_nodes_while_a_step_repays_its_time(probs, width):
    frontier = np.array([probs])
    beam = SimpleNamespace(depth=2, prospects=lambda: (frontier, frontier, None))
    assert Trimmer().width(beam) == width


def test_each_bin_is_calibrated_against_what_was_emitted():
    # After the root, token 1 and then 3 in bins 1 and 2, and token 2 in bin 7. Every raw probability is a half.
    fields = [0, 1, 3, 2], [0, 0, 1, 0], [0.0] * 4, [0, 0.5, 0.5, 0.5], [0, 1, 2, 7], [0] * 4
    candidates, kept = Candidates(*(torch.tensor([each]) for each in fields)), torch.arange(4)[None]
    calibration, own = Calibration(), no_evidence()
    for turn in range(400):
        truth = torch.tensor([[2, -1, -1, 9] if turn % 4 else [1, 3, 9, -1]])
        calibration.record([0.0], [own], evidence(candidates, kept, truth).numpy())

    factors = calibration.factors([0.0, 0.0, 1.0], [own, no_evidence(), no_evidence()])[:, [1, 2, 7, 8]]
    assert factors == pytest.approx(np.array([[0.5, 2, 1.5, 1], [0.5, 2, 1.5, 1], [1, 1, 1, 1]]), abs=0.1)


def nodes_per_round(results):
    return sum(each.stats.drafted for each in results) / sum(each.stats.rounds for each in results)


@BOTH_PATHS
def test_drafts_are_larger_where_nodes_are_cheaper(endless, good, execution):
    def nodes(price):
        decoder = Decoder.from_pretrained(endless, good, execution=execution)
        tiny.fix_costs(decoder, lambda rows: 1 + price * rows)
        result = decoder.generate(PROMPT, max_new_tokens=100)
        assert result.token_ids == expected
        return nodes_per_round([result])

    expected = tiny.greedy(tiny.stock(endless), PROMPT, 100)
    assert nodes(0.001) > 2 * nodes(0.2) > 3 * nodes(100)


@BOTH_PATHS
def test_each_batch_size_has_costs_of_its_own(endless, good, execution):
    decoder = Decoder.from_pretrained(endless, good, execution=execution, lookup=False)
    tiny.fix_costs(decoder, lambda rows: max(1, rows / 16))  # bound by memory up to 16 rows, and then by arithmetic
    prompts = [tiny.random_tokens(8, seed) for seed in range(16)]
    together = decoder.generate_batch(prompts, batch_size=16, max_new_tokens=60)
    alone = decoder.generate(PROMPT, max_new_tokens=100)
    assert nodes_per_round([alone]) > 4 * nodes_per_round(together)


@BOTH_PATHS
def test_a_noisy_machine_does_not_make_a_good_drafter_rest(endless, good, execution):
    draws = random.Random(0)

    def loaded():
        """Another process takes a share of every stage, and now and then stalls it."""
        return draws.uniform(1, 2) * (8 if draws.random() < 0.15 else 1)

    def accepted_length(noise, lookup):
        decoder = Decoder.from_pretrained(endless, good, execution=execution, lookup=lookup)
        tiny.fix_costs(decoder, lambda rows: 1 + 0.03 * rows, draft_seconds=0.08, noise=noise)
        return decoder.generate(PROMPT, max_new_tokens=120).stats.mean_accepted_length

    assert accepted_length(loaded, lookup=True) > 0.8 * accepted_length(lambda: 1, lookup=False) > 1.6


def test_a_useless_drafter_rests_but_is_tried_again_and_takes_in_what_it_missed(endless, tmp_path, monkeypatch):
    wrong, fed, prefill = tiny.build(tmp_path, seed=1, initializer_range=1.0), [], DraftModel.prefill
    monkeypatch.setattr(DraftModel, "prefill", lambda *given: fed.append(given[1].tolist()) or prefill(*given))
    decoder = Decoder.from_pretrained(endless, wrong, lookup=False)
    tiny.fix_costs(decoder, lambda rows: 1 + 0.1 * rows, draft_seconds=0.3)

    result = decoder.generate(PROMPT, max_new_tokens=200)

    assert len(result.token_ids) == 200 and len(fed) < 40 and result.stats.drafted < 30
    told = [token for tokens in fed for token in tokens]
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
