import ast
import errno
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from datasets import Dataset
from typer.main import get_command

import draftsmith
from draftsmith import DraftsmithError, estimate_speedup, evaluate_drafter, sweep_drafters
from draftsmith.cli import app
from draftsmith.options import Loading, PairConfig, Sampling, Speculation
from draftsmith.options.server import ServerSettings
from tests import tiny


def test_type_checkers_are_shown_the_names_that_run():
    imports = [node for node in ast.walk(ast.parse(Path(draftsmith.__file__).read_text())) if hasattr(node, "module")]
    shown = {alias.name: node.module for node in imports for alias in node.names}
    assert {name: shown[name] for name in draftsmith.__all__} == {
        name: getattr(draftsmith, name).__module__ for name in draftsmith.__all__
    }
    assert Path(draftsmith.__file__).with_name("py.typed").is_file()


def test_the_version_is_printed(run):
    assert run("--version")[:2] == (0, f"draftsmith {draftsmith.__version__}\n")


def test_every_option_is_a_flag_of_the_server():
    flags = {each.name for each in get_command(app).commands["serve"].params}
    schemas = Loading, Speculation, PairConfig, Sampling, ServerSettings
    of_a_request = {"logprobs", "logit_bias", "suppress_tokens"}
    assert {key for schema in schemas for key in schema.model_fields} - flags == of_a_request


def test_a_misspelt_keyword_is_looked_for_among_all_the_options():
    with pytest.raises(DraftsmithError, match="Did you mean 'tree_size'"):
        evaluate_drafter("ngram", tree_sise=4)


def test_an_estimate_is_leviathans_formula():
    estimate = estimate_speedup(acceptance=0.7, cost_ratio=0.1)
    expected = {length: (1 - 0.7 ** (length + 1)) / 0.3 / (0.1 * length + 1) for length in estimate.speedups}
    assert estimate.speedups == pytest.approx(expected)
    assert estimate.best_length == max(expected, key=expected.get) == 4


def test_a_sweep_from_python_is_resumed_by_the_command(run, medusa, prompts, tmp_path):
    dataset, out = Dataset.from_list(tiny.questions(30)), tmp_path / "sweep"
    settings = {"limit": 2, "acceptance_only": True, "max_new_tokens": 8, "stop": ("zz",)}
    (first,) = sweep_drafters(medusa, data=dataset, out=out, num_speculative_tokens=1, **settings).results
    flags = "--limit", 2, "--acceptance-only", "--max-new-tokens", 8, "--stop", "zz", "--num-speculative-tokens", "1,2"
    assert run("sweep", medusa, "--data", prompts, "--out", out, *flags)[0] == 0
    kept, added = json.loads((out / "sweep.json").read_text())["results"]
    assert (kept["seconds"], added["num_speculative_tokens"]) == (first["seconds"], 2)


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (("train", "--minutes", "1e308"), "minutes"),
        (("train", "--set", "train.epochs=1e9"), "train.epochs"),
        (("train", "--set", "drafter.head_dim=2"), "head_dim"),
        (("train", "--set", "data.batch_size=100000000"), "data.batch_size"),
        (("train", "--set", "train.batch_tokens=100000000"), "train.batch_tokens"),
        (("train", "--out", ""), "--out is empty"),
        (("eval", "ngram", "--out", ""), "--out is empty"),
        (("eval", "ngram", "--batch-size", 10**8), "batch size"),
        (("sweep", "ngram", "--data", "x", "--out", ""), "--out is empty"),
        (("sweep", "ngram", "--data", "x", "--out", "y", "--batch-size", 10**8), "batch_size"),
        (("regenerate", "x", "--out", " "), "--out is empty"),
    ],
)
def test_an_absurd_value_is_refused_before_any_model_is_looked_for(run, arguments, named, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    status, _, log = run(*arguments, "--target", tmp_path / "missing")
    assert status == 2 and named in log
    assert not list(tmp_path.iterdir())


def test_an_evaluation_that_met_a_full_disk_can_be_run_again(medusa, tmp_path, monkeypatch):
    write = Path.write_text

    def full_at_the_results(path, text, **options):
        if text.startswith("{"):
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(path, text, **options)

    with monkeypatch.context() as patch, pytest.raises(DraftsmithError, match="run the same command again"):
        patch.setattr(Path, "write_text", full_at_the_results)
        evaluate_drafter(medusa, out=tmp_path / "out")
    assert evaluate_drafter(medusa, out=tmp_path / "out") == draftsmith.Evaluation.load(tmp_path / "out")


@pytest.mark.slow
def test_a_killed_export_leaves_nothing_behind(medusa, tmp_path):
    script = (
        "import os, sys; from draftsmith.pipeline import export; "
        "export._check = lambda folder, *_: print(len(os.listdir(folder)), flush=True) or os.kill(os.getpid(), 9); "
        "export.export_drafter(sys.argv[1], out=sys.argv[2])"
    )
    killed = subprocess.run([sys.executable, "-c", script, medusa, tmp_path / "exports" / "out"], capture_output=True)
    assert killed.returncode == -9 and int(killed.stdout) > 1
    assert not list((tmp_path / "exports").iterdir())  # the output's pipes stay open until the tidying is done


def test_a_stored_recipe_beyond_the_limits_still_exports(medusa, tmp_path):
    run = shutil.copytree(medusa, tmp_path / "run")
    stored = yaml.safe_load((run / "recipe.yaml").read_text())
    stored["train"]["epochs"] = 10**6
    (run / "recipe.yaml").write_text(yaml.safe_dump(stored))
    assert "epochs: 1000000" in (draftsmith.export_drafter(run, out=tmp_path / "out").folder / "README.md").read_text()
