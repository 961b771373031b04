"""What a large request costs before it is refused."""

import gc
import json
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
from fastapi.testclient import TestClient
from pydantic import ValidationError

from draftsmith.options.server import ServerSettings
from draftsmith.serve.intake import Intake
from draftsmith.serve.protocol import ChatBody, CompletionBody
from draftsmith.serve.run import build_server

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
LONG, HELLO = "word " * 20_000, {"role": "user", "content": "Hello"}
WRONG = [None] * 1000


@pytest.fixture
def server(llama):
    return build_server(llama, "none", ServerSettings(max_model_len=100, batch_size=1, max_queue=3), {})


@pytest.mark.parametrize(
    ("route", "body"),
    [
        (TEXT, {"prompt": LONG}),
        (CHAT, {"messages": [HELLO | {"content": LONG}]}),
        (CHAT, {"messages": [HELLO] * 3000}),
    ],
)
def test_a_prompt_is_tokenized_only_until_the_context_is_full(server, route, body, monkeypatch):
    tokenizer, lengths = server.intake.pair.target.tokenizer, []
    encode = tokenizer.encode
    monkeypatch.setattr(tokenizer, "encode", lambda text, **given: lengths.append(len(text)) or encode(text, **given))
    with TestClient(server.app()) as client:
        error = client.post(route, json=body).json()["error"]
    assert error["code"] == "context_length_exceeded" and "the prompt alone has more" in error["message"]
    assert 0 < sum(lengths) < 2000


@pytest.mark.parametrize(
    ("kind", "body"),
    [
        (ChatBody, {"messages": WRONG}),
        (ChatBody, {"messages": [HELLO | {"content": WRONG}]}),
        (ChatBody, {"messages": [HELLO | {"tool_calls": WRONG}]}),
        (ChatBody, {"messages": [HELLO | dict.fromkeys(map(str, range(1000)), 0)]}),
        (ChatBody, {"messages": [HELLO], "tools": WRONG}),
        (ChatBody, {"messages": [HELLO], "stop": WRONG}),
        (ChatBody, {"messages": [HELLO]} | dict.fromkeys(map(str, range(1000)), 0)),
        (CompletionBody, {"prompt": WRONG}),
    ],
)
def test_validation_stops_at_the_first_of_many_mistakes(kind, body):
    with pytest.raises(ValidationError) as raised:
        kind.model_validate(body)
    assert raised.value.error_count() <= 2  # a prompt fails as text and as token ids


def test_large_bodies_take_turns_and_places_in_the_queue_and_a_small_one_passes_them(server, monkeypatch):
    choices, entered, opened, inside = Intake.choices, threading.Event(), threading.Event(), []

    def held(intake, body):
        if body.prompt == LONG:
            inside.append(threading.get_ident())
            entered.set()
            assert opened.wait(60)
        return choices(intake, body)

    monkeypatch.setattr(Intake, "choices", held)
    with TestClient(server.app()) as client, ThreadPoolExecutor(5) as pool:
        posts = [pool.submit(client.post, TEXT, json={"prompt": LONG})]
        assert entered.wait(60) and client.post(TEXT, json={"prompt": "a", "max_tokens": 1}).status_code == 200
        posts += [pool.submit(client.post, TEXT, json={"prompt": LONG}) for _ in range(4)]
        for post in posts:
            post.add_done_callback(lambda _: opened.set())
        assert sorted(post.result().status_code for post in posts) == [400, 400, 400, 400, 429]
    assert len(set(inside)) == 1


def test_a_refused_body_is_freed_without_a_garbage_collection(server, monkeypatch):
    choices, bodies = Intake.choices, []
    monkeypatch.setattr(Intake, "choices", lambda own, body: bodies.append(weakref.ref(body)) or choices(own, body))
    gc.disable()
    try:
        with TestClient(server.app()) as client:
            assert client.post(TEXT, content=json.dumps({"prompt": LONG})).status_code == 400
        assert [body() for body in bodies] == [None]
    finally:
        gc.enable()
