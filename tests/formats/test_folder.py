import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from draftsmith import Decoder, DraftsmithError
from tests import tiny


@pytest.fixture
def folder(medusa, tmp_path):
    return shutil.copytree(medusa, tmp_path / "drafter")


def test_the_folder_records_its_version_and_target_and_stores_nothing_of_the_targets(medusa, target):
    config = json.loads((medusa / "config.json").read_text())
    assert (config["format_version"], config["method"], config["taps"]) == (1, "medusa", [])
    assert config["target"]["fingerprint"] == target.identity.fingerprint
    blocks = {f"heads.{k}.{j}.linear.{part}" for k in range(4) for j in range(2) for part in ("weight", "bias")}
    assert load_file(medusa / "model.safetensors").keys() == blocks | {"vocabulary"}


@pytest.mark.parametrize(
    ("settings", "difference"),
    [
        ({"hidden_size": 16}, "hidden_size 16 instead of 32"),
        ({"tokenizer": tiny.byte_tokenizer(extra=["ab"])}, "another tokenizer"),
    ],
)
def test_an_incompatible_target_is_refused(settings, difference, medusa, tmp_path):
    with pytest.raises(DraftsmithError, match=difference):
        Decoder.from_pretrained(tiny.build(tmp_path, **settings), medusa)


def test_a_fine_tune_of_the_target_runs_with_a_warning(medusa, near_copy, capsys):
    prompt = tiny.random_tokens(5)
    result = Decoder.from_pretrained(near_copy, medusa).generate(prompt, max_new_tokens=10)
    assert result.token_ids == tiny.greedy(tiny.stock(near_copy), prompt, 10)
    assert "other weights" in capsys.readouterr().err


@pytest.mark.parametrize(
    "change",
    [
        {"heads.0.0.linear.bias": None},
        {"extra": torch.zeros(1)},
        {"heads.0.0.linear.bias": torch.zeros(3)},
        {"vocabulary": None},
        {"vocabulary": torch.tensor([1, 10**6])},
    ],
)
def test_loading_is_strict(change, folder):
    tensors = load_file(folder / "model.safetensors") | change
    save_file({name: each.clone() for name, each in tensors.items() if each is not None}, folder / "changed")
    (folder / "changed").replace(folder / "model.safetensors")
    with pytest.raises(DraftsmithError, match=next(iter(change))):
        Decoder.from_pretrained(drafter=folder)


def test_a_later_format_is_refused(folder):
    (folder / "config.json").write_text(json.dumps({"format_version": 2, "draftsmith_version": "9"}))
    with pytest.raises(DraftsmithError, match=r"format version 2.*upgrade"):
        Decoder.from_pretrained(drafter=folder)
