"""The monitor, on simulated traffic whose requests differ from each other as real ones do."""

import json
from collections import Counter

import numpy as np
import pytest

from draftsmith.evaluate.figures import bootstrap, interval, ratio
from draftsmith.formats.engines.counters import DraftCounts
from draftsmith.health.expectation import Expectation, RoundCost
from draftsmith.health.replica import Activity, Reading
from draftsmith.health.watch import Watch
from tests.loopback import serving

LENGTH = 4


def answer(rng, acceptance, length=LENGTH):
    chance = rng.beta(12 * acceptance, 12 * (1 - acceptance))
    accepted = np.minimum(rng.geometric(1 - chance, int(rng.integers(20, 200))) - 1, length)
    by_position = Counter({at: int((accepted > at).sum()) for at in range(LENGTH)})
    return Activity(DraftCounts(len(accepted), length * len(accepted), int(accepted.sum())), by_position, LENGTH)


def traffic(rng, requests, acceptance=0.5, length=LENGTH):
    return sum((answer(rng, acceptance, length) for _ in range(requests)), Activity())


def recorded(rng, prompts=24):
    answers = [answer(rng, 0.5) for _ in range(prompts)]
    total, pairs = sum(answers, Activity()), [(a.counts.drafts + a.counts.accepted, a.counts.drafts) for a in answers]
    reached = [total.counts.drafts, *(total.accepted_by_position[at] for at in range(LENGTH))]
    length, bounds = 1 + total.counts.accepted / reached[0], interval(ratio(*bootstrap(range(prompts), pairs)))
    conditional = [reached[at + 1] / reached[at] for at in range(LENGTH)]
    return Expectation(length, bounds, LENGTH, conditional, prompts, reached[0], [RoundCost(1, LENGTH, 1.4)], "a guess")


def periods(seed, acceptance, lengths=(LENGTH,)):
    """Yields the intervals of 100 periods, each with its own recorded figure and its own amount of traffic."""
    rng = np.random.default_rng(seed)
    for _ in range(100):
        watch, rate = Watch(recorded(rng)), rng.choice([1, 5, 40])
        activities = (
            sum((traffic(rng, rng.poisson(rate), acceptance, k) for k in lengths), Activity()) for _ in range(10)
        )
        yield [watch.judge({"a": Reading("up", activity)}) for activity in activities]


@pytest.mark.parametrize("lengths", [(LENGTH,), (1, LENGTH)], ids=["one length", "lengths by load"])
def test_a_hundred_steady_periods_raise_at_most_two_alarms(lengths):
    assert sum(any(found.has_fallen for found in period) for period in periods(0, 0.5, lengths)) <= 2


@pytest.mark.parametrize(("acceptance", "verdict"), [(0.25, "drifted"), (0.01, "broken")])
def test_a_drift_is_told_from_a_broken_deployment(acceptance, verdict):
    last = [period[-1] for period in periods(1, acceptance)]
    assert sum(found.verdict == verdict for found in last) >= 80


def test_healthy_replicas_do_not_hide_a_broken_one():
    rng = np.random.default_rng(0)
    readings = {name: Reading("up", traffic(rng, 30)) for name in "abcdefgh"} | {
        "z": Reading("up", traffic(rng, 30, 0.01))
    }
    found = Watch(recorded(rng)).judge(readings)
    assert found.verdict == "broken" and found.mean_accepted_length > 1.7
    assert [name for name, replica in found.replicas.items() if replica["verdict"] != "healthy"] == ["z"]


def vllm(total, started):
    counts = dict(zip(("drafts", "draft_tokens", "accepted_tokens"), vars(total.counts).values(), strict=True))
    lines = [f'vllm:spec_decode_num_{name}_total{{engine="0"}} {count}.0' for name, count in counts.items()]
    lines += [
        f'vllm:spec_decode_num_accepted_tokens_per_pos_total{{position="{at}"}} {total.accepted_by_position[at]}'
        for at in range(LENGTH)
    ]
    return [*lines, f"vllm:spec_decode_num_drafts_created 1.79{started}e+09", "vllm:num_requests_running 3.0"]


def sglang(total, _):
    rounds, requests = total.counts.drafts, total.counts.drafts // 100
    counts = {
        "spec_verify_calls": rounds,
        "num_requests": requests,
        "generation_tokens": rounds + requests + total.counts.accepted,
    }
    return [
        *(f"sglang:{name}_total {count}" for name, count in counts.items()),
        "sglang:spec_num_draft_tokens 5.0",
        "sglang:num_running_reqs 3",
    ]


