"""The probe that GPUs get, run on the CPU against a clock that counts work."""

from types import SimpleNamespace

import pytest
import torch

from draftsmith.decode.engine import Engine
from draftsmith.pipeline.planning import timing
from draftsmith.pipeline.planning.timing import Probe, time_rates
from draftsmith.train.trainee import Trainee
from tests import tiny


def test_rates_are_those_of_the_run_s_sizes_and_leave_out_warming_up(target, tmp_path, monkeypatch):
    sizes = {"data__batch_size": 4, "data__max_length": 128, "data__max_new_tokens": 64}
    recipe = tiny.recipe(target.identity.id, tmp_path, train__micro_batch_tokens=512, train__compile=True, **sizes)
    clock, step, rows = SimpleNamespace(now=0.0), Engine.step, []

    def round_(engine):
        """10 s for the weights, and 0.1 s for each key of the prompts."""
        clock.now += 10 + 0.1 * sum(len(each.request.prompt) for each in engine.generations())
        return step(engine)

    def forward(trainee, batch, step, original=Trainee.forward):
        clock.now += 2 if rows else 600
        rows.append((len(batch.labels), batch.is_padded))
        return original(trainee, batch, step)

    def features(*given, original=target.lm.features):
        clock.now += 4
        return original(*given)

    monkeypatch.setattr(Engine, "step", round_)
    monkeypatch.setattr(Engine, "clock", lambda _: clock.now)
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    monkeypatch.setattr(target.lm, "features", features)
    monkeypatch.setattr(Trainee, "forward", forward)
    rates = time_rates(Trainee(recipe, target), Probe.of_the_run(recipe, target.lm))

    assert rows == [(512 - 4, False)] * 2  # four examples, and never the compiled step
    assert (rates.prefill, rates.train) == (512 / 4, 512 / 2)
    assert (rates.decode, rates.write) == pytest.approx((1 / (10 + 12.8), 4 / (10 + 4 * 12.8)), rel=0.02)


@pytest.mark.parametrize(("loads", "expected"), [([100, 10, 100, 100], 1), ([0, 20, 5, 100], 3), ([0] * 8, 4)])
def test_a_timed_run_leaves_busy_cores_alone_and_gives_the_threads_back(loads, expected, monkeypatch):
    threads = [4]
    monkeypatch.setattr(timing.psutil, "cpu_percent", lambda *_, percpu: loads)
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads[-1])
    monkeypatch.setattr(torch, "set_num_threads", threads.append)
    with timing.on_idle_cores():
        assert threads[-1] == expected
    assert threads[-1] == 4
