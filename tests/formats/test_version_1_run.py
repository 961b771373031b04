"""A run that the first release left at step 3 of 6, with its cache. Like the drafters, it is never written again."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from draftsmith import DraftsmithError, Recipe, train_drafter
from draftsmith.data.rows import Example
from draftsmith.decode.engine import Engine
from draftsmith.distill.store import Store
from draftsmith.distill.teacher import LocalTeacher
from draftsmith.legacy import run_version_1 as version_1
from draftsmith.models.loading.target import load_target
from draftsmith.models.model import CausalLM
from draftsmith.pipeline.run import phases as run
from draftsmith.train.batches.corpus import Corpus
from tests import tiny

FOLDER = Path(__file__).with_name("version-1")
LINES = Path("run/corpus/training.jsonl")


@pytest.fixture(autouse=True)
def copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FOLDER / "interrupted", tmp_path / "copy"))
    shutil.copytree(FOLDER / "target", "target")


@pytest.fixture
def unmeasured(monkeypatch):
    monkeypatch.setattr(run, "_measure", lambda *_: None)


def train(**overrides):
    return train_drafter(Recipe.load("recipe.yaml", overrides))


def examples():
    return [Example.from_json(json.loads(line)) for line in LINES.read_text().splitlines()]


def assert_ends_as_that_release_would_have():
    torch.testing.assert_close(load_file("run/model.safetensors"), load_file("finished.safetensors"), atol=1e-4, rtol=0)


def test_it_resumes_on_its_own_examples_and_cached_features_and_finishes(monkeypatch, capsys):
    before, features = examples(), CausalLM.features
    monkeypatch.setattr(
        CausalLM, "features", lambda lm, some, taps: pytest.fail("not cached") if some else features(lm, some, taps)
    )
    evaluation = train()
    assert_ends_as_that_release_would_have()
    assert list(Corpus(Path("run/corpus")).training) == before
    assert "Resuming at step 3 of 6" in (log := capsys.readouterr().err) and "damaged" not in log

    monkeypatch.setattr(version_1, "data_digest", lambda _: pytest.fail("the data was parsed again"))
    assert train() == evaluation


def test_a_new_run_takes_its_answers_from_the_old_cache(unmeasured, monkeypatch):
    asked, add = [], Engine.add
    monkeypatch.setattr(Engine, "add", lambda engine, request: asked.append(request.prompt) or add(engine, request))
    train(out="new")
    decode = tiny.byte_tokenizer().decode
    # A later turn now follows the tokens of the answer before it, and then followed that answer's text.
    assert all(decode(prompt).count("<|im_start|>user") == 2 for prompt in asked) and len(asked) <= 1
    assert len(set(Corpus(Path("new/corpus")).training) & set(examples())) >= 7


def test_changed_data_is_still_another_run():
    rows = Path("rows.jsonl")
    rows.write_text(rows.read_text().replace("?", "!", 1))
    with pytest.raises(DraftsmithError, match="differs in the data's content"):
        train()


@pytest.mark.parametrize(
    ("cut", "message"),
    [
        (lambda text: "", "is empty"),
        (lambda text: text[: len(text) // 2], "is cut off or damaged at line"),
        (lambda text: "".join(text.splitlines(keepends=True)[:4]), "has 4 examples"),
    ],
)
def test_an_empty_or_halved_corpus_is_refused_and_without_a_checkpoint_is_rebuilt(cut, message, unmeasured, capsys):
    LINES.write_text(left := cut(LINES.read_text()))
    with pytest.raises(DraftsmithError, match=f"training.jsonl {message}.*Restore"):
        train()
    assert LINES.read_text() == left

    shutil.rmtree("run/checkpoints")
    Path("run/metrics.jsonl").unlink()
    train()
    assert message in capsys.readouterr().err
    assert len(Corpus(Path("run/corpus")).training) == 8


def test_zeroed_features_are_computed_again(capsys):
    store = Store(LocalTeacher(load_target("target")), "cache")
    expected = store.features(examples(), ()).hidden.clone()
    for file in Path("cache").rglob("*.safetensors"):
        save_file({"states": torch.zeros_like(load_file(file)["states"])}, file)
    torch.testing.assert_close(store.features(examples(), ()).hidden, expected, atol=1e-4, rtol=1e-4)
    assert "is damaged" in capsys.readouterr().err
