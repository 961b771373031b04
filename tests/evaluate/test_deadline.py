"""Measuring against a clock that counts the target's steps, and the figures that the verdict rests on."""

from types import SimpleNamespace

import pytest

from draftsmith import evaluate_drafter
from draftsmith.decode.engine import Engine
from draftsmith.decode.model_pair import load_pair
from draftsmith.evaluate import headline, measure, trial
from draftsmith.evaluate.measure import Procedure
from draftsmith.evaluate.replay import Replayer
from draftsmith.options.decoding import Sampling, Speculation
from draftsmith.pipeline.evaluation import measure as measured
from draftsmith.pipeline.evaluation import own_rows
from draftsmith.report.verdict import remarks, verdict


@pytest.fixture
def within(medusa, target, prompts, monkeypatch):
    clock, step = SimpleNamespace(now=1.0), Engine.step

    def timed_step(engine):
        clock.now += not isinstance(engine, Replayer)
        return step(engine)

    monkeypatch.setattr(Engine, "step", timed_step)
    for module in measure, trial:
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: clock.now))
    costs = {"plain_step_seconds": 1.0, "verify": [1.0], "first_draft_step": 0.1, "further_draft_step": 0.0}
    monkeypatch.setattr(measure, "step_costs", lambda *_: costs)

    def run(steps):
        pair, rows = load_pair(target, str(medusa), Speculation(), target.loading), own_rows("", prompts, 12)
        found = measured(pair, "it", rows, Sampling(max_new_tokens=60), Procedure(deadline=1 + steps), None, False)
        assert clock.now <= 2 + steps
        return found

    return run


def test_acceptance_is_of_all_prompts_and_timing_takes_what_is_left(within, medusa, prompts):
    found = within(1000)
    unhurried = evaluate_drafter(medusa, data=prompts, limit=12, max_new_tokens=60, acceptance_only=True)
    assert found.chain == unhurried.chain and found.chain["prompts"] == 12
    assert found.prompts >= 8 and found.settings["max_new_tokens"] < 60 and found.intervals["speedup"]


def test_with_too_little_time_for_an_interval_there_is_no_speedup(within):
    found = within(80)
    assert (found.speedup, found.chain["prompts"]) == (None, 12) and 12 * 8 < found.chain["tokens"] < 12 * 30
    assert "Speed was not measured" in verdict(found)


def test_prompts_that_a_full_pool_never_began_do_not_hold_up_the_deadline(within, monkeypatch):
    monkeypatch.setattr("draftsmith.decode.engine.affordable_pages", lambda _: 16)
    assert 0 < within(80).chain["prompts"] < 12


def test_the_headline_is_of_the_drafter_alone_and_of_answers_that_do_not_loop(medusa, prompts, monkeypatch):
    monkeypatch.setattr(headline, "loops", lambda answer: len(answer.request.prompt) % 3 == 0)
    found = evaluate_drafter(medusa, data=prompts, limit=15, tree_size=4)
    own, looping = found.headline["by_proposer"]["drafter"], found.headline["looping"]
    assert looping > 0 and own["prompts"] == found.headline["chain"]["prompts"] == found.prompts - looping
    assert f"{looping} of 15 answers loop" in " ".join(remarks(found))
    assert verdict(found).startswith("The drafter") and f"{own['speedup']:.2f}× the speed" in verdict(found)
    few = evaluate_drafter(medusa, data=prompts, limit=3)
    assert "needs 5 prompts" in verdict(few) and few.headline["by_proposer"]["drafter"]["speedup"] is None
