"""Rows that a run or an evaluation cannot use are counted wherever its figures are shown."""

import json

import pytest

from draftsmith import evaluate_drafter, sweep_drafters, train_drafter
from draftsmith.report.verdict import remarks
from tests import tiny

UNEMBEDDED = "a token that the target has no embedding for"
ANSWERED = [row | {"response": "Yes."} for row in tiny.questions(20)]
BLANK = [{"prompt": ""}] * 3
PADDING = [{"prompt": f"{index} [PAD]", "response": "Yes."} for index in range(30)]
LONG = [{"prompt": f"{index} {'x' * 80}", "response": "Yes."} for index in range(50)]


@pytest.fixture(scope="module")
def padless(tmp_path_factory):
    """Its tokenizer has a token more than its embedding."""
    tokenizer = tiny.byte_tokenizer()
    tokenizer.add_special_tokens({"pad_token": "[PAD]"})
    return tiny.build(tmp_path_factory.mktemp("padless"), tokenizer=tokenizer)


def counted(results):
    return {
        stage: (found["rows"], found["of"], {each["reason"]: each["rows"] for each in found["reasons"]})
        for stage, found in results["skipped"].items()
    }


@pytest.mark.parametrize(
    ("answers", "too_long"),
    [("target", "prompt of 64 tokens or more"), ("dataset", "no answer within data.max_length")],
)
def test_a_run_tells_what_it_skipped_even_when_it_is_resumed(answers, too_long, padless, tmp_path):
    rows = tiny.write_rows(tmp_path / "rows.jsonl", ANSWERED + BLANK + PADDING + LONG)
    keys = {"data__sources": rows, "data__rows": None, "data__answers": answers, "train__steps": 1}
    recipe, file = tiny.recipe(padless, tmp_path / "run", **keys), tmp_path / "run" / "results.json"
    train_drafter(recipe)
    file.unlink()

    said = "\n".join(remarks(train_drafter(recipe)))

    found = counted(json.loads(file.read_text()))
    assert found["training"] == (80, 96, {too_long: 50, UNEMBEDDED: 30})
    assert found["reading"][:2] == (3, 103)
    assert "Skipped 80 of the 96 rows taken for training" in said
    assert "It trained on 16 of about 96 rows of your data" in said
    assert "traffic like it" not in said
    assert "Skipped 80 of the 96 rows" in (tmp_path / "run" / "report.html").read_text()


def test_an_evaluation_tells_what_it_skipped(padless, tmp_path):
    rows = tiny.write_rows(tmp_path / "rows.jsonl", ANSWERED[:2] + BLANK + PADDING[:1])
    results = evaluate_drafter("ngram", target=padless, data=rows, max_new_tokens=4, acceptance_only=True)
    found = counted(results.to_dict())
    assert (results.prompts, found["reading"][:2], found["measuring"]) == (2, (3, 6), (1, 3, {UNEMBEDDED: 1}))
    assert f"Skipped 1 of the 3 rows taken for measuring ({UNEMBEDDED}: 1)." in remarks(results)


def test_a_sweep_tells_what_it_skipped(padless, tmp_path):
    rows = tiny.write_rows(tmp_path / "rows.jsonl", ANSWERED[:2] + BLANK + PADDING[:1])
    settings = {"tree_size": [2, 3], "max_new_tokens": 4, "acceptance_only": True}
    sweep_drafters("ngram", target=padless, data=rows, out=tmp_path / "out", **settings)
    found = counted(json.loads((tmp_path / "out" / "sweep.json").read_text())["results"][0])
    assert (found["reading"][:2], found["measuring"]) == ((3, 6), (1, 3, {UNEMBEDDED: 1}))
    assert (tmp_path / "out" / "report.html").read_text().count("Skipped 1 of the 3 rows taken for measuring") == 1


def test_regenerating_names_the_row_and_goes_on(padless, run, tmp_path):
    rows, out = tiny.write_rows(tmp_path / "rows.jsonl", ANSWERED[:2] + PADDING[:1]), tmp_path / "out.jsonl"
    status, _, log = run("regenerate", rows, "--target", padless, "--out", out, "--max-new-tokens", 2)
    assert (status, len(out.read_text().splitlines())) == (0, 2)
    assert f"line 3: {UNEMBEDDED}" in log


def test_self_written_prompts_are_not_counted_among_the_rows_taken(padless, tmp_path):
    rows = tiny.write_rows(tmp_path / "rows.jsonl", ANSWERED[:10] + PADDING[:4])
    keys = {"data__sources": rows, "data__rows": 30, "data__self_written": 0.2, "train__steps": 1}
    results = train_drafter(tiny.recipe(padless, tmp_path / "run", **keys))
    assert counted(results.to_dict()) == {"training": (4, 12, {UNEMBEDDED: 4})}  # two are held out
