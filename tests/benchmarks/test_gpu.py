import json
import os
import sys
import time
from contextlib import closing

import pytest
import torch
from transformers import Qwen3Config

from benchmarks.gpu import __main__ as command
from benchmarks.gpu import report
from benchmarks.gpu.report import MACHINE, ROWS, Measurement, Row
from benchmarks.gpu.sizes import SIZES
from benchmarks.gpu.worker import Failure, Worker
from draftsmith import Recipe
from draftsmith.doctor.bench import NAME, random_target
from draftsmith.doctor.figures import DeviceLimits, Figure, Work
from draftsmith.doctor.limits import eagle3_token, target_pass
from draftsmith.doctor.sizes import UNROLL
from draftsmith.heads.methods.eagle3 import Eagle3
from draftsmith.options.loading import Loading


def exit_status(monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", ["benchmarks.gpu", *map(str, arguments)])
    with pytest.raises(SystemExit) as ended:
        command.main()
    return ended.value.code


def test_the_limits_count_what_is_known_of_qwen3_8b():
    target = random_target(Qwen3Config(**SIZES["8b"].config), Loading(dtype="bfloat16").shapes_only())
    with torch.device("meta"):
        options = Recipe.load(None, {"target": NAME, "drafter.unroll": UNROLL}).options
        head = Eagle3(target, options, torch.arange(25_322))
    assert sum(weight.numel() for weight in target.lm.parameters()) == pytest.approx(8.19e9, rel=1e-3)
    empty, full = (target_pass(target.lm, 1, 1, cached).bytes_read for cached in (0, 512))
    assert empty == pytest.approx(15.14e9, rel=1e-3)
    assert full - empty == 512 * 36 * 2 * 8 * 128 * 2
    assert eagle3_token(target.lm, head).flops == pytest.approx(21e9, rel=0.02)


def test_each_pass_is_bound_by_the_slower_of_its_arithmetic_and_its_reading():
    assert DeviceLimits(bytes_per_second=2, flops_per_second=10).seconds(Work(10, 6), Work(50, 6)) == 3 + 5


def test_the_time_boxes_leave_half_a_minute_of_the_eight():
    measurements = [MACHINE, *(each for row in ROWS for each in (row.ours, row.transformers) if each)]
    assert sum(each.seconds for each in measurements) <= 450


def test_the_real_size_is_refused_without_cuda(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert "--size tiny" in exit_status(monkeypatch)


def test_a_failed_row_shows_its_error_and_the_next_one_runs(monkeypatch, capsys, tmp_path):
    results = iter([Failure("no card"), Failure("out of memory"), Figure(12_345, "graph", "it ran", 20_000)])
    monkeypatch.setattr(Worker, "run", lambda *_: next(results))
    monkeypatch.setattr(report, "ROWS", [Row(work, "tokens/s", 1, Measurement("", 1)) for work in ("One", "Two")])
    assert exit_status(monkeypatch, "--size", "tiny", "--json", tmp_path / "figures.json") == 1
    printed = capsys.readouterr().out
    assert "out of memory" in printed
    assert "| Two, tokens/s | 12,345 | 1 |  | 20,000 | graph |" in printed
    first, second = (row["draftsmith"] for row in json.loads((tmp_path / "figures.json").read_text())["rows"])
    assert (first["error"], second["value"]) == ("out of memory", 12_345)


def raising(_):
    raise torch.OutOfMemoryError("no room\nand advice")


def crashing(_):
    os._exit(3)


def hanging(_):
    time.sleep(600)


def process_id(_):
    return os.getpid()


@pytest.mark.slow
def test_a_worker_that_hangs_raises_or_crashes_is_replaced(tmp_path):
    with closing(Worker(SIZES["tiny"], "cpu", tmp_path)) as worker:

        def run(function, seconds=300):
            return worker.run(f"{__name__}:{function.__name__}", time.monotonic() + seconds)

        first = run(process_id)
        assert run(process_id) == first
        assert run(hanging, seconds=1) == Failure("Not done within 1 s")
        assert run(process_id) != first
        assert run(raising) == Failure("OutOfMemoryError: no room")
        assert run(crashing) == Failure("The process ended with status 3")
