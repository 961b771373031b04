"""Training on logs that go on growing, and are rotated."""

import json

import pytest

from draftsmith import evaluate_drafter, train_drafter
from tests import tiny
from tests.data.test_selection import request


class Killed(Exception):
    pass


def logs(folder, first=0):
    settings = {"temperature": 0.7, "top_p": 0.8}
    rows = [request(f"{n}?", "ab"[n % 2], settings=settings) for n in range(first, first + 30)]
    return tiny.write_rows(folder / "requests.jsonl", rows)


def test_a_run_uses_the_logged_top_p_and_warns_of_several_models(llama, tmp_path, capsys):
    results = train_drafter(tiny.recipe(llama, tmp_path / "run", data__sources=logs(tmp_path)))
    assert "went to several models" in capsys.readouterr().err
    assert (
        results.settings["top_p"] == evaluate_drafter(tmp_path / "run", acceptance_only=True).settings["top_p"] == 0.8
    )


@pytest.mark.parametrize("change", ["replaced", "gone"])
def test_a_run_resumes_to_the_same_drafter_after_its_log_has_rotated(change, llama, tmp_path):
    def recipe(name):
        return tiny.recipe(
            llama, tmp_path / name, data__sources=str(tmp_path / "requests.jsonl"), train__validate_every=2
        )

    def kill(metrics):
        if metrics["step"] == 4:
            raise Killed

    logs(tmp_path)
    train_drafter(recipe("whole"))
    with pytest.raises(Killed):
        train_drafter(recipe("resumed"), callbacks=[kill])
    (tmp_path / "requests.jsonl").rename(tmp_path / "requests.jsonl.1")
    if change == "replaced":
        logs(tmp_path, first=100)
    for _ in "resumes", "is found finished":
        train_drafter(recipe("resumed"))
    for name in "model.safetensors", "heldout.jsonl":
        assert (tmp_path / "whole" / name).read_bytes() == (tmp_path / "resumed" / name).read_bytes()
    assert json.loads((tmp_path / "resumed" / "run.json").read_text())["logs"] == [str(tmp_path / "requests.jsonl")]
