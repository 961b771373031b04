import json
import subprocess
import sys

from draftsmith import Chunk, Decoder
from tests import tiny

CONTRACT = (
    "target drafter settings environment prompts rounds drafted accepted tokens mean_accepted_length acceptance_rate "
    "tokens_per_second baseline_tokens_per_second speedup identical by_category"
)


def test_help_does_not_wait_for_the_heavy_libraries():
    shown = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "draftsmith", "--help"], capture_output=True, text=True
    )
    imported = {line.rpartition("|")[2].strip() for line in shown.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"torch", "transformers", "datasets", "numpy"}
    assert all(command in shown.stdout for command in ("train", "eval", "generate", "inspect", "regenerate"))


def test_train_then_eval_then_generate(run, llama, prompts, tmp_path):
    out = tmp_path / "run"
    settings = ["--set", "data.max_new_tokens=8", "--set", "train.epochs=1"]
    status, summary, log = run("train", "--target", llama, "--data", prompts, "--minutes", 5, "--out", out, *settings)
    assert status == 0
    assert all(row in summary for row in ("drafter alone", "lookup alone", "drafter + lookup"))
    assert "validation acceptance by depth" in log

    results = json.loads(run("eval", out, "--json", "--limit", 2, "--tree-size", 3, "--no-lookup")[1])
    assert set(CONTRACT.split()) <= results.keys() & json.loads((out / "results.json").read_text()).keys()
    assert (results["prompts"], results["settings"]["tree_size"], list(results["by_proposer"])) == (2, 3, ["drafter"])

    expected = Decoder.from_pretrained(llama).generate("Hello", max_new_tokens=9).text
    assert run("generate", out, "Hello", "--max-new-tokens", 9)[:2] == (0, expected + "\n")


def test_regenerate_writes_rows_that_inspect_reads(run, llama, prompts, tmp_path):
    out = tmp_path / "out.jsonl"
    assert run("regenerate", prompts, "--target", llama, "--out", out, "--max-new-tokens", 4)[0] == 0
    rows = [json.loads(line)["messages"] for line in run("inspect", out, "--jsonl")[1].split("\n")[:-1]]
    assert [messages[0]["content"] for messages in rows] == [row["prompt"] for row in tiny.questions(30)]


def test_on_a_terminal_draft_tokens_are_coloured_and_model_text_stays_text(run, llama, monkeypatch):
    chunks = [Chunk("a", "drafter"), Chunk("b", "lookup"), Chunk("[red]\x1b[2J", "target")]
    monkeypatch.setattr(Decoder, "stream", lambda *_, **__: chunks)
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    assert run("generate", "ngram", "x", "--target", llama)[1] == "\x1b[32ma\x1b[0m\x1b[36mb\x1b[0m[red]\\x1b[2J"


def test_each_mistake_gets_status_2_and_one_message_and_nothing_is_written(run, llama, medusa, tmp_path):
    out, other = tmp_path / "out", tiny.build(tmp_path / "other", hidden_size=16)
    long = tiny.write_rows(tmp_path / "long.jsonl", [{"prompt": "a"}, {"prompt": "x" * 300}])
    mistakes = {
        "Could not load the model": ["train", "--target", tmp_path / "no" / "such", "--out", out],
        "Did you mean 'epochs'": ["train", "--target", llama, "--set", "train.epoch=1", "--out", out],
        "Did you mean 'quickstart'": ["train", "quikstart"],
        "holds another run": ["train", "--target", llama, "--out", medusa],
        "Shorten the prompt": ["generate", medusa, "x" * 300],
        "long.jsonl, line 2: The prompt has": ["eval", medusa, "--data", long],
        "hidden_size 16 instead of 32": ["eval", medusa, "--target", other],
        "Name one with --target": ["generate", "ngram", "x"],
        "top_p": ["generate", medusa, "x", "--top-p", 2],
    }
    for expected, arguments in mistakes.items():
        status, printed, log = run(*arguments)
        errors = [line for line in log.splitlines() if not line.startswith("Loading")]
        assert (status, printed, len(errors)) == (2, "", 1), log
        assert expected in errors[0]
    assert not out.exists()