@pytest.fixture
def drafter(tmp_path):
    (tmp_path / "config.json").write_text("{}")  # It could not be loaded.
    recorded(np.random.default_rng(0)).save(tmp_path)
    return tmp_path


def watched(run, drafter, pages, *flags):
    """Runs the command for as many intervals as there are pages after the first. None is a server that is down."""
    asked = []

    def respond(method, path, *_):
        asked.append((method, path))
        page = pages[min(len(asked), len(pages)) - 1]
        return (503, b"") if page is None else (200, "\n".join(page).encode())

    with serving(respond) as url:
        found = run("monitor", drafter, "--endpoint", url, "--interval", 1, "--for", len(pages) - 1, *flags)
    assert set(asked) == {("GET", "/metrics")}
    return found


@pytest.fixture(autouse=True)
def simulated_clock(monkeypatch):
    now = [0.0]
    clock = {"monotonic": lambda: now[0], "sleep": lambda seconds: now.append(now.pop() + seconds)}
    monkeypatch.setattr("draftsmith.pipeline.monitoring.time", type("Clock", (), clock))


@pytest.mark.parametrize("page", [vllm, sglang])
def test_it_copes_with_idle_periods_an_outage_and_a_restart(page, run, drafter):
    rng = np.random.default_rng(1)
    old, more, anew = traffic(rng, 90, 0.1), traffic(rng, 30), traffic(rng, 25)
    pages = [page(old, 1), page(old + more, 1), page(old + more, 1), None, page(anew, 2)]
    status, printed, _ = watched(run, drafter, pages, "--json")
    lines = list(map(json.loads, printed.splitlines()))
    assert status == 0 and [line["rounds"] for line in lines] == [more.counts.drafts, 0, 0, anew.counts.drafts]
    assert [next(iter(line["replicas"].values()))["state"] for line in lines] == ["up", "up", "down", "restarted"]
    assert lines[0]["mean_accepted_length"] == pytest.approx(1 + more.counts.accepted / more.counts.drafts)
    assert (lines[0]["running"], lines[0]["break_even"], lines[0]["verdict"]) == (3, 1.4, "healthy")


def test_a_restart_is_seen_even_if_the_new_counts_have_passed_the_old(run, drafter):
    rng = np.random.default_rng(1)
    pages = [vllm(traffic(rng, 10, 0.5), 1), vllm(anew := traffic(rng, 40), 2)]
    assert json.loads(watched(run, drafter, pages, "--json")[1])["rounds"] == anew.counts.drafts


def test_a_fall_ends_with_status_1_and_its_likely_causes(run, drafter):
    rng = np.random.default_rng(1)
    steady, drifted = traffic(rng, 30), traffic(rng, 30, 0.2)
    pages = [vllm(total, 1) for total in (Activity(), steady, steady + drifted, steady + drifted)]
    status, printed, log = watched(run, drafter, pages)
    assert status == 1 and [line.split()[1] for line in printed.splitlines()] == ["healthy", "drifted", "drifted"]
    assert log.count("traffic of another kind") == 1 and "below break-even 1.40" in printed


@pytest.mark.parametrize("page", [None, ["vllm:num_requests_running 0.0"], ["up 1"]])
def test_a_server_that_has_no_drafter_or_is_not_there_is_a_mistake(page, run, drafter):
    assert watched(run, drafter, [page, page])[0] == 2


def test_a_server_that_comes_back_without_its_drafter_is_broken_and_one_that_is_shut_down_is_not(run, drafter):
    rng = np.random.default_rng(1)
    start, broken = vllm(Activity(), 1), vllm(traffic(rng, 30, 0.01), 1)
    assert watched(run, drafter, [start, None, ["vllm:num_requests_running 2.0"]])[0] == 1
    status, printed, _ = watched(run, drafter, [start, broken, None])
    assert status == 0 and [line.split()[1] for line in printed.splitlines()] == ["broken", "unknown"]


def test_a_replica_that_is_down_at_the_start_is_only_reported(run, drafter):
    with serving(lambda *_: (503, b"")) as down:
        status, printed, _ = watched(run, drafter, [vllm(Activity(), 1)] * 2, "--endpoint", down)
    assert status == 0 and f"{down} down" in printed
