"""Requests and responses as gateways, tracing tools and batch jobs save them."""

import csv
import json

import pytest

from draftsmith import DraftsmithError
from draftsmith.data.records.traffic import Traffic
from draftsmith.data.rows import Logged
from draftsmith.data.source import Reader, Source
from tests.data.samples import assistant, system, user, write_jsonl

ASKED, SAID = user("Peru?"), assistant("Lima")
REQUEST = {"model": "m", "messages": [ASKED]}
COMPLETION = {"object": "chat.completion", "choices": [{"index": 0, "message": SAID, "finish_reason": "stop"}]}
ITEM = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Lima"}]}
CHUNKS = [{"choices": [{"index": 0, "delta": {"content": piece}}]} for piece in ("Li", "ma")] + [{"choices": []}]
LOGS = {
    "plain": {"request": REQUEST, "response": COMPLETION, "response_id": "r1"},
    "strings": {"request_body": json.dumps(REQUEST), "response_body": json.dumps(COMPLETION)},
    "nested": {"log": {"req": {"body": json.dumps(REQUEST)}, "response": {"status_code": 200, "body": COMPLETION}}},
    "input": {"input": REQUEST, "output": SAID},
    "input as a string": {"input": json.dumps(REQUEST), "output": "Lima"},
    "messages as a string": {"input": json.dumps([ASKED]), "output": json.dumps(SAID)},
    "flat": REQUEST | {"response": COMPLETION},
    "merged": REQUEST | COMPLETION,
    "echoed": {"inputs": REQUEST, "outputs": {"choices": [{"message": SAID}]}},
    "agent state": {"inputs": REQUEST, "outputs": {"messages": [ASKED, SAID]}},
    "attributes": {"attributes": {"input.value": json.dumps(REQUEST), "output.value": json.dumps(COMPLETION)}},
    "otel": {
        "gen_ai.input.messages": [{"role": "user", "parts": [{"type": "text", "content": "Peru?"}]}],
        "gen_ai.output.messages": [{"role": "assistant", "parts": [{"type": "text", "content": "Lima"}]}],
    },
    "langchain": {
        "inputs": {"messages": [[{"lc": 1, "kwargs": {"type": "human", "content": "Peru?"}}]]},
        "outputs": {"generations": [[{"text": "Lima"}]]},
    },
    "arguments of a call": {"input": {"args": [[ASKED]], "kwargs": {}}, "output": "Lima"},
    "encoded twice": {"input": json.dumps(json.dumps(REQUEST)), "output": "Lima"},
    "named after completions": {"completion_request": REQUEST, "completion_response": COMPLETION},
    "blocks": {"input": [ASKED], "output": [{"type": "text", "text": "Lima"}]},
    "ollama": {"request": REQUEST, "response": json.dumps({"message": SAID, "done": True})},
    "prefilled": {"request": {"messages": [ASKED, assistant("Li")]}, "response": {"choices": [{"text": "ma"}]}},
    "preferences": {"prompt": json.dumps([ASKED]), "chosen": "Lima", "rejected": "Cusco"},
    "typed data": {"in": {"input": [{"type": "human", "data": {"content": "Peru?"}}]}, "outputs": {"output": SAID}},
    "spend log": {"messages": {}, "proxy_server_request": REQUEST, "response": COMPLETION},
    "batch": {"custom_id": "1", "params": {"model": "m", "messages": [ASKED, SAID]}},
    "chunks": {"request": REQUEST, "response": CHUNKS},
    "events": {"request": REQUEST, "response": "".join(f"data: {json.dumps(c)}\n\n" for c in CHUNKS) + "data: [DONE]"},
    "completions": {"request": {"model": "m", "prompt": "Peru?"}, "response": {"choices": [{"text": "Lima"}]}},
    "responses": {"request": {"model": "m", "input": "Peru?"}, "response": {"object": "response", "output": [ITEM]}},
    "flat responses": {"model": "m", "input": "Peru?", "output": [ITEM]},
    "anthropic": {"request": REQUEST, "response": ITEM | {"content": [{"type": "text", "text": "Lima"}]}},
    "gemini": {
        "request": {"contents": [{"role": "user", "parts": [{"text": "Peru?"}]}]},
        "response": {"candidates": [{"content": {"role": "model", "parts": [{"text": "Lima"}]}}]},
    },
}


@pytest.fixture
def rows(tmp_path):
    def read(*records, options=""):
        return list(Reader(Source.from_string(f"{write_jsonl(tmp_path / 'log.jsonl', records)}{options}")))

    return read


