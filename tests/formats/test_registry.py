"""What is known of a method or an engine stays in its own file, and the rest asks a registry."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

import draftsmith
from draftsmith import DraftsmithError, Recipe
from draftsmith.formats import ENGINES, FORMATS
from draftsmith.heads import METHODS
from draftsmith.serve.speculative_config import with_speculative_config

PACKAGE = Path(draftsmith.__file__).parent


@pytest.mark.parametrize(
    ("name", "own", "most"),
    [("dspark", "heads/methods/dspark.py", 3), ("llama[-._ ]?(cpp|server)", "formats/engines/llama_cpp.py", 2)],
)
def test_few_files_beside_its_own_name_a_method_or_an_engine(name, own, most):
    naming = {
        file.relative_to(PACKAGE).as_posix()
        for file in PACKAGE.rglob("*.py")
        if re.search(name, file.read_text(encoding="utf-8"), re.IGNORECASE)
    }
    assert own in naming and len(naming - {own}) <= most, naming


@pytest.mark.parametrize(("command", "names"), [("train", [*METHODS, *ENGINES]), ("export", list(FORMATS))])
def test_a_command_s_help_lists_the_registry_without_importing_torch(command, names):
    arguments = [sys.executable, "-X", "importtime", "-m", "draftsmith", command, "--help"]
    shown = subprocess.run(arguments, capture_output=True, text=True)
    imported = {line.rpartition("|")[2].strip() for line in shown.stderr.splitlines()}
    assert "typer" in imported and "torch" not in imported
    assert [name for name in names if name not in shown.stdout] == []


def test_a_recipe_takes_only_registered_engines_and_formats():
    assert Recipe.load(None, {"target": "x", "engine": "sglang", "push": {"repo": "a/b", "format": "medusa"}}).engine
    with pytest.raises(DraftsmithError, match=r"unknown engine 'medusa'\. The engines are: vllm, sglang"):
        Recipe.load(None, {"target": "x", "engine": "medusa"})
    with pytest.raises(DraftsmithError, match=r"push\.format: Input should be 'draftsmith', .*, not 'onnx'"):
        Recipe.load(None, {"target": "x", "push": {"repo": "a/b", "format": "onnx"}})


def test_the_server_takes_vllm_s_names_for_the_methods():
    def drafter(**config):
        return with_speculative_config(json.dumps(config), None, {})[0]

    for method in "draft_model", "eagle", "eagle3", "medusa", "mtp", "dflash", "dspark":
        assert drafter(method=method, model="folder") == "folder"
    assert (drafter(method="mtp"), drafter(method="ngram")) == ("native-mtp", "ngram")
    with pytest.raises(DraftsmithError, match="not 'draft-model'"):
        drafter(method="draft-model", model="folder")
