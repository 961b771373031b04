import json

import pytest

from draftsmith.data.rows import Row
from draftsmith.errors import DraftsmithError
from tests.data.samples import assistant, conversations, reader, system, user, write_jsonl

EXCHANGE = [user("Q"), assistant("A")]
CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
TOOL = {"type": "function", "function": {"name": "add", "parameters": {}}}
GOOD = {"prompt": "Q"}


def sharegpt(*turns):
    return {"conversations": [{"from": role, "value": value} for role, value in turns]}


@pytest.fixture
def file(tmp_path):
    return lambda *records: write_jsonl(tmp_path / "rows.jsonl", records)


@pytest.mark.parametrize(
    ("record", "shape", "messages"),
    [
        ({"messages": EXCHANGE, "prompt": "unused"}, "messages", EXCHANGE),
        ({"messages": json.dumps(EXCHANGE)}, "messages", EXCHANGE),
        ({"messages": repr(EXCHANGE)}, "messages", EXCHANGE),
        ({"messages": [{"Role": " User:", "Content": "Q"}, assistant("")]}, "messages", [user("Q")]),
        ({"messages": [user([{"type": "text", "text": "a"}, "b"])]}, "messages", [user("a\nb")]),
        ({"dialog": ["Q", "A"]}, "messages", EXCHANGE),
        (sharegpt(("human", "Q"), ("gpt", "A")) | {"system": "S"}, "sharegpt", [system("S"), *EXCHANGE]),
        (sharegpt(("system", ""), ("Human", "Q"), ("bard", "A")), "sharegpt", EXCHANGE),
        ({"instruction": "Q", "input": "", "output": "A", "text": "unused"}, "alpaca", EXCHANGE),
        ({"instruction": "Q", "input": "I", "output": "A"}, "alpaca", [user("Q\n\nI"), assistant("A")]),
        ({"instruction": "Q", "output": "A", "history": [["Q", "A"]]}, "alpaca", EXCHANGE * 2),
        ({"prompt": "Q", "completion": "A"}, "prompt/completion", EXCHANGE),
        ({"prompt": EXCHANGE[:1], "completion": EXCHANGE[1:]}, "prompt/completion", EXCHANGE),
        ({"prompt": "Q", "chosen": EXCHANGE}, "prompt/chosen", EXCHANGE),
        ({" Question ": "Q", "ANSWER": 0}, "question/answer", [user("Q"), assistant("0")]),
        ({"input": "Q", "output": {"é": 1}}, "input/output", [user("Q"), assistant('{"é": 1}')]),
        ({"user": "Q", "assistant": "A"}, "user/assistant", EXCHANGE),
        ({"prompt": " Q\n"}, "prompts", [user(" Q\n")]),
        ("Q", "prompts", [user("Q")]),
        ({"turns": ["Q", "R"]}, "turns", [user("Q"), user("R")]),
    ],
)
def test_each_shape_is_detected_and_read_as_openai_messages(file, record, shape, messages):
    rows = reader(file(record))
    assert [list(row.messages) for row in rows] == [messages]
    assert rows.shape == shape


@pytest.mark.parametrize(
    "turn",
    [
        assistant(None, tool_calls=[CALL]),
        assistant("", tool_calls=[{"name": "add", "arguments": '{"a": 1}'}]),
        assistant(None, function_call={"name": "add", "arguments": '{"a": 1}'}),
        {"from": "function_call", "value": '{"name": "add", "arguments": {"a": 1}}'},
    ],
)
def test_tool_calls_have_one_form(file, turn):
    result = {"from": "observation", "value": {"sum": 1}}
    (row,) = reader(file({"messages": [user("Q"), turn, result], "tools": json.dumps([TOOL["function"]])}))
    assert row.messages[1:] == (assistant("", tool_calls=[CALL]), {"role": "tool", "content": '{"sum": 1}'})
    assert row.tools == (TOOL,)


@pytest.mark.parametrize(
    "turn",
    [
        assistant("A", reasoning="R"),
        assistant("A", thinking="R"),
        assistant([{"type": "thinking", "thinking": "R"}, {"type": "text", "text": "A"}]),
    ],
)
def test_reasoning_has_one_form(file, turn):
    assert conversations(file({"messages": [user("Q"), turn]})) == [[user("Q"), assistant("A", reasoning_content="R")]]


@pytest.mark.parametrize(
    "record",
    [
        {"input_ids": [4, 5, 6], "loss_mask": [0, 0, 1]},
        {"input_ids": "[4, 5, 6]", "loss_mask": [False, False, True]},
        {"input_ids": [0, 4, 5, 6], "labels": [-100, -100, -100, 6], "attention_mask": [0, 1, 1, 1]},
    ],
)
def test_token_ids_come_with_their_mask_and_without_padding(file, record):
    (row,) = reader(file(record))
    assert (row.input_ids, row.loss_mask) == ((4, 5, 6), (False, False, True))


