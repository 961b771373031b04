"""A timed run with the second release's defaults, at step 12 of 16 and finished. Its files are never written again."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from draftsmith import Evaluation, train_drafter
from draftsmith.distill.generator import DataGenerator
from draftsmith.pipeline.planning.budget import TimeBudget
from draftsmith.pipeline.run import longer
from draftsmith.pipeline.run import phases as run
from draftsmith.report.verdict import remarks
from draftsmith.train.recipe_file import read_recipe
from tests import tiny

FOLDER, VERSION_1 = Path(__file__).with_name("version-2"), Path(__file__).with_name("version-1")
WEIGHTS, FINISHED_WEIGHTS = Path("run/model.safetensors"), FOLDER / "finished" / "model.safetensors"


@pytest.fixture(autouse=True)
def copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FOLDER, tmp_path / "copy"))
    shutil.copytree(VERSION_1 / "target", "target")


def test_it_resumes_on_its_own_corpus_and_cache_and_ends_as_that_release_did(monkeypatch, capsys):
    Path("interrupted").rename("run")
    monkeypatch.setattr(DataGenerator, "answer", lambda *_, **__: pytest.fail("the corpus was written again"))
    monkeypatch.setattr(run, "_measure", lambda *_: None)
    train_drafter("recipe.yaml")

    assert "Resuming at step 12 of 16" in (log := capsys.readouterr().err) and "damaged" not in log
    assert len(list(Path("cache").rglob("*.bin"))) == 1  # hidden states that were computed again would be a second file
    rates = [
        [line["learning_rate"] for line in tiny.metrics(folder) if "learning_rate" in line]
        for folder in (Path("run"), FOLDER / "finished")
    ]
    assert rates[0] == pytest.approx(rates[1])
    torch.testing.assert_close(load_file(WEIGHTS), load_file(FINISHED_WEIGHTS), atol=1e-4, rtol=0)


def test_a_finished_one_is_left_as_it_is():
    Path("finished").rename("run")
    assert train_drafter("recipe.yaml") == Evaluation.load(FOLDER / "finished")
    assert WEIGHTS.read_bytes() == FINISHED_WEIGHTS.read_bytes()


@pytest.mark.parametrize(("results", "better"), [("finished", True), ("finished", False), (VERSION_1, False)])
def test_a_finished_one_takes_more_minutes_whichever_release_measured_it(results, better, monkeypatch):
    shutil.copytree("finished", "run")
    shutil.copy(Path(results, "results.json"), "run")
    monkeypatch.setattr(TimeBudget, "has_enough", lambda *_, **__: True)  # or writing would go on for real minutes
    compare = longer._compare
    monkeypatch.setattr(
        longer, "_compare", lambda *given: (found := compare(*given)) | {"after": found["before"] + better}
    )
    keys = read_recipe("recipe.yaml") | {"minutes": 10}
    evaluation = train_drafter(keys)

    assert any("from 5 to 10 minutes" in remark for remark in remarks(evaluation))
    assert (WEIGHTS.read_bytes() != FINISHED_WEIGHTS.read_bytes()) == better
    assert train_drafter(keys) == evaluation == Evaluation.load("run")
