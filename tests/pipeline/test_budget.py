"""Whole timed runs of a tiny model, against a clock that charges what an H100 does for SmolLM2-135M.

A run of an hour would write and train on millions of tokens, so each tiny token stands for `scale` real ones. The
fixed costs are not scaled. The rates and compiling were measured on that card, and the other costs are assumed.
"""

import json
import signal
import sys
import time
from dataclasses import dataclass, field

import pytest

from draftsmith import train_drafter
from draftsmith.decode.control.controller import batch_bucket
from draftsmith.decode.engine import Engine
from draftsmith.pipeline import teachers
from draftsmith.pipeline.planning import budget, schedule
from draftsmith.pipeline.planning.timing import Rates
from draftsmith.pipeline.run import fitting
from draftsmith.pipeline.run import phases as run
from draftsmith.report.verdict import remarks
from draftsmith.train import loop
from draftsmith.train.checkpoints import Checkpoints
from draftsmith.train.interrupts import Interrupted
from draftsmith.train.pace import Pace
from tests import tiny

DECODE, WRITE, TRAIN, COMPILED_GAIN = 900, 12_000, 48_000, 1.3  # tokens a second
LOAD, PROBE, CAPTURE, PRIME, COMPILE, FIRST_STEP, VALIDATE, SAVE = 20, 6, 1, 10, 45, 8, 2, 1  # seconds


@dataclass
class H100:
    scale: int
    now: float = 0.0
    compiled: bool = False
    steps: int = 0
    captured: set = field(default_factory=set)

    def monotonic(self):
        return self.now

    perf_counter = staticmethod(time.perf_counter)

    def charging(self, function, seconds):
        def charged(*given, **named):
            result = function(*given, **named)
            self.now += seconds(*given) if callable(seconds) else seconds
            return result

        return charged

    def round_seconds(self, engine):
        if not (rows := len(engine.last_round)):
            return 0.0
        is_new = batch_bucket(rows) not in self.captured
        self.captured.add(batch_bucket(rows))
        return CAPTURE * is_new + max(self.answer_scale / DECODE, rows * self.scale / WRITE)

    @property
    def answer_scale(self):
        """The longest answer has 12 tokens here, and 1,024 there."""
        return 1024 / 12

    def step(self, training, steps, position, original=loop.Loop._step):
        taken, self.steps = next(steps), self.steps + 1
        self.now += FIRST_STEP * (self.steps == 1) + taken.tokens * self.scale / TRAIN / COMPILED_GAIN**self.compiled
        return original(training, iter([taken]), position)

    def compile(self, *_):
        self.now, self.compiled = self.now + COMPILE, True
        return False  # the tiny step itself stays eager

    def install(self, monkeypatch):
        for name, module in list(sys.modules.items()):
            plans = name.startswith(("draftsmith.pipeline", "draftsmith.timesheet", "draftsmith.train.loop"))
            if plans and getattr(module, "time", None) is time:
                monkeypatch.setattr(module, "time", self)
        rates = Rates(DECODE / self.answer_scale, WRITE / self.scale, 1e9, TRAIN / self.scale, CAPTURE)
        monkeypatch.setattr(run, "time_rates", self.charging(lambda *_, **__: rates, PROBE))
        monkeypatch.setattr(budget, "_TOKENS_FOR_A_SPEEDUP", budget._TOKENS_FOR_A_SPEEDUP / self.answer_scale)
        for module in fitting, schedule, loop:
            monkeypatch.setattr(module, "may_compile", lambda recipe, _: recipe.train.compile is not False)
        monkeypatch.setattr(loop, "compiles", self.compile)
        monkeypatch.setattr(loop.Loop, "_step", lambda *given: self.step(*given))
        costs = [(teachers, "load_target", LOAD), (fitting, "prime", PRIME), (loop, "validate", VALIDATE)]
        for owner, name, seconds in [*costs, (Checkpoints, "save", SAVE), (Engine, "step", self.round_seconds)]:
            monkeypatch.setattr(owner, name, self.charging(getattr(owner, name), seconds))


@pytest.mark.exhaustive
@pytest.mark.parametrize(("minutes", "scale", "share", "compiles"), [(3.5, 200, 0.25, False), (60, 4000, 0.4, True)])
def test_a_timed_run_spends_its_time_on_steps_and_ends_its_schedule(
    minutes, scale, share, compiles, llama, prompts, tmp_path, monkeypatch
):
    (clock := H100(scale)).install(monkeypatch)
    given = tiny.recipe(
        llama, tmp_path / "run", minutes=minutes, data__sources=prompts, data__batch_size=16
    ).given() | {"data.max_length": 128}
    unset = "data.rows", "data.self_written", "train.steps", "train.warmup_steps"
    results = train_drafter({key: value for key, value in given.items() if key not in unset})

    seconds = results.training["seconds"]
    assert seconds["training steps"] - FIRST_STEP >= share * minutes * 60, seconds
    assert 0.75 * minutes * 60 < sum(seconds.values()) < minutes * 60 - 10  # the rest is for measuring
    assert clock.compiled == compiles
    assert f"training steps {seconds['training steps'] / sum(seconds.values()):.0%}" in " ".join(remarks(results))

    rates = [line["learning_rate"] for line in tiny.metrics(tmp_path / "run") if "learning_rate" in line]
    warmup = json.loads((tmp_path / "run" / "run.json").read_text())["defaults"]["train.warmup_steps"]
    assert rates.index(max(rates)) == warmup <= len(rates) / 10
    assert rates[-1] < 0.05 * max(rates)


def test_neither_a_slow_first_step_nor_a_rare_slow_one_shortens_a_run():
    pace, estimates = Pace(deadline=100, validate_every=100, pause=0), []
    for seconds in 20, 0.1, 0.1, 9, 0.1:
        pace.steps.append(seconds)
        estimates.append(pace.affordable(now=50))
    assert estimates == [None, None, *[pytest.approx(500)] * 3]
    assert Pace(deadline=100, validate_every=100, pause=0).affordable(now=101) == 0


def test_slow_steps_that_recur_count_toward_the_pace():
    pace = Pace(deadline=150, validate_every=100, pause=0)
    pace.steps.extend([*[1] * 9, 6] * 10)
    assert pace.affordable(now=0) == pytest.approx(100, rel=0.1)


def test_a_run_that_is_stopped_before_it_knows_its_pace_still_keeps_to_its_budget(
    llama, prompts, tmp_path, monkeypatch
):
    recipe = tiny.recipe(llama, tmp_path / "run", minutes=10, data__sources=prompts, train__steps=None)
    with pytest.raises(Interrupted):
        train_drafter(recipe, callbacks=[lambda figures: "loss" in figures and signal.raise_signal(signal.SIGTERM)])
    monkeypatch.setattr(Pace, "affordable", lambda *_: 0.0)
    train_drafter(recipe)
    assert tiny.metrics(tmp_path / "run")[-1]["step"] == 4  # the fewest that decay after two at the full rate
