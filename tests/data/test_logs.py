"""Requests and responses as gateways, tracing tools and batch jobs save them."""

import csv
import json

import pytest

from draftsmith import DraftsmithError
from draftsmith.data.rows import Logged
from draftsmith.data.source import Reader, Source
from draftsmith.data.traffic import Traffic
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


@pytest.mark.parametrize("response", [{"error": {"message": "Busy"}}, '{"error": "Busy"}', None])
def test_a_request_that_failed_is_a_prompt(response, rows):
    assert rows({"request": REQUEST, "response": response, "response_id": "r1"})[0].messages == (ASKED,)


@pytest.mark.parametrize("prompt", ['{"city": "Lima"}', "[" * 200 + "]" * 200, "[1, 2]"])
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
    assert (row.logged, row.template_args) == (Logged(0.6, 2, 9, 2), {"enable_thinking": False})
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
