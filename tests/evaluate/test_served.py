"""Stand-ins for the engines, each counting an answer's last round in its own way."""

import json
import threading

import pytest

from draftsmith import Decoder
from draftsmith.evaluate import served
from tests.loopback import serving

LENGTH = 3


def vllm(answers):
    """It drafts a whole chain in the last round too, and may accept more than it returns."""
    rounds = sum(each.rounds for each in answers)
    counts = {"drafts": rounds, "draft_tokens": LENGTH * rounds}
    counts["accepted_tokens"] = sum(each.accepted + 1 for each in answers)
    lines = [f'vllm:spec_decode_num_{name}_total{{engine="0"}} {1000.0 + count}' for name, count in counts.items()]
    lines += [f'vllm:spec_decode_num_accepted_tokens_per_pos_total{{position="{at}"}} 0.0' for at in range(LENGTH)]
    return [*lines, 'vllm:spec_decode_num_drafts_created{engine="0"} 1.7e+09']


def llama_cpp(answers):
    """A round without a draft is none of its."""
    counts = {"drafts": sum(sum(each.drafted_by_position[:1]) for each in answers)}
    counts |= {"draft_tokens": sum(each.drafted for each in answers)}
    counts |= {"accepted_tokens": sum(each.accepted for each in answers)}
    return [f"llamacpp:spec_decode_num_{name}_total {count}" for name, count in counts.items()]


def sglang(answers):
    """Its counters appear with the first request."""
    calls = f'sglang:spec_verify_calls_total{{model_name="a"}} {sum(each.rounds for each in answers)}.0'
    gauges = [f'sglang:spec_num_draft_tokens{{tp_rank="{rank}"}} {LENGTH + 1}.0' for rank in range(2)]
    return [calls, *gauges] if answers else []


def engine(decoder, metrics, on_request=lambda _: None):
    answers, lock = [], threading.Lock()

    def answer(method, path, headers, body):
        if path == "/v1/models":
            return 200, {"data": [{"id": "served"}]}
        if path == "/metrics":
            return 200, "\n".join(metrics(answers)).encode()
        if path == "/server_info":
            return 200, {"speculative_num_draft_tokens": LENGTH + 1}
        on_request(json.loads(body))
        with lock:
            result = decoder.generate(json.loads(body)["prompt"], max_new_tokens=json.loads(body)["max_tokens"])
        answers.append(result.stats)
        timings = {"draft_n": result.stats.drafted, "draft_n_accepted": result.stats.accepted}
        timings |= dict.fromkeys(["prompt_n", "prompt_ms", "predicted_n", "predicted_ms"], 1)
        return 200, {"usage": {"completion_tokens": len(result.token_ids)}, "timings": timings}

    return serving(answer)


@pytest.fixture
def command(llama, near_copy, prompts):
    return ["eval", near_copy, "--target", llama, "--data", prompts, "--limit", 6, "--max-new-tokens", 12]


@pytest.fixture(scope="module")
def decoder(llama, near_copy):
    return Decoder.from_pretrained(llama, near_copy, num_speculative_tokens=LENGTH)


@pytest.mark.parametrize(("name", "metrics"), [("vLLM", vllm), ("SGLang", sglang), ("llama.cpp", llama_cpp)])
def test_an_engine_that_drafts_as_we_do_has_our_rounds(name, metrics, run, command, decoder, tmp_path):
    with engine(decoder, metrics) as url:
        printed = run(*command, "--endpoint", url, "--out", tmp_path / "out")[1]
    found, keys = (
        json.loads((tmp_path / "out" / "results.json").read_text()),
        ("rounds", "tokens", "mean_accepted_length"),
    )
    assert [found["served"][key] for key in keys] == [found[key] for key in keys]
    assert 0 < found["drafted_by_position"][0] < found["rounds"] and found["accepted"]
    assert f"{name} makes" in printed and f"new tokens, chain of {LENGTH}," in printed


