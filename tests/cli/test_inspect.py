import json
import subprocess
import sys

import pytest
from transformers import LlamaConfig

from draftsmith.cli.inspect import inspect
from draftsmith.errors import DraftsmithError
from tests.data.samples import assistant, system, user, write_jsonl
from tests.data.templates import CHATML, GEMMA, tiny_tokenizer

RECORDS = [
    {"id": 1, "question": "Peru?", "answer": "Lima", "category": "geography"},
    {"id": 2, "question": "", "answer": ""},
    {"id": 3, "question": "東京?"},
]


@pytest.fixture
def data(tmp_path):
    return str(write_jsonl(tmp_path / "rows.jsonl", RECORDS))


@pytest.fixture
def target(tmp_path):
    LlamaConfig().save_pretrained(tmp_path / "target")
    tiny_tokenizer(CHATML).save_pretrained(tmp_path / "target")
    return str(tmp_path / "target")


def test_the_summary_gives_the_shape_the_counts_and_a_sample(data, capsys):
    inspect(data)
    assert capsys.readouterr().out.splitlines() == [
        f"Source       {data}",
        "Shape        question/answer + prompts",
        "Rows         2 (1 with answers)",
        "Skipped      1 (empty: 1)",
        "Categories   geography: 1",
        "Not read     id",
        f"Sample       {data}, line 1",
        "  user       Peru?",
        "  assistant  Lima",
    ]


def test_jsonl_puts_only_rows_on_stdout_and_counts_the_skipped_on_stderr(data, capsys):
    inspect(data, jsonl=True)
    out, err = capsys.readouterr()
    assert [json.loads(line) for line in out.splitlines()] == [
        {"messages": [user("Peru?"), assistant("Lima")]},
        {"messages": [user("東京?")]},
    ]
    assert "Warning: Skipped 1 row (empty: 1" in err


def test_a_target_shows_which_tokens_are_supervised(data, target, capsys):
    inspect(data, target)
    out = capsys.readouterr().out
    assert out.endswith("<|im_start|>user\nPeru?<|im_end|>\n<|im_start|>assistant\n[[Lima<|im_end|>]]\n")
    supervised = len(tiny_tokenizer(CHATML).tokenize("Lima<|im_end|>"))
    assert f"{supervised} of them supervised" in out


def test_prompts_alone_are_shown_as_the_target_will_see_them(tmp_path, target, capsys):
    inspect(str(write_jsonl(tmp_path / "prompts.jsonl", [{"prompt": "Peru?"}])), target)
    out = capsys.readouterr().out
    assert "none supervised" in out
    assert out.endswith("Peru?<|im_end|>\n<|im_start|>assistant\n\n")


@pytest.mark.parametrize("jsonl", [False, True])
def test_text_is_never_taken_for_markup_or_terminal_commands(tmp_path, capsys, jsonl):
    inspect(str(write_jsonl(tmp_path / "a.jsonl", [{"prompt": "[/bold] :smile: \x1b[2J\x9b"}])), jsonl=jsonl)
    out = capsys.readouterr().out
    assert "[/bold] :smile:" in out
    assert not {"\x1b", "\x9b"} & set(out)


def test_jsonl_with_a_target_is_refused_and_not_ignored(data):
    with pytest.raises(DraftsmithError, match="takes no --target"):
        inspect(data, "some/model", jsonl=True)


def test_a_local_file_is_inspected_without_the_slow_imports(data):
    script = (
        "import sys; from draftsmith.cli.inspect import inspect; inspect(sys.argv[1]);"
        "assert not {'torch', 'transformers', 'datasets', 'pyarrow'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, data], check=True, capture_output=True)


def test_a_log_s_settings_and_what_the_template_refuses_or_drops_are_shown(target, tmp_path, capsys):
    tiny_tokenizer(GEMMA).save_pretrained(target)
    answer = {"message": assistant("Li", reasoning="Hm."), "finish_reason": "length"}
    response = {"choices": [answer], "usage": {"prompt_tokens": 12, "completion_tokens": 5}}
    requests = ({"messages": [*first, user("Peru?")], "temperature": 0.2} for first in ([], [system("Hi")]))
    inspect(
        str(write_jsonl(tmp_path / "a.jsonl", [{"request": each, "response": response} for each in requests])), target
    )
    lines = capsys.readouterr().out.splitlines()
    assert lines[4:8] == [
        "Logged       temperature 0.2, 95% of prompts within 12 tokens, 95% of answers within 5 tokens",
        "Refused      the chat template refuses the conversation: System role not supported: 1",
        "Not printed  reasoning: 1",
        "Cut off      1 of 1 answers",
    ]
    assert lines[-1] == "[[Li]]"
