"""The routes, in this process."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from fastapi.testclient import TestClient

from draftsmith import Decoder, DraftsmithError
from draftsmith.decode.sequence import Request
from draftsmith.models.attention.pool import KVPool
from draftsmith.models.model import CausalLM
from draftsmith.options.decoding import Sampling
from draftsmith.options.server import ServerSettings
from draftsmith.serve.protocol import ChatBody, Refusal
from draftsmith.serve.run import build_server
from draftsmith.serve.speculative_config import with_speculative_config
from draftsmith.serve.worker import Submission
from tests import tiny

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
HELLO = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 4}


@pytest.fixture(scope="module")
def client(llama):
    with TestClient(
        build_server(llama, "ngram", ServerSettings(max_body_bytes=5000, max_model_len=100), {}).app()
    ) as client:
        yield client


@pytest.mark.parametrize(
    ("route", "body", "status", "words"),
    [
        (CHAT, HELLO | {"n": 0}, 400, "n: "),
        (CHAT, HELLO | {"top_logprobs": 2}, 400, "needs logprobs"),
        (CHAT, HELLO | {"min_tokens": 5}, 400, "min_tokens is not supported"),
        (CHAT, HELLO | {"logit_bias": {"258": 5}}, 400, "logit_bias has the unknown token 258"),
        (CHAT, HELLO | {"logit_bias": {"-1": 5}}, 400, "logit_bias.-1"),
        (CHAT, HELLO | {"logit_bias": {"1": 101}}, 400, "logit_bias.1: Input should be less than or equal to 100"),
        (CHAT, HELLO | {"tools": [{"type": "function"}]}, 400, "tools.0.function"),
        (CHAT, HELLO | {"frequency_penalty": 3}, 400, "frequency_penalty"),
        (CHAT, HELLO | {"tool_choice": "required"}, 400, "tool_choice asks for constrained output"),
        (CHAT, HELLO | {"response_format": {"type": "json_object"}}, 400, "response_format asks for constrained"),
        (CHAT, HELLO | {"guided_regex": "a+"}, 400, "guided_regex asks for constrained"),
        (CHAT, HELLO | {"chat_template_kwargs": {"chat_template": "x"}}, 400, "not a variable"),
        (CHAT, {"messages": [{"role": "user"}]}, 400, "content is required"),
        (CHAT, HELLO | {"top_k": -2}, 400, "top_k"),
        (CHAT, HELLO | {"stop": [""]}, 400, "stop"),
        (CHAT, HELLO | {"temperature": "hot"}, 400, "temperature"),
        (CHAT, HELLO | {"max_tokens": 100}, 400, "The context holds 100 tokens"),
        (CHAT, HELLO | {"model": "other"}, 404, "has only the model"),
        (CHAT, {"messages": []}, 400, "messages: List should have at least 1 item"),
        (TEXT, {"prompt": []}, 400, "empty"),
        (CHAT, {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, 400, "messages.0.content"),
        (TEXT, {"prompt": ""}, 400, "empty"),
        (TEXT, {"prompt": [258]}, 400, "Token ids"),
        (TEXT, {"prompt": ["a", "b"]}, 400, "several prompts"),
        (TEXT, {"prompt": "\ud800"}, 400, "not JSON"),
        (TEXT, {"prompt": "a" * 5000}, 413, "larger than 5,000"),
        (TEXT, "[" * 4000, 400, "not JSON"),
        (TEXT, "[]", 400, "object"),
        ("/v1/embeddings", {}, 404, "Not Found"),
    ],
)
def test_a_bad_request_is_refused_in_openais_shape(client, route, body, status, words):
    response = client.post(route, content=body if isinstance(body, str) else json.dumps(body))
    assert response.status_code == status
    assert set(response.json()["error"]) == {"message", "type", "param", "code"}
    assert words in response.json()["error"]["message"]


def test_options_that_ask_for_nothing_are_accepted(client):
    idle = {"n": 1, "logprobs": False, "presence_penalty": 0.0, "tools": None, "top_k": -1, "top_p": 1e-300}
    idle |= {"metadata": {"a": "b"}, "safety_identifier": "c", "prompt_cache_key": "d", "service_tier": "auto"}
    idle |= {"parallel_tool_calls": False, "response_format": {"type": "text"}, "tool_choice": "none"}
    cached = {"cache_control": {"type": "ephemeral"}}
    idle |= {"store": True, "prompt_cache_retention": "24h", "modalities": ["text"], "stop_token_ids": [], **cached}
    idle |= {"messages": [{"role": "user", "content": [{"type": "text", "text": "Hello", **cached}], **cached}]}
    answers = [client.post(CHAT, json=HELLO | extra).json()["choices"] for extra in ({}, idle | {"temperature": 1})]
    assert answers[0] == answers[1]


def streamed(client, route, body):
    lines = client.post(route, json=body | {"stream": True}).text.split("\n\n")[:-2]
    return [choice for line in lines for choice in json.loads(line.removeprefix("data: "))["choices"]]


def test_a_stream_reports_its_usage_so_far_if_asked_to(client):
    options = {"include_usage": True, "continuous_usage_stats": True, "include_obfuscation": False}
    lines = client.post(CHAT, json=HELLO | {"stream": True, "stream_options": options}).text.split("\n\n")[:-2]
    counts = [json.loads(line.removeprefix("data: "))["usage"]["completion_tokens"] for line in lines]
    assert counts == sorted(counts) and counts[-2:] == [4, 4]


def test_n_answers_are_those_of_consecutive_seeds_whole_or_streamed(client):
    body = HELLO | {"temperature": 1, "seed": 5, "logprobs": True, "top_logprobs": 2, "max_tokens": 9}
    alone = [client.post(CHAT, json=body | {"seed": seed}).json()["choices"][0] for seed in (5, 6, 7)]
    reply, pieces = client.post(CHAT, json=body | {"n": 3}).json(), streamed(client, CHAT, body | {"n": 3})
    assert len({each["message"]["content"] for each in alone}) == 3
    assert reply["usage"]["completion_tokens"] == sum(len(each["logprobs"]["content"]) for each in alone)
    for index, (single, choice) in enumerate(zip(alone, reply["choices"], strict=True)):
        own = [piece for piece in pieces if piece["index"] == index]
        assert "".join(piece["delta"]["content"] for piece in own) == single["message"]["content"]
        assert choice["message"] == single["message"]
        spelt = bytes(byte for entry in choice["logprobs"]["content"] for byte in entry["bytes"])
        assert (
            b"\xef\xbf\xbd" not in spelt
            and spelt.decode(errors="replace").removesuffix("<|im_end|>") == single["message"]["content"]
        )
        scores = [entry["logprob"] for piece in own for entry in piece["logprobs"]["content"]]
        assert scores == pytest.approx([entry["logprob"] for entry in single["logprobs"]["content"]], abs=1e-4)
        assert [piece["finish_reason"] for piece in own][-2:] == [None, single["finish_reason"]]


def test_a_completion_s_logprobs_are_the_target_s(client, llama):
    found = client.post(TEXT, json={"prompt": [5, 6], "max_tokens": 5, "logprobs": 1}).json()["choices"][0]["logprobs"]
    ids = [5, 6, *tiny.greedy(model := tiny.stock(llama), [5, 6], 5)]
    expected = model(torch.tensor([ids])).logits[0, 1:-1].log_softmax(1).amax(1).tolist()
    assert found["token_logprobs"] == pytest.approx(expected, abs=1e-4)
    assert found["top_logprobs"] == [
        dict([pair]) for pair in zip(found["tokens"], found["token_logprobs"], strict=True)
    ]


def test_an_agent_may_send_back_a_malformed_call_with_its_error(client):
    call = {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "f", "arguments": "{oops"}}]}
    messages = [*HELLO["messages"], call, {"role": "tool", "content": "No"}]
    assert client.post(CHAT, json=HELLO | {"messages": messages}).status_code == 200


def test_an_answer_without_max_tokens_ends_with_the_context(client):
    counts = client.post(CHAT, json={"messages": HELLO["messages"]}).json()["usage"]
    assert counts["total_tokens"] == 100


def test_a_full_queue_refuses_until_it_has_room_again(llama):
    server = build_server(llama, "none", ServerSettings(batch_size=1, max_queue=1), {})
    step, opened = server.worker.engine.step, threading.Event()
    server.worker.engine.step = lambda: opened.wait() and step()
    with TestClient(server.app()) as client, ThreadPoolExecutor(3) as pool:
        posts = [pool.submit(client.post, CHAT, json=HELLO) for _ in range(3)]
        for post in posts:
            post.add_done_callback(lambda _: opened.set())
        assert sorted(post.result().status_code for post in posts) == [200, 200, 429]
        assert client.post(CHAT, json=HELLO).status_code == 200


def test_running_out_of_memory_fails_the_requests_in_progress_and_allocates_no_second_pool(llama, monkeypatch):
    server, forward, faults = build_server(llama, "none", ServerSettings(), {}), CausalLM.forward, [False, False, True]

    def failing(*arguments):
        if faults and faults.pop(0):
            raise torch.OutOfMemoryError
        return forward(*arguments)

    expected = Decoder.from_pretrained(llama).generate(HELLO["messages"], max_new_tokens=4).text
    monkeypatch.setattr(CausalLM, "forward", failing)
    monkeypatch.setattr(KVPool, "grow", lambda *_: pytest.fail("a pool was allocated"))
    with TestClient(server.app()) as client:
        failed, answered = (client.post(CHAT, json=HELLO) for _ in range(2))
    assert (failed.status_code, answered.json()["choices"][0]["message"]["content"]) == (500, expected)


def test_logits_that_are_not_finite_fail_one_request_and_not_its_neighbour(llama):
    server = build_server(llama, "ngram", ServerSettings(), {})
    server.worker.engine.target.lm.model.get_input_embeddings().weight[200] = torch.nan
    server.worker.inbox.put(beside := Submission(Request([5], Sampling(max_new_tokens=20)), streams=False, notify=list))
    with TestClient(server.app()) as client:
        failed = client.post(TEXT, json={"prompt": [200]})
        assert client.post(TEXT, json={"prompt": [5], "max_tokens": 40}).status_code == 200
    assert failed.status_code == 500 and "not finite in float32" in failed.json()["error"]["message"]
    assert beside.progress.finish_reason == "length"


def test_text_with_a_token_that_the_target_lacks_is_refused(tmp_path):
    tokenizer = tiny.byte_tokenizer()
    tokenizer.add_tokens(["<image>"])
    with TestClient(
        build_server(tiny.build(tmp_path, tokenizer=tokenizer), "none", ServerSettings(), {}).app()
    ) as client:
        assert client.post(TEXT, json={"prompt": "an <image>"}).status_code == 400


def test_an_answer_that_nobody_reads_is_written_to_its_end(llama):
    server = build_server(llama, "none", ServerSettings(batch_size=1), {})
    server.worker.inbox.put(
        unread := Submission(Request([5], Sampling(max_new_tokens=20)), streams=True, notify=lambda: None)
    )
    with TestClient(server.app()) as client:
        assert client.post(CHAT, json=HELLO).status_code == 200  # in the one slot, so after the other
    assert unread.progress.tokens == 20


def test_the_guard_stops_the_drafts(llama, near_copy):
    server = build_server(llama, near_copy, ServerSettings(max_tpot_p99=1e-6), {"num_speculative_tokens": 2})
    with TestClient(server.app()) as client:
        while server.worker.guard.state == "on":
            assert client.post(TEXT, json={"prompt": "a", "max_tokens": 10}).status_code == 200
        assert f'latency_guard_state{{model_name="{llama}",state="checking"}} 1.0' in client.get("/metrics").text
        counts = client.post(TEXT, json={"prompt": "a", "max_tokens": 10}).json()["usage"]
    assert counts["completion_tokens_details"] == {"accepted_prediction_tokens": 0, "rejected_prediction_tokens": 0}


def test_vllms_json_becomes_the_flags():
    config = json.dumps({"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 5})
    assert with_speculative_config(config, None, {}) == ("ngram", {"num_speculative_tokens": 3, "prompt_lookup_max": 5})
    assert with_speculative_config('{"model": "a/b", "revision": "c"}', None, {}) == ("a/b@c", {})


@pytest.mark.parametrize(
    ("config", "drafter", "words"),
    [
        ("{", None, "not JSON"),
        ("[]", None, "Invalid"),
        ('{"disable_by_batch_size": 4}', "a", "unknown key"),
        ('{"model": "b"}', "a", "disagree"),
        ('{"num_speculative_tokens": 2}', None, "need a drafter"),
    ],
)
def test_json_that_cannot_be_obeyed_is_refused(config, drafter, words):
    with pytest.raises(DraftsmithError, match=words):
        with_speculative_config(config, drafter, {})


@pytest.mark.parametrize(("size", "advice"), [(2e-5, "Raise"), (1e30, "Lower")])
def test_a_cache_too_small_for_the_context_or_too_large_for_memory_is_refused(llama, size, advice):
    with pytest.raises(DraftsmithError, match=f"{advice} --kv-cache-gb"):
        build_server(llama, "none", ServerSettings(kv_cache_gb=size, max_model_len=200), {})


def test_logit_bias_gives_the_answer_of_transformers_sequence_bias(client, llama):
    prompt, model = tiny.random_tokens(4) * 2, tiny.stock(llama)
    usual = tiny.greedy(model, prompt, 8)
    bias = {usual[0]: -100, 40: 2.5}
    expected = tiny.greedy(model, prompt, 8, sequence_bias=[[[token], float(bias[token])] for token in bias])
    answer = client.post(TEXT, json={"prompt": prompt, "max_tokens": 8, "logit_bias": bias}).json()
    assert answer["choices"][0]["text"] == tiny.byte_tokenizer().decode(expected, skip_special_tokens=True)
    assert expected != usual
    with pytest.raises(Refusal, match="logit_bias: it may have at most 4,096 tokens"):
        ChatBody.read(json.dumps(HELLO | {"logit_bias": dict.fromkeys(range(4097), "wrong")}).encode())
