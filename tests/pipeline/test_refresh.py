"""Refreshing a drafter in service."""

import json
import shutil

import pytest

from draftsmith import DraftsmithError, export_drafter, refresh_drafter, train_drafter
from draftsmith.files import exclusive
from draftsmith.pipeline.refresh import refreshing
from tests import tiny
from tests.data.test_selection import NOON, request

LEARNS = {
    "train.steps": 40,
    "train.learning_rate": 0.02,
    "train.batch_tokens": 512,
    "data.max_length": 64,
    "data.validation_prompts": 2,
}
UNLEARNS = LEARNS | {"train.steps": 3, "train.learning_rate": 1.0, "train.warmup_steps": 0}


def predictable(folder, noise=0.0):
    """A target whose next token depends mostly on the last one, which a head learns in a few steps."""
    return tiny.build(folder, noise=noise, initializer_range=0.02, eos_token_id=tiny.VOCABULARY, num_hidden_layers=8)


@pytest.fixture(scope="module")
def first(prompts, tmp_path_factory):
    """A head that has hardly been trained."""
    folder = tmp_path_factory.mktemp("first")
    keys = {"data__sources": prompts, "data__cache_dir": str(folder / "cache"), "drafter__prime": False}
    train_drafter(
        tiny.recipe(
            predictable(folder / "target"),
            folder / "run",
            method="eagle3",
            train__steps=1,
            data__max_new_tokens=16,
            **keys,
        )
    )
    return folder / "run"


def write_logs(folder, numbers, name="requests.jsonl"):
    folder.mkdir(exist_ok=True)
    tiny.write_rows(folder / name, [request(f"why {n}", timestamp=NOON + n) for n in numbers])
    return folder


@pytest.fixture(scope="module")
def refreshed(first, tmp_path_factory):
    folder = tmp_path_factory.mktemp("refreshed")
    logs = write_logs(folder / "logs", reversed(range(80)))
    return refresh_drafter(first, data=logs, minutes=30, out=folder / "out", recipe=LEARNS)


@pytest.fixture
def service(refreshed, tmp_path):
    """A copy, with its logs, that a test may change."""
    shutil.copytree(refreshed.current.parents[1], tmp_path / "copy", symlinks=True)
    return {"data": tmp_path / "copy" / "logs", "out": tmp_path / "copy" / "out", "minutes": 30}


def in_service(service):
    return int((service["out"] / "current").resolve().parent.name)


def test_a_better_drafter_is_promoted_with_its_export_and_the_old_one_stays(refreshed, first):
    out, generation = refreshed.current.parent, refreshed.generation
    assert refreshed.promoted and generation.on_newest["interval"][0] > 0 and generation.on_earlier["prompts"]
    assert refreshed.current.resolve() == out / "generations" / "0001" / "drafter"
    assert str(refreshed.current / "export") in generation.command
    assert (refreshed.current / "export" / "alerts.yml").is_file()
    kept = out / "generations" / "0000" / "drafter"
    assert (kept / "model.safetensors").read_bytes() == (first / "model.safetensors").read_bytes()
    assert (kept / "export" / "config.json").is_file() and "Generation 1 is in service" in (
        out / "report.html"
    ).read_text()


def test_the_newest_requests_are_held_out_and_earlier_data_is_mixed_in(refreshed):
    held_out = map(json.loads, (refreshed.current / "heldout.jsonl").read_text().splitlines())
    assert {row["messages"][0]["content"] for row in held_out} == {f"why {n}" for n in range(64, 80)}
    assert json.loads((refreshed.current / "results.json").read_text())["training"]["rows"] > 64


def test_with_nothing_new_no_model_is_loaded_even_after_a_rotation(service, monkeypatch):
    monkeypatch.setattr(refreshing, "run_recipe", None)
    (service["data"] / "requests.jsonl").rename(service["data"] / "requests.jsonl.1")
    (service["data"] / "requests.jsonl").touch()
    assert "nothing new" in refresh_drafter("gone", **service).message
    assert "nothing new" in refresh_drafter("gone", **service | {"data": f"{service['data']},since=1h"}).message
    write_logs(service["data"], range(100, 110))
    assert "10 new prompts" in refresh_drafter("gone", **service).message and in_service(service) == 1