@pytest.mark.parametrize("kind", LOGS)
def test_a_request_and_its_response_are_one_conversation(kind, rows):
    assert [row.messages for row in rows(LOGS[kind])] == [(ASKED, SAID)]


@pytest.mark.parametrize("kind", ["strings", "input as a string", "flat", "flat responses"])
def test_a_log_in_a_table_reads_the_same(kind, tmp_path):
    with (path := tmp_path / "log.csv").open("w", newline="") as file:
        cells = [each if isinstance(each, str) else json.dumps(each) for each in LOGS[kind].values()]
        csv.writer(file).writerows([LOGS[kind], cells])
    assert [row.messages for row in Reader(Source(path=str(path)))] == [(ASKED, SAID)]


@pytest.mark.parametrize(
    "response", [{"error": {"message": "Busy"}}, '{"detail": "Busy"}', "{}", "null", "event: ping\ndata: {}", None]
)
def test_a_request_that_failed_is_a_prompt(response, rows):
    assert rows({"request": REQUEST, "response": response, "response_id": "r1"})[0].messages == (ASKED,)
    assert rows({"input": [ASKED], "output": response})[0].messages == (ASKED,)
    assert rows({"request": REQUEST, "response": "<html>", "status": 502})[0].messages == (ASKED,)


@pytest.mark.parametrize(
    ("record", "reason"),
    [
        ({"input": json.dumps(REQUEST)[:-9], "output": "Lima"}, "cut off"),
        ({"input": {"model": "m", "messages": []}}, "no conversation"),
        ({"input": [ASKED], "output": [{"type": "web_search_call"}, ITEM]}, "the provider ran"),
    ],
)
def test_a_request_that_cannot_be_read_is_skipped(record, reason, rows):
    with pytest.raises(DraftsmithError, match=f"Skipped 1 row .*{reason}"):
        rows(record)


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": "Peru?", "model": "m", "candidates": [{"text": "Cusco"}], "chosen": "Lima"},
        {"instruction": "Peru?", "input": "", "output": "Lima", "instructions": "For annotators"},
        {"messages": [ASKED, SAID], "choices": [{"text": "Cusco"}], "response": "Cusco"},
    ],
)
def test_a_dataset_with_columns_like_a_log_s_is_not_taken_for_one(record, rows):
    assert rows(record)[0].messages == (ASKED, SAID)


def test_what_a_tracing_tool_keeps_beside_the_messages_is_found(rows):
    tool, thinking = {"type": "function", "function": {"name": "find"}}, {"enable_thinking": False}
    settings = {"tools": [tool], "extra_body": {"chat_template_kwargs": thinking}}
    message = {
        "lc": 1,
        "kwargs": {"type": "AIMessageChunk", "content": "Lima", "additional_kwargs": {"reasoning": "Hm"}},
    }
    outputs = {"generations": [[{"message": message, "generation_info": {"finish_reason": "length"}}]]}
    gateway, chain, listed = rows(
        REQUEST | {"model_parameters": settings, "response": "Lima", "finish_reason": "length"},
        {"inputs": REQUEST, "outputs": outputs, "extra": {"invocation_params": settings}},
        {"input": [ASKED, {"role": "tool", "content": tool}], "output": SAID},
    )
    assert gateway.tools == chain.tools == listed.tools == (tool,) and listed.messages == (ASKED, SAID)
    assert gateway.template_args == chain.template_args == thinking
    assert chain.messages[1] == gateway.messages[1] | {"reasoning_content": "Hm"}
    assert gateway.messages[1]["finish_reason"] == "length"


def test_a_completion_of_a_rendered_chat_is_text(rows):
    request = {"model": "m", "prompt": "<|user|>Peru?<|assistant|>"}
    assert rows({"request": request, "response": {"choices": [{"text": "Lima"}]}})[0].text == request["prompt"] + "Lima"


@pytest.mark.parametrize("prompt", ['{"city": "Lima"}', "[" * 200 + "]" * 200, "[1, 2]", '[{"role": "engineer"}]'])
def test_a_prompt_that_is_json_but_no_request_stays_text(prompt, rows):
    assert rows({"prompt": prompt, "metadata": REQUEST})[0].messages == (user(prompt),)


