import os
import sys

import pytest

os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
# The tests run on the CPU whatever the machine has, and Triton's kernels under its interpreter. `make test-gpu` names
# another device.
if os.environ.get("DRAFTSMITH_TEST_DEVICE", "cpu") == "cpu":
    os.environ.update(CUDA_VISIBLE_DEVICES="", TRITON_INTERPRET="1")

import torch

from draftsmith import train_drafter
from draftsmith.cli import main
from draftsmith.models.loading.target import load_target
from draftsmith.options.loading import Loading
from tests import tiny


@pytest.fixture(autouse=True, scope="session")
def float32_by_default():
    """On a GPU too, since only there can output equal transformers' token for token."""
    chosen = Loading.torch_dtype
    with pytest.MonkeyPatch.context() as patch:
        if tiny.DEVICE != "cpu":
            assert torch.cuda.is_available(), "make test-gpu needs a CUDA device"
            patch.setattr(Loading, "torch_dtype", lambda self: torch.float32 if self.dtype == "auto" else chosen(self))
        yield


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("DRAFTSMITH_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def run(monkeypatch, capsys):
    """Runs a command, and returns its status, its output and its log."""

    def command(*arguments):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["draftsmith", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code, *capsys.readouterr()

    return command


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return tiny.build(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def near_copy(tmp_path_factory):
    return tiny.build(tmp_path_factory.mktemp("near-copy"), noise=0.015)


@pytest.fixture(scope="session")
def target(llama):
    return load_target(llama)


@pytest.fixture(scope="session")
def terse(tmp_path_factory):
    return load_target(tiny.terse(tmp_path_factory.mktemp("terse"), max_position_embeddings=1024))


@pytest.fixture(scope="session")
def prompts(tmp_path_factory):
    return tiny.write_rows(tmp_path_factory.mktemp("data") / "prompts.jsonl", tiny.questions(30))


@pytest.fixture(scope="session")
def medusa(llama, prompts, tmp_path_factory):
    """A finished run, whose heads know their training answers by heart."""
    folder = tmp_path_factory.mktemp("medusa")
    settings = {"train__steps": 150, "train__learning_rate": 0.02, "train__loss": "ce", "drafter__num_layers": 2}
    data = {"data__sources": prompts, "data__rows": 3, "data__cache_dir": str(folder / "cache")}
    train_drafter(tiny.recipe(llama, folder / "run", **settings, **data))
    return folder / "run"