def test_a_refresh_that_makes_it_worse_is_not_promoted_or_tried_again(service):
    write_logs(service["data"], range(100, 140), "later.jsonl")
    done = refresh_drafter("gone", **service, recipe=UNLEARNS)
    assert (done.promoted, done.generation.parent, done.generation.rows) == (False, 1, 40)
    assert done.generation.on_newest["difference"] < 0 and in_service(service) == 1
    assert "nothing new" in refresh_drafter("gone", **service, recipe=UNLEARNS).message


def test_after_a_rollback_it_starts_from_the_link_and_another_target_makes_all_traffic_new(service, tmp_path):
    near_copy = predictable(tmp_path / "fine-tuned", noise=0.001)
    (link := service["out"] / "current").unlink()
    link.symlink_to("generations/0000/drafter")
    assert "nothing new" in refresh_drafter("gone", **service).message
    done = refresh_drafter("gone", **service, target=near_copy, recipe=LEARNS)
    assert (done.generation.parent, done.generation.rows, in_service(service)) == (0, 80, 2)
    assert json.loads((link / "config.json").read_text())["target"]["id"] == near_copy


@pytest.mark.parametrize("stage", ["_judged", "export_drafter"])
def test_a_kill_leaves_the_old_drafter_in_service_and_the_same_command_finishes(stage, first, tmp_path, monkeypatch):
    service = {"data": write_logs(tmp_path / "logs", range(3)), "out": tmp_path / "out", "minutes": 30}
    refresh_drafter(export_drafter(first, out=tmp_path / "export").folder, **service)
    write_logs(tmp_path / "logs", range(60))
    keys = LEARNS | {"data.steer_prompts": False}
    with monkeypatch.context() as patch, pytest.raises(TypeError):
        patch.setattr(refreshing, stage, None)
        refresh_drafter("gone", **service, recipe=keys)
    weights = (tmp_path / "out" / "generations" / "0001" / "drafter" / "model.safetensors").stat()
    assert in_service(service) == 0
    (tmp_path / "logs" / "requests.jsonl").write_text("")
    refresh_drafter("gone", **service, recipe=keys)
    assert in_service(service) == 1 and (tmp_path / "out" / "current" / "export" / "config.json").is_file()
    assert (tmp_path / "out" / "current" / "model.safetensors").stat().st_mtime_ns == weights.st_mtime_ns


def test_a_second_refresh_and_a_foreign_folder_are_refused(service, first):
    with exclusive(service["out"] / ".lock", service["out"]), pytest.raises(DraftsmithError, match="Another process"):
        refresh_drafter(first, **service)
    with pytest.raises(DraftsmithError, match="no refresh wrote"):
        refresh_drafter(first, **service | {"out": first})


def test_the_first_drafter_s_own_target_may_be_gone(prompts, tmp_path):
    train_drafter(tiny.recipe(predictable(tmp_path / "old"), tmp_path / "run", method="eagle3", data__sources=prompts))
    (tmp_path / "old").rename(tmp_path / "new")
    service = {"data": write_logs(tmp_path / "logs", range(40)), "out": tmp_path / "out", "minutes": 30}
    done = refresh_drafter(tmp_path / "run", **service, target=tmp_path / "new", recipe=LEARNS)
    assert done.generation.on_newest["prompts"] and (done.current / "config.json").is_file()


def test_data_that_cannot_be_trained_on_is_not_kept_for_the_next_refresh(service):
    write_logs(service["data"], range(100, 140), "later.jsonl")
    for _ in "first", "second":
        with pytest.raises(DraftsmithError, match="distinct prompts that fit"):
            refresh_drafter("gone", **service, recipe={"data.max_length": 8})
    (service["data"] / "later.jsonl").unlink()
    assert "nothing new" in refresh_drafter("gone", **service, recipe={"data.max_length": 8}).message
