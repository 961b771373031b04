import json
import re
import threading
import time
from contextlib import nullcontext
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest

from draftsmith import Decoder, DraftsmithError
from draftsmith.data.chat.template import ChatOptions
from draftsmith.data.source import Source
from draftsmith.distill import endpoint
from draftsmith.distill.regenerate import Regeneration
from draftsmith.options.decoding import Sampling
from draftsmith.options.loading import Loading
from tests import tiny
from tests.pipeline.test_kills import kill_when

KEY = "sk-test-secret"


class Server(ThreadingHTTPServer):
    """Answers with the last message reversed, after first sending the statuses in `failures`."""

    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.requests, self.failures, self.busy, self.busiest, self.lock = [], [], 0, 0, threading.Lock()

    def handle_error(self, request, address):
        """A killed client breaks its connections."""


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server, body = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with server.lock:
            server.requests.append(body | {"path": self.path, "authorization": self.headers["Authorization"]})
            status = server.failures.pop(0) if server.failures else 200
            server.busy += 1
            server.busiest = max(server.busiest, server.busy)
        question = body["messages"][-1]["content"]
        time.sleep(0.002 * (len(question) % 5 + 1))
        with server.lock:
            server.busy -= 1
        answer = {"choices": [{"message": {"role": "assistant", "content": f"<{question[::-1]}>", "refusal": None}}]}
        answer["choices"][0]["finish_reason"] = "length" if question == "long" else "stop"
        status, headers = status if isinstance(status, tuple) else (status, {"retry-after-ms": "1"})
        self.send_response(status)
        for header in headers.items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(json.dumps(answer if status == 200 else {"error": self.headers["Authorization"]}).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    with Server() as running:
        threading.Thread(target=running.serve_forever, args=[0.01], daemon=True).start()
        yield running
        running.shutdown()


def regeneration(folder, rows, target="served", url=None, length=8, **chat):
    source = Source(path=tiny.write_rows(folder / "rows.jsonl", rows))
    return Regeneration(source, target, ChatOptions(**chat), Sampling(max_new_tokens=length, seed=0), Loading(), 3, url)


def said(path):
    return [[message["content"] for message in json.loads(line)["messages"]] for line in path.read_bytes().splitlines()]


def test_locally_every_turn_is_the_targets_answer_to_the_rewritten_history(tmp_path, capsys):
    llama = tiny.terse(tmp_path / "target")
    turns = [
        {"from": who, "value": text} for who, text in zip(["human", "gpt"] * 2, ["a", "old", "b", "old"], strict=True)
    ]
    rows = [{"conversations": turns}, {"prompt": "x" * 300}, {"prompt": "c"}]
    regeneration(tmp_path, rows, llama, length=90, system_prompt="Hi.").write(tmp_path / "out.jsonl")

    decoder = Decoder.from_pretrained(llama)
    written = [json.loads(line)["messages"] for line in (tmp_path / "out.jsonl").read_bytes().splitlines()]
    assert [[texts[0], *texts[1::2]] for texts in said(tmp_path / "out.jsonl")] == [["Hi.", "a", "b"], ["Hi.", "c"]]
    for messages in written:
        for turn in range(2, len(messages), 2):
            assert messages[turn]["content"] == decoder.generate(messages[:turn], max_new_tokens=90).text
    assert "line 2: its tokens fill" in capsys.readouterr().err


def test_a_server_gets_the_recipes_traffic_at_a_bounded_rate_and_failures_are_retried(server, tmp_path):
    server.failures = [429, 503, 500]
    tools = [{"type": "function", "function": {"name": "f"}}]
    chat = {"system_prompt": "Hi.", "tools": tools, "template_args": {"enable_thinking": False}}
    rows = [{"turns": [f"q{'?' * index}", "ab"]} for index in range(12)]

    regeneration(tmp_path, rows, url=server.url, **chat).write(tmp_path / "out.jsonl")

    assert said(tmp_path / "out.jsonl") == [["Hi.", f"q{'?' * i}", f"<{'?' * i}q>", "ab", "<ba>"] for i in range(12)]
    assert (len(server.requests), server.busiest <= 3) == (27, True)
    expected = {
        "model": "served",
        "max_completion_tokens": 8,
        "tools": tools,
        "chat_template_kwargs": {"enable_thinking": False},
    }
    expected |= {"path": "/v1/chat/completions", "authorization": f"Bearer {KEY}"}
    assert all(expected.items() <= request.items() for request in server.requests)


@pytest.mark.parametrize(("status", "message"), [(401, "status 401"), (503, "failed 7 times"), (400, "No row")])
def test_a_failing_server_is_a_clear_error_that_never_shows_the_key(status, message, server, tmp_path, capsys):
    server.failures = [status] * 99
    with pytest.raises(DraftsmithError, match=message) as error:
        regeneration(tmp_path, tiny.questions(4), url=server.url).write(tmp_path / "out.jsonl")
    assert KEY not in str(error.value) + capsys.readouterr().err + "".join(f.read_text() for f in tmp_path.iterdir())


@pytest.mark.parametrize(
    ("status", "headers", "wait"),
    [
        (529, {"retry-after-ms": "1500", "retry-after": "9"}, 1.5),
        (429, {"retry-after": "2.5"}, 2.5),
        (503, {"retry-after": "Thu, 01 Jan 1970 00:00:30 GMT"}, 20),
        (503, {"retry-after": "90"}, 90),
        (400, {"x-should-retry": "true", "retry-after-ms": "1"}, 0),
        (500, {"x-should-retry": "false"}, None),
    ],
)
def test_retries_follow_the_headers_that_openai_s_client_obeys(status, headers, wait, server, monkeypatch):
    server.failures, waits = [(status, headers)], []
    client = endpoint.Endpoint(server.url, "served", ChatOptions(), 1)
    clock = SimpleNamespace(**vars(time) | {"time": lambda: 10, "sleep": waits.append})
    monkeypatch.setattr("openai._base_client.time", clock)
    with pytest.raises(DraftsmithError) if wait is None else nullcontext():
        client.answer([{"role": "user", "content": "a"}], (), {}, Sampling())
    assert waits == ([] if wait is None else [pytest.approx(wait, abs=0.01)])


def test_a_redirect_is_followed_and_no_key_is_made_up(server, monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY")
    server.failures = [(307, {"location": "/moved"})]
    client = endpoint.Endpoint(server.url, "served", ChatOptions(), 1)
    assert client.answer([{"role": "user", "content": "ab"}], (), {}, Sampling())["content"] == "<ba>"
    sent = [(request["path"], request["authorization"]) for request in server.requests]
    assert sent == [("/v1/chat/completions", None), ("/moved", None)]


@pytest.mark.parametrize("remote", [False, True])
def test_an_answer_that_is_cut_off_says_so_and_ends_its_conversation(remote, llama, server, tmp_path, capsys):
    job = regeneration(tmp_path, [{"turns": ["long", "more"]}], llama, server.url if remote else None, length=2)
    job.write(out := tmp_path / "out.jsonl")
    assert [each.get("finish_reason") for each in json.loads(out.read_text())["messages"]] == [None, "length"]
    assert "Warning: 1 of 1 answers were cut off" in capsys.readouterr().err


def test_the_settings_are_recorded_as_version_1_recorded_them(server, tmp_path):
    regeneration(tmp_path, tiny.questions(1), url=server.url).write(tmp_path / "out.jsonl")
    meta = json.loads((tmp_path / "out.jsonl.meta.json").read_text())
    usual = {"temperature": 0.0, "top_p": 1.0, "top_k": 0, "repetition_penalty": 1.0, "stop": []}
    assert meta["sampling"] == usual | {"max_new_tokens": 8, "seed": 0}
    assert meta["chat"] == {"system_prompt": None, "tools": [], "template_args": {}}


def test_a_row_that_the_server_refuses_is_named_and_asked_for_again_by_the_next_run(server, tmp_path, capsys):
    job, out = regeneration(tmp_path, [{"prompt": "ab"}, {"prompt": "cd"}], url=server.url), tmp_path / "out.jsonl"
    server.failures = [400]
    job.write(out)
    assert len(said(out)) == 1
    assert re.search(r"line \d: status 400", capsys.readouterr().err)
    job.write(out)
    assert (said(out), len(server.requests)) == ([["ab", "<ba>"], ["cd", "<dc>"]], 3)


@pytest.mark.slow
def test_after_kills_no_row_is_lost_or_doubled(server, tmp_path):
    job, out = regeneration(tmp_path, tiny.questions(150), url=server.url), tmp_path / "out.jsonl"
    for requests in 10, 40, 70:
        kill_when(lambda at=requests: len(server.requests) >= at, 0, job.write, out)
        with (tmp_path / "out.jsonl.partial").open("a") as journal:
            journal.write('[149, {"messages": [{"ro')
    job.write(out)
    assert said(out) == [[row["prompt"], f"<{row['prompt'][::-1]}>"] for row in tiny.questions(150)]
    assert len(server.requests) <= 150 + 3 * 4


def test_output_made_from_something_else_is_not_touched(server, tmp_path):
    out = tmp_path / "out.jsonl"
    for _ in range(2):
        regeneration(tmp_path, tiny.questions(2), url=server.url).write(out)
    before = out.read_bytes()
    for path in out, tmp_path / "rows.jsonl":
        with pytest.raises(DraftsmithError, match="other data or settings"):
            regeneration(tmp_path, tiny.questions(3), url=server.url).write(path)
    assert (out.read_bytes(), len(server.requests)) == (before, 2)
