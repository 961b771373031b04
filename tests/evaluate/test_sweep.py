import csv
import json
import shlex
import shutil

import pytest

from draftsmith import evaluate_drafter
from draftsmith.evaluate.grid import Sweep
from draftsmith.pipeline import sweep


@pytest.fixture
def command(medusa, near_copy, prompts, tmp_path):
    return [
        "sweep",
        medusa,
        near_copy,
        "--data",
        prompts,
        "--limit",
        2,
        "--max-new-tokens",
        9,
        "--out",
        tmp_path / "out",
    ]


def stored(folder):
    return json.loads((folder / "out" / "sweep.json").read_text())


@pytest.mark.parametrize("mode", [[], ["--acceptance-only"]])
@pytest.mark.exhaustive
def test_every_cell_has_the_counts_of_its_own_evaluation(mode, run, command, llama, prompts, tmp_path):
    status, printed, log = run(
        *command, "--num-speculative-tokens", "2,5", "--tree-size", 4, "--temperature", "0,0.7", *mode
    )

    assert status == 0 and "cannot draft 5 tokens ahead" in log
    results = stored(tmp_path)["results"]
    assert len(results) == 2 * 5
    for cell in results[::3]:
        settings = {key: cell[key] for key in ("num_speculative_tokens", "tree_size", "temperature")}
        alone = evaluate_drafter(cell["drafter"], target=llama, data=prompts, limit=2, max_new_tokens=9, **settings)
        assert (cell["rounds"], cell["drafted"], cell["accepted"]) == (alone.rounds, alone.drafted, alone.accepted)
        assert cell["predicted_speedup" if mode else "speedup"] > 0
    with (tmp_path / "out" / "sweep.csv").open(encoding="utf-8-sig") as file:
        assert [int(row["rounds"]) for row in csv.DictReader(file)] == [cell["rounds"] for cell in results]
    assert run("generate", *shlex.split(printed.splitlines()[-1]), "Hello")[0] == 0
    assert "Speedup: " in (tmp_path / "out" / "report.html").read_text()


def test_a_sweep_resumes_and_grows_but_does_not_mix_with_another(run, command, tmp_path, monkeypatch):
    measured, measure = [], sweep._Bench.measure

    def interrupted_once(self, cell, *rest):
        measured.append(cell)
        if len(measured) == 2:
            raise KeyboardInterrupt
        return measure(self, cell, *rest)

    monkeypatch.setattr(sweep._Bench, "measure", interrupted_once)
    assert run(*command, "--tree-size", 3)[0] != 0
    first = stored(tmp_path)["results"]
    assert run(*command, "--tree-size", "3,4")[0] == 0
    assert (len(first), len(measured), stored(tmp_path)["results"][:1]) == (1, 5, first)

    before = stored(tmp_path)
    status, _, log = run(*command, "--tree-size", 3, "--seed", 1)
    assert (status, "holds another sweep" in log, stored(tmp_path)) == (2, True, before)


def test_a_drafter_without_a_target_of_its_own_can_join_later(run, medusa, prompts, tmp_path):
    flags = ["--data", prompts, "--limit", 1, "--tree-size", 2, "--acceptance-only", "--out", tmp_path / "out"]
    assert [run("sweep", *drafters, *flags)[0] for drafters in ([medusa], [medusa, "ngram"])] == [0, 0]
    assert [cell["drafter"] for cell in stored(tmp_path)["results"]] == [str(medusa), "ngram"]


def test_the_fastest_setting_is_recommended_for_each_temperature_or_else_plain_decoding(tmp_path):
    def result(temperature, length, speedup):
        cell = {"temperature": temperature, "top_p": None, "batch_size": 1, "drafter": "my run", "tree_size": None}
        return cell | {
            "num_speculative_tokens": length,
            "speedup": speedup,
            "mean_accepted_length": 1 + length / 2,
            "predicted_speedup": None,
            "lookup": False,
            "target": "t",
        }

    results = [result(0.0, 1, 1.2), result(0.0, 2, 1.4), result(0.0, 3, 1.3), result(1.0, 1, 0.9)]
    assert [each["flags"] for each in Sweep(tmp_path, {"flags": {}}, results).recommended()] == [
        "'my run' --no-lookup --temperature 0.0 --batch-size 1 --num-speculative-tokens 2 --target t",
        "none --temperature 1.0 --batch-size 1 --target t",
    ]


def test_the_default_temperature_is_that_of_eval(run, medusa, prompts, tmp_path):
    config = json.loads(((warm := shutil.copytree(medusa, tmp_path / "warm")) / "config.json").read_text())
    (warm / "config.json").write_text(json.dumps(config | {"answers": {"temperature": 0.7, "max_new_tokens": 6}}))
    run(
        "sweep", warm, "--data", prompts, "--limit", 1, "--tree-size", 2, "--acceptance-only", "--out", tmp_path / "out"
    )
    evaluated = evaluate_drafter(warm, data=prompts, limit=1, acceptance_only=True)
    assert [cell["temperature"] for cell in stored(tmp_path)["results"]] == [evaluated.settings["temperature"]] == [0.7]


def test_a_sweep_goes_on_without_a_drafter_that_it_has_measured(run, medusa, prompts, tmp_path):
    flags = ["--data", prompts, "--limit", 1, "--tree-size", 2, "--acceptance-only", "--out", tmp_path / "out"]
    gone = shutil.copytree(medusa, tmp_path / "gone")
    assert run("sweep", gone, *flags)[0] == 0
    shutil.rmtree(gone)
    assert run("sweep", gone, medusa, *flags)[0] == 0
    assert [cell["drafter"] for cell in stored(tmp_path)["results"]] == [str(gone), str(medusa)]