def test_an_authors_name_is_not_taken_for_a_prompt(file):
    (row,) = reader(file({"user": "ana", "text": "A post", "category": 3}))
    assert (row.text, row.messages, row.category) == ("A post", (), "3")


def test_a_column_may_change_its_type_from_row_to_row(file):
    path = file(
        {"id": 1, "messages": [user("Q"), assistant("A")]},
        {"id": "two", "messages": [user([{"type": "text", "text": "Q"}]), assistant("A", tool_calls=None)]},
        {"id": [3], "messages": None, "prompt": "Q", "response": "A"},
    )
    assert conversations(path) == [EXCHANGE] * 3


def test_named_columns_win_over_the_usual_ones(file):
    path = file({"a": "Q", "b": "A", "messages": "none", "response": "none", "tools": "hammer"})
    assert conversations(f"{path},prompt=a,response=b,tools=") == [EXCHANGE]
    with pytest.raises(DraftsmithError, match=r"no column 'c'\. The columns are 'a', 'b'"):
        conversations(f"{path},prompt=a,response=c")


def test_unknown_columns_are_listed_with_the_remedy(file):
    with pytest.raises(DraftsmithError, match=r"line 1: unknown columns 'a', 'b'.*prompt=COLUMN"):
        conversations(file({"a": "Q", "b": "A"}))


@pytest.mark.parametrize(
    ("record", "reason"),
    [
        ({}, "empty"),
        (None, "empty"),
        ({"messages": []}, "empty"),
        ({"text": " "}, "empty"),
        ({"id": 2}, "no known column"),
        ({"prompt": "", "response": "A"}, "an empty message"),
        ({"messages": [system("S"), assistant("A")]}, "no user message"),
        (sharegpt(("narrator", "Q")), "unknown role 'narrator'"),
        ({"image": "1.jpg", "messages": [user("<image>What is this?")]}, "a missing image file"),
        ({"messages": [user([{"type": "image_url", "image_url": {}}])]}, "an image part without its image"),
        ({"messages": [assistant("", tool_calls=[{}])]}, "a tool call without a name"),
        (
            {"messages": [assistant("", tool_calls=[{"name": "f", "arguments": "{"}])]},
            "tool arguments that are not a JSON object",
        ),
        ({"prompt": "cut \ud83d"}, "half of a Unicode surrogate pair"),
        ({"input_ids": [1, 2], "loss_mask": [0, 0]}, "no supervised token"),
    ],
)
def test_a_row_with_nothing_to_learn_is_skipped_and_counted(file, record, reason):
    rows = reader(file(GOOD, record, GOOD))
    assert len(list(rows)) == rows.rows == 2
    assert rows.skipped == {reason: 1}
    assert "rows.jsonl, line 2" in rows.describe_skipped()


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        (7, "should be an object"),
        ({"messages": "hello"}, "should be a list"),
        ({"messages": [{"content": "Q"}]}, "a message should look like"),
        ({"messages": [user("Q")] * 2001}, "limit of 2,000 messages"),
        ({"messages": "[" * 100_000}, "nested deeper"),
        ({"prompt": "Q", "tools": [1]}, "JSON schema"),
        ({"input_ids": [1, -2]}, "negative"),
        ({"input_ids": [1, 2], "loss_mask": [1]}, "1 entries for 2"),
        ({"input_ids": [1, 2], "loss_mask": [1, 2]}, "only 0 and 1"),
    ],
)
def test_a_broken_row_is_named_by_file_and_line(file, record, cause):
    with pytest.raises(DraftsmithError, match=rf"rows\.jsonl, line 2: .*{cause}"):
        conversations(file(GOOD, record))


@pytest.mark.parametrize(
    "row",
    [
        Row((user("Q"), assistant("", tool_calls=[{"id": "1"} | CALL], reasoning_content="R")), (TOOL,)),
        Row((user("Q"), {"role": "tool", "content": "", "tool_call_id": "1", "name": "add"})),
        Row(text=" A document\n"),
        Row(input_ids=(1, 2), loss_mask=(False, True)),
    ],
)
def test_a_rows_json_reads_back_as_the_same_row(file, row):
    (read,) = reader(file(row.to_json()))
    assert vars(read) | {"origin": ""} == vars(row)


def test_rows_with_the_same_first_prompt_share_a_key():
    key = Row((user("What is  Lima?"),)).content_key()
    assert Row((system("S"), user(" what is\nLIMA?"), assistant("A"))).content_key() == key
    assert Row((user("What is Quito?"),)).content_key() != key


def test_token_rows_are_keyed_by_their_prompt_unless_it_is_only_a_bos():
    def key(ids, mask):
        return Row(input_ids=ids, loss_mask=tuple(map(bool, mask))).content_key()

    assert key((1, 2, 3), (0, 0, 1)) == key((1, 2, 4), (0, 0, 1)) != key((1, 5, 3), (0, 0, 1))
    assert key((1, 2, 3), (0, 1, 1)) != key((1, 2, 4), (0, 1, 1))
