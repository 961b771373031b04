"""The official client against a real server process."""

import random
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx
import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

from draftsmith import Decoder, evaluate_drafter
from draftsmith.models.attention.pool import PAGE
from tests import tiny

# The client marks /v1/completions as deprecated.
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:deprecated")]

KEY = "a-test-key"
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def url(llama, near_copy):
    speculation = "--speculative-model", near_copy, "--num-speculative-tokens", "3", "--use-v2-block-manager"
    limits = "--batch-size", "8", "--kv-cache-gb", "0.001", "--prefill-tokens", "24"  # 40 pages
    command = sys.executable, "-m", "draftsmith", "serve", llama, "--port", "0", "--served-model-name", "tiny"
    with subprocess.Popen(
        [*command, *speculation, *limits, "--api-key", KEY], stderr=subprocess.PIPE, text=True
    ) as server:
        try:
            log = ""
            while not (found := re.search(r"(http://127\.0\.0\.1:\d+)/v1", log)):
                log += (line := server.stderr.readline())
                assert line, log
            assert "has no effect" in log
            yield found[1]
        finally:
            server.terminate()
        assert "Traceback" not in server.stderr.read()


@pytest.fixture(scope="module")
def client(url):
    return openai.OpenAI(base_url=f"{url}/v1", api_key=KEY, max_retries=0)


@pytest.fixture(scope="module")
def alone(llama):
    return Decoder.from_pretrained(llama)


def metrics(url):
    text = httpx.get(f"{url}/metrics", headers={"Authorization": f"Bearer {KEY}"}).text
    samples = (sample for family in text_string_to_metric_families(text) for sample in family.samples)
    named = ((sample, [text for key, text in sample.labels.items() if key != "model_name"]) for sample in samples)
    return {" ".join([sample.name, *labels]): sample.value for sample, labels in named}


def test_chat_gives_the_decoders_answer_and_counts_its_drafts(client, url, alone, llama, near_copy):
    before, options = metrics(url), {"model": "tiny", "messages": HELLO, "max_tokens": 20}
    reply = client.chat.completions.create(**options)
    after, details = metrics(url), reply.usage.completion_tokens_details
    stats = Decoder.from_pretrained(llama, near_copy, num_speculative_tokens=3).generate(HELLO, max_new_tokens=20).stats

    assert reply.choices[0].message.content == alone.generate(HELLO, max_new_tokens=20).text
    assert (reply.choices[0].finish_reason, reply.usage.completion_tokens) == ("length", 20)
    assert details.accepted_prediction_tokens == stats.accepted > 0
    assert details.rejected_prediction_tokens == stats.drafted - stats.accepted
    for name, count in {
        "vllm:spec_decode_num_draft_tokens_total": stats.drafted,
        "vllm:spec_decode_num_accepted_tokens_per_pos_total 0": stats.accepted_by_position[0],
        "vllm:time_to_first_token_seconds_count": 1,
        "draftsmith:time_per_output_token_seconds_count": 19,
    }.items():
        assert after[name] - before[name] == count

    *chunks, last = client.chat.completions.create(**options, stream=True, stream_options={"include_usage": True})
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == reply.choices[0].message.content
    assert (chunks[0].choices[0].delta.role, chunks[-1].choices[0].finish_reason) == ("assistant", "length")
    assert last.usage.prompt_tokens_details.cached_tokens == (last.usage.prompt_tokens - 1) // PAGE * PAGE > 0
    client.chat.completions.create(**options | {"messages": [*HELLO, reply.choices[0].message.model_dump(), *HELLO]})


def test_completions_obey_seeds_and_stop_strings(client, alone):
    sampled = {"model": "tiny", "prompt": "ab", "temperature": 1, "top_p": 0.9, "extra_body": {"top_k": 20}}
    texts = [client.completions.create(**sampled, seed=seed).choices[0].text for seed in (1, 1, 2)]
    assert texts[0] == texts[1] != texts[2]

    whole = alone.generate([40, 41], max_new_tokens=60).text
    stop = re.findall("[ -~]{2}", whole)[-1]
    chunks = list(client.completions.create(model="tiny", prompt=[40, 41], max_tokens=60, stop=stop, stream=True))
    assert "".join(chunk.choices[0].text for chunk in chunks) == whole.partition(stop)[0]
    assert chunks[-1].choices[0].finish_reason == "stop"


def test_only_health_is_open_without_the_key(client, url):
    assert [model.id for model in client.models.list()] == ["tiny"]
    assert [httpx.get(f"{url}/{route}").status_code for route in ("health", "metrics", "v1/models")] == [200, 401, 401]
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="wrong").completions.create(model="tiny", prompt="a")
    with pytest.raises(openai.BadRequestError, match="best_of"):
        client.completions.create(model="tiny", prompt="a", best_of=2)


def test_eval_reads_the_servers_counters(url, llama, near_copy, prompts, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    results = evaluate_drafter(near_copy, target=llama, data=prompts, limit=2, max_new_tokens=16, endpoint=f"{url}/v1")
    assert results.served["accepted"] == results.accepted > 0


def test_concurrent_requests_with_disconnects_equal_those_alone_and_leak_no_page(client, url, alone):
    shared = tiny.random_tokens(70)

    def ask(index):
        chance = random.Random(index)
        prompt = shared[: chance.choice([0, 40, 70])] + tiny.random_tokens(chance.randint(1, 60), index + 1)
        length, manner = chance.randint(30, 110), chance.choice(["whole", "stream", "leave", "time out", "sampled"])
        options = {"model": "tiny", "prompt": prompt, "max_tokens": length}
        if manner == "whole":
            return prompt, length, client.completions.create(**options).choices[0].text
        if manner == "stream":
            chunks = client.completions.create(**options, stream=True)
            return prompt, length, "".join(chunk.choices[0].text for chunk in chunks)
        if manner == "leave":
            with client.completions.create(**options, stream=True) as chunks:
                next(chunks)
        elif manner == "sampled":
            client.completions.create(**options, temperature=1.0)
        else:
            with suppress(openai.APITimeoutError):
                client.completions.create(**options, timeout=0.1)
        return None

    with ThreadPoolExecutor(32) as pool:
        finished = list(filter(None, pool.map(ask, range(32))))
    assert len(finished) > 8
    assert [text for *_, text in finished] == [alone.generate(p, max_new_tokens=n).text for p, n, _ in finished]

    while (now := metrics(url))["vllm:num_requests_running"] + now["vllm:num_requests_waiting"]:
        time.sleep(0.01)
    assert now["draftsmith:requests_total cancelled"] > 0
    assert now["vllm:kv_cache_usage_perc"] == 0
    assert now["draftsmith:kv_cache_free_share"] + now["draftsmith:kv_cache_prefix_share"] == pytest.approx(1)