SCHEMA = {"type": "object", "properties": {}}
CALL = {"id": "c1", "type": "function", "function": {"name": "find", "arguments": {"in": "Peru"}}}
AGENT = (
    system("Be brief."),
    ASKED,
    assistant("Looking.", tool_calls=[CALL], reasoning_content="Hm."),
    {"role": "tool", "content": "Lima", "tool_call_id": "c1"},
    SAID,
)
BLOCKS = [
    {"type": "thinking", "thinking": "Hm.", "signature": "x"},
    {"type": "text", "text": "Looking."},
    {"type": "tool_use", "id": "c1", "name": "find", "input": {"in": "Peru"}},
]
ITEMS = [
    {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm."}]},
    ITEM | {"content": [{"type": "output_text", "text": "Looking."}]},
    {"type": "function_call", "id": "fc_1", "call_id": "c1", "name": "find", "arguments": '{"in": "Peru"}'},
    {"type": "function_call_output", "call_id": "c1", "output": "Lima"},
]
RESULT = {"type": "tool_result", "tool_use_id": "c1", "content": [{"type": "text", "text": "Lima"}]}


@pytest.mark.parametrize(
    "record",
    [
        {
            "system": [{"type": "text", "text": "Be brief."}],
            "tools": [{"name": "find", "input_schema": SCHEMA}],
            "messages": [ASKED, assistant(BLOCKS), user([RESULT]), SAID],
        },
        {
            "instructions": "Be brief.",
            "tools": [{"type": "function", "name": "find", "parameters": SCHEMA}],
            "input": [ASKED, *ITEMS],
            "output": [ITEM],
        },
    ],
    ids=["anthropic", "responses"],
)
def test_blocks_and_items_become_reasoning_calls_and_results(record, rows):
    for row in rows(record, {"request": record, "response": {"object": "response", "output": [ITEM]}}):
        assert row.messages == AGENT
        assert row.tools == ({"type": "function", "function": {"name": "find", "parameters": SCHEMA}},)


def test_a_streamed_call_is_joined(rows):
    pieces = {"id": "c1", "function": {"name": "find", "arguments": '{"in":'}}, {"function": {"arguments": '"Peru"}'}}
    chunks = [{"choices": [{"delta": {"tool_calls": [{"index": 0, **piece}]}}]} for piece in pieces]
    assert rows({"request": REQUEST, "response": chunks})[0].messages[1] == assistant("", tool_calls=[CALL])


def test_settings_and_a_cut_are_kept_and_read_back(rows):
    request = REQUEST | {"temperature": 0.6, "max_tokens": 2, "chat_template_kwargs": {"enable_thinking": False}}
    response = {"choices": [{"message": SAID, "finish_reason": "length"}]}
    (row,) = rows({"request": request, "response": response | {"usage": {"prompt_tokens": 9, "completion_tokens": 2}}})
    assert (row.logged, row.template_args) == (Logged(0.6, 2, 9, 2, model="m"), {"enable_thinking": False})
    assert row.messages[1] == SAID | {"finish_reason": "length"}
    assert rows(row.to_json()) == [row]


def test_traffic_is_what_most_rows_record():
    logged = [Logged(0.7, None, 10 * at, at) for at in range(1, 101)] + [Logged(0.0, 50)] * 30
    assert Traffic.of(logged) == Traffic(0.7, None, 960, 96)


def test_a_column_may_be_a_dotted_path(rows):
    record = {"span": json.dumps({"llm.q": "Peru?", "a": [{"says": "No"}, {"says": "Lima"}]})}
    assert rows(record, options=",prompt=span.llm.q,response=span.a.-1.says")[0].messages == (ASKED, SAID)
    with pytest.raises(DraftsmithError, match=r"no column 'span\.b'"):
        rows(record, options=",prompt=span.b")


def test_the_message_about_an_unknown_role_shows_a_mapping_that_works(rows):
    record = {"conversations": [{"from": "human", "value": "Peru?"}, {"from": "Qwen3:8B", "value": "Lima"}]}
    with pytest.raises(DraftsmithError, match="PATH,roles=qwen3:8b:assistant"):
        rows(record)
    assert rows(record, options=",roles=qwen3:8b:assistant,Ann:user")[0].messages == (ASKED, SAID)


def test_a_batch_job_s_output_alone_is_refused_for_its_lack_of_requests(rows):
    with pytest.raises(DraftsmithError, match="input file"):
        rows({"custom_id": "1", "response": {"status_code": 200, "body": COMPLETION}, "error": None})


def test_a_table_copied_out_of_markdown_loses_its_fences(tmp_path):
    (path := tmp_path / "a.csv").write_text("```csv\nprompt,response\nPeru?,Lima\n```\n")
    assert [row.messages for row in Reader(Source(path=str(path)))] == [(ASKED, SAID)]