@pytest.mark.parametrize(("owner", "name"), [("vllm", "adapted"), ("sglang", "base:adapted")])
def test_for_a_lora_target_the_server_is_asked_for_its_adapter(owner, name):
    models = {"data": [{"id": "base", "owned_by": owner}, {"id": "adapted", "parent": "base"}]}
    with serving(lambda *_: (200, models)) as url:
        endpoint = served.Endpoint(url, "", served.ChatOptions(), 1)
        assert (endpoint.served_model(adapted=True), endpoint.served_model(adapted=False)) == (name, "base")


@pytest.mark.parametrize(("metrics", "name"), [(vllm, "repetition_penalty"), (llama_cpp, "repeat_penalty")])
def test_a_request_uses_the_engine_s_names_for_its_settings(metrics, name, run, command, decoder):
    requests = []
    with engine(decoder, metrics, requests.append) as url:
        run(*command, "--endpoint", url, "--repetition-penalty", 1.25)
    prompts = [request for request in requests if "timings_per_token" not in request]
    assert [[key for key, value in request.items() if value == 1.25] for request in prompts] == [[name]] * 6


@pytest.mark.parametrize("metrics", [vllm, sglang, llama_cpp])
def test_settings_that_are_off_are_sent_as_off(metrics, run, command, decoder):
    """A new SGLang server has no metric yet, and each engine has defaults of its own."""
    requests = []
    with engine(decoder, metrics, requests.append) as url:
        run(*command, "--endpoint", url)
    assert (requests[0]["top_k"], requests[0]["min_p"], requests[0]["top_p"]) == (-1, 0, 1)
    if metrics is llama_cpp:
        assert requests[0]["repeat_last_n"] == len(requests[0]["prompt"]) + 12
        assert requests[0]["samplers"].index("temperature") < requests[0]["samplers"].index("top_p")


def without_counters(_):
    return ["llamacpp:prompt_tokens_total 5"]


def with_six_digits(answers):
    return [f"{name} {3e8 + int(count):g}" for name, count in map(str.split, llama_cpp(answers))]


def before_its_gauge_is_set(answers):
    return sglang(answers)[:1]


@pytest.mark.parametrize("metrics", [without_counters, with_six_digits, before_its_gauge_is_set])
def test_counts_are_exact_where_the_counters_are_not(metrics, run, command, decoder):
    with engine(decoder, metrics) as url:
        found = json.loads(run(*command, "--endpoint", url, "--json")[1])
    assert (found["served"]["rounds"], found["served"]["num_speculative_tokens"]) == (found["rounds"], LENGTH)


def test_a_server_without_a_drafter_is_named(run, command, decoder):
    with engine(decoder, lambda _: ["up 1"]) as url:
        status, _, log = run(*command, "--endpoint", url)
    assert status == 2 and "no speculative-decoding counters" in log


def test_two_servers_are_timed_on_the_same_requests_at_each_concurrency(run, command, decoder, monkeypatch):
    """A request takes 2 s of its thread's clock with the drafter, and 3 s without."""
    clock, complete, together, asked = threading.local(), served.Endpoint.complete, threading.Barrier(3), []

    def timed(endpoint, *given):
        clock.now = getattr(clock, "now", 0) + (2 if endpoint.name == fast else 3)
        return complete(endpoint, *given)

    def three_at_once(_):
        asked.append(None)
        if len(asked) > 12:  # after each prompt was asked alone, and then timed alone
            together.wait(20)

    monkeypatch.setattr(served.Endpoint, "complete", timed)
    monkeypatch.setattr(served, "time", type("Clock", (), {"perf_counter": lambda: getattr(clock, "now", 0)}))
    with engine(decoder, vllm, three_at_once) as fast, engine(decoder, lambda _: []) as slow:
        printed = run(*command, "--endpoint", fast, "--baseline-endpoint", slow, "--concurrency", "1,3", "--json")[1]
    rows = json.loads(printed)["served"]["by_concurrency"]
    assert [(row["batch_size"], row["speedup"]) for row in rows] == [(1, pytest.approx(1.5)), (3, pytest.approx(1.5))]
    assert rows[1]["tokens_per_second"] == pytest.approx(3 * rows[0]["tokens_per_second"])
    assert "takes two servers" in run(*command, "--baseline-endpoint", slow)[2]
