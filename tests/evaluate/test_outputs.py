"""Prompts and answers stay text wherever results are shown."""

import base64
import csv
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest

from draftsmith import Decoder, evaluate_drafter
from draftsmith.report.spreadsheet import write_csv
from tests import tiny

HOSTILE = ["<script>alert(1)</script>", "=cmd|' /c calc'!A0", "\x1b[2J[red]$x^{"]


class Page(HTMLParser):
    def __init__(self, file):
        super().__init__()
        self.tags, self.text = [], []
        self.feed(file.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, text):
        self.text.append(text)


def rows_of(file):
    with file.open(encoding="utf-8-sig", newline="") as lines:
        return list(csv.DictReader(lines))


def test_the_report_is_one_file_that_opens_with_the_verdict_and_shows_hostile_text_as_text(run, medusa, tmp_path):
    data = tiny.write_rows(tmp_path / "rows.jsonl", [{"prompt": text, "category": text} for text in HOSTILE])
    status, printed, _ = run("eval", medusa, "--data", data, "--out", tmp_path / "out")

    assert status == 0 and "\x1b" not in printed and "\\x1b[2J[red]$x^{" in printed
    page = Page(tmp_path / "out" / "report.html")
    names = [tag for tag, _ in page.tags]
    assert names[names.index("body") + 1] == "h1" and not {"script", "link", "iframe"} & set(names)
    assert HOSTILE[0] in page.text and "Validation acceptance during training" in page.text
    pictures = [
        attributes["src"].removeprefix("data:image/svg+xml;base64,") for tag, attributes in page.tags if tag == "img"
    ]
    drawn = [element for picture in pictures for element in ElementTree.fromstring(base64.b64decode(picture)).iter()]
    assert len(pictures) == 6 and HOSTILE[0] in [element.text for element in drawn]
    assert {row["prompt"] for row in rows_of(tmp_path / "out" / "ab-test.csv")} >= {HOSTILE[0], f"'{HOSTILE[1]}"}


def test_a_sample_answer_is_whole_and_coloured_by_its_proposer(llama, tmp_path):
    data = tiny.write_rows(tmp_path / "rows.jsonl", [{"prompt": "x"}])
    (sample,) = evaluate_drafter(llama, target=llama, data=data, max_new_tokens=20, num_speculative_tokens=3).samples
    chunks = list(Decoder.from_pretrained(llama, llama, num_speculative_tokens=3).stream("x", max_new_tokens=20))
    by_character = [(character, source) for text, source in sample["answer"] for character in text]
    assert by_character == [(character, chunk.source) for chunk in chunks for character in chunk.text]


def test_the_key_of_the_blind_test_says_which_answer_is_which(llama, near_copy, prompts, tmp_path):
    settings = {"temperature": 1.0, "max_new_tokens": 6, "seed": 0}
    evaluate_drafter(
        near_copy, target=llama, data=prompts, num_speculative_tokens=2, batch_size=30, out=tmp_path / "out", **settings
    )
    questions = [row["prompt"] for row in tiny.questions(30)]
    plain = Decoder.from_pretrained(llama).generate_batch(questions, **settings)
    write_csv(
        tmp_path / "plain.csv", [{"text": result.text, "prompt": q} for result, q in zip(plain, questions, strict=True)]
    )
    expected = {row["prompt"].strip(): row["text"] for row in rows_of(tmp_path / "plain.csv")}

    pairs, keys = rows_of(tmp_path / "out" / "ab-test.csv"), rows_of(tmp_path / "out" / "ab-key.csv")
    sides = ["A" if key["A"] == "plain" else "B" for key in keys]
    assert {pair["prompt"].strip(): pair[side] for pair, side in zip(pairs, sides, strict=True)} == expected
    assert set(sides) == {"A", "B"} and [pair["prompt"] for pair in pairs] != questions


@pytest.mark.slow
def test_figures_go_to_weights_and_biases_when_asked_and_prompts_do_not(llama, tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    data = tiny.write_rows(tmp_path / "rows.jsonl", [{"prompt": "a secret question"}])
    evaluate_drafter("ngram", target=llama, data=data, max_new_tokens=4, out=tmp_path / "out", wandb=True)
    (log,) = (tmp_path / "out").glob("wandb/offline-run-*/*.wandb")
    assert b"mean_accepted_length" in log.read_bytes() and b"secret" not in log.read_bytes()
