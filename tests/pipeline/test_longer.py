"""The same command with more minutes, and the forecast of what those bring."""

import json

import pytest
import torch

from draftsmith import DraftsmithError, Evaluation, Recipe, train_drafter
from draftsmith.pipeline.planning.budget import TimeBudget
from draftsmith.pipeline.run import longer
from draftsmith.pipeline.run.folder import RunFolder
from draftsmith.report.verdict import remarks
from draftsmith.train.batches.corpus import Corpus
from draftsmith.train.tracking.curve import growth, is_on_curve
from tests import tiny
from tests.formats.drafts import drafted_logits


@pytest.fixture
def command(llama, prompts, tmp_path, monkeypatch):
    """Writing takes about a row for each minute that the run has had, whatever the clock says."""

    def train(minutes, **keys):
        monkeypatch.setattr(TimeBudget, "has_enough", lambda _, tokens, *__: tokens > 30 * minutes)
        data = {"data__sources": prompts, "data__rows": None, "data__batch_size": 1} | keys
        return train_drafter(tiny.recipe(llama, tmp_path / "run", minutes=minutes, **data))

    return train


def deciding(monkeypatch, gain):
    compare = longer._compare
    monkeypatch.setattr(
        longer, "_compare", lambda *given: (found := compare(*given)) | {"after": found["before"] + gain}
    )


def test_more_minutes_write_more_data_and_a_better_drafter_takes_over(command, target, tmp_path, monkeypatch):
    run, first = tmp_path / "run", command(5)
    before, held_out = drafted_logits(run, target), (run / "heldout.jsonl").read_text()
    deciding(monkeypatch, 0.1)
    second = command(10)

    assert second.training["rows"] == len(Corpus(run / "corpus").training) > first.training["rows"]
    assert (run / "heldout.jsonl").read_text() == held_out and not (run / "continuation").exists()
    assert not torch.equal(after := drafted_logits(run, target), before)
    assert torch.equal(drafted_logits(run / "earlier" / "5-minutes", target), before)
    assert any("from 5 to 10 minutes" in each and "replaces" in each for each in remarks(second))
    assert command(10) == second == Evaluation.load(run)

    (run / "model.safetensors").unlink()
    command(10)
    train_drafter(Recipe.load(run / "recipe.yaml", {"out": str(tmp_path / "again")}))
    assert all(torch.equal(drafted_logits(each, target), after) for each in (run, tmp_path / "again"))
    assert command(15).training["continued"]["minutes"] == [10, 15]


def test_the_earlier_drafter_stays_unless_the_new_one_is_better(command, target, tmp_path, monkeypatch):
    first, before = command(5), drafted_logits(tmp_path / "run", target)
    deciding(monkeypatch, 0)
    second = command(10)
    assert torch.equal(drafted_logits(tmp_path / "run", target), before)
    assert second.mean_accepted_length == first.mean_accepted_length and not second.training["continued"]["replaced"]
    assert command(10) == second


def test_a_kill_while_it_takes_over_loses_nothing(command, target, tmp_path, monkeypatch):
    command(5)
    deciding(monkeypatch, 0.1)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(RunFolder, "extend", lambda *_: 1 / 0)
        command(10)
    trained = drafted_logits(tmp_path / "run" / "continuation", target)
    assert command(10).training["continued"]["replaced"]
    assert torch.equal(drafted_logits(tmp_path / "run", target), trained)


def test_fewer_minutes_or_other_data_are_another_run(command, tmp_path):
    data = tiny.write_rows(tmp_path / "rows.jsonl", tiny.questions(30))
    command(5, data__sources=data)
    with pytest.raises(DraftsmithError, match="differs in minutes"):
        command(4, data__sources=data)
    tiny.write_rows(tmp_path / "rows.jsonl", tiny.questions(31))
    with pytest.raises(DraftsmithError, match="the data's content"):
        command(10, data__sources=data)


def test_the_forecast_follows_the_slope_before_the_rate_falls(tmp_path):
    assert [step for step in range(1001) if is_on_curve(step, 1000)] == [64, 128, 256, 512]
    accepted = {0: 0.0, 64: 0.3, 128: 0.35, 256: 0.4, 512: 0.45, 900: 0.1, 1000: 0.6}
    lines = [
        {"step": step, f"{section}/acceptance_1": share, f"{section}/acceptance_2": 0.0}
        for step, share in accepted.items()
        for section in ["curve" if is_on_curve(step, 1000) else "validation"]
    ]
    (file := tmp_path / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    assert growth(file) == pytest.approx(0.05 / 0.6)


def test_a_run_says_what_it_used_and_what_twice_the_time_would_bring(llama, prompts, tmp_path):
    results = train_drafter(tiny.recipe(llama, tmp_path / "run", data__sources=prompts, train__steps=30))
    said = " ".join(remarks(results))
    assert "12 of about 26 rows" in said and "traffic like it alone" in said and "twice the time" in said
    assert results.training["epochs"] == pytest.approx(30 * 128 / results.training["tokens"], rel=0.25)


@pytest.mark.parametrize("accepted", [(0.5, 0.48, 0.47), (0.5, 0.501, 0.502)])
def test_a_curve_that_shows_no_rise_gives_no_forecast_instead_of_one_of_no_gain(accepted, tmp_path):
    points = zip((8, 16, 32, 60), (*accepted, 0.55), strict=True)
    lines = ({"step": step, "validation/acceptance_1": share, "validation/acceptance_2": 0} for step, share in points)
    (file := tmp_path / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    assert growth(file) is None


def test_the_forecast_leaves_out_the_plateau_of_repeated_data(tmp_path):
    assert [step for step in range(1001) if is_on_curve(step, 1000, fresh=130)] == [16, 32, 64, 128]
    points = {32: 0.3, 64: 0.35, 128: 0.4, 300: 0.4, 600: 0.39, 1000: 0.5}.items()
    lines = ({"step": step, "validation/acceptance_1": share, "validation/acceptance_2": 0} for step, share in points)
    (file := tmp_path / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    assert growth(file, fresh=130) == pytest.approx(0.05 / 0.5)
