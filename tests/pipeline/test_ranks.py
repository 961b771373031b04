"""Gloo ranks on the CPU."""

import json
import multiprocessing
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
import torch
import yaml
from safetensors.torch import load_file

from draftsmith import DraftsmithError, Evaluation, train_drafter
from draftsmith.pipeline import training
from tests import tiny
from tests.pipeline import rank
from tests.pipeline.test_served_run import serve
from tests.teacher_server import files_in

# Absolute, on weights that move by about 1e-2. Priming and Muon both amplify rounding: in one process, writing the same
# answers in another batch size already moves such a head by 1.2e-4.
TOLERANCE, TOLERANCE_WITH_MUON = 5e-5, 3e-4
STUDENT = {"method": "draft-model", "drafter": {"layers": 2, "train_embeddings": True}, "train__learning_rate": 2e-3}
ADAPTER = {"target_adapter": {"rank": 2, "heads_only_steps": 2, "learning_rate": 2e-3}}
FSDP = {"train__sharding": "fsdp2"}
UNEVEN = {"train__micro_batch_tokens": 40, "train__batch_tokens": 90, "train__validate_every": 2}
ONE_EXAMPLE = {"train__batch_tokens": 1}
TWO_RANKS = {
    "ddp-heads": UNEVEN,
    "ddp-student-idle": STUDENT | ONE_EXAMPLE,
    "ddp-adapter": ADAPTER,
    "fsdp-heads-idle": FSDP | ONE_EXAMPLE,
    "fsdp-student": FSDP | STUDENT | UNEVEN | {"train__gradient_checkpointing": True},
    "fsdp-adapter": FSDP | ADAPTER | UNEVEN,
    "ddp-dflash-idle": ONE_EXAMPLE | {"method": "dflash", "drafter__previous_token_rank": 2},
}
EAGLE3 = UNEVEN | {"method": "eagle3", "train__optimizer": "muon"}
TWO_BY_TWO = {"ddp": EAGLE3 | {"data__features": "cached"}, "fsdp": EAGLE3 | FSDP | {"data__features": "online"}}
SPLIT = {"loading__tensor_parallel_size": 2}
LAYOUTS = {"ddp": "DistributedDataParallel", "fsdp": "FSDPTrainee"}

# Ranks are forked from a server that has done the slow imports once.
processes = multiprocessing.get_context("forkserver")
processes.set_forkserver_preload(["draftsmith.pipeline.training", "transformers.models.llama.modeling_llama"])


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


@pytest.fixture
def fork(tmp_path):
    """Starts the ranks of a job, and leaves none of them behind."""
    started = []

    def start(size, *job):
        port = free_port()
        for number in range(size):
            log = tmp_path / f"{len(started)}.log"
            started.append(process := processes.Process(target=rank.start, args=(number, size, port, log, *job)))
            process.start()
            process.log = log
        return started[-size:]

    yield start
    for process in started:
        process.kill()
        process.join()


def succeed(ranks):
    deadline = time.monotonic() + 600
    while not any(codes := [each.exitcode for each in ranks]) and None in codes and time.monotonic() < deadline:
        time.sleep(0.1)
    assert codes == [0] * len(ranks), "\n".join(each.log.read_text() for each in ranks)


def notes_of(folder, run, size):
    """Each figure as a list over the ranks."""
    notes = [json.loads((folder / f"{run}.{number}.json").read_text()) for number in range(size)]
    return SimpleNamespace(**{key: [each[key] for each in notes] for key in notes[0]})


def assert_same_weights(folder, expected):
    actual, wanted = (
        {key: each for file in place.rglob("*model.safetensors") for key, each in load_file(file).items()}
        for place in (folder, expected)
    )
    assert wanted
    muon = json.loads((expected / "config.json").read_text())["method"] in ("eagle3", "dflash")
    tolerance = TOLERANCE_WITH_MUON if muon else TOLERANCE
    torch.testing.assert_close(actual, wanted, atol=tolerance, rtol=0, msg=lambda text: f"{folder.name}: {text}")


def rewound(folder, copy):
    """A copy of a finished run as it stood after its fourth step."""
    shutil.copytree(folder, copy)
    shutil.rmtree(copy / "checkpoints" / "step-0000006")
    for name in "config.json", "model.safetensors", "results.json":
        (copy / name).unlink()


def saved(recipe, file):
    file.write_text(yaml.safe_dump(recipe.model_dump(mode="json")))
    return file


@pytest.fixture
def recipe(prompts, tmp_path):
    target = tiny.build(tmp_path / "target", tie_word_embeddings=True)

    def make(out, settings, cache="shared"):
        data = {"data__sources": prompts, "data__cache_dir": str(tmp_path / f"{cache}-cache")}
        return tiny.recipe(target, tmp_path / out, **data | settings)

    return make


@pytest.mark.slow
def test_two_ranks_with_a_served_teacher_reach_the_weights_of_one_process(fork, recipe, tmp_path):
    settings = UNEVEN | {"data__features": "online"}
    with ExitStack() as stack:
        served, _ = serve(stack, local := recipe("served", settings), local.target)
        ranks = fork(2, rank.train, {"served": served}, tmp_path)
        succeed(ranks)
    train_drafter(recipe("alone", settings, cache="own"))
    assert_same_weights(tmp_path / "served", tmp_path / "alone")
    assert files_in(served.teacher.folder) == []


@pytest.mark.slow
def test_two_ranks_reach_the_weights_of_one_process(fork, recipe, tmp_path):
    ranks = fork(2, rank.train, {run: recipe(run, settings) for run, settings in TWO_RANKS.items()}, tmp_path)
    for run, settings in TWO_RANKS.items():
        train_drafter(recipe(f"{run}-alone", settings, cache="own"))
    succeed(ranks)

    assert notes_of(tmp_path, "ddp-heads", 2).requests == [7, 7]
    for run in TWO_RANKS:
        notes, sharding = notes_of(tmp_path, run, 2), run.partition("-")[0]
        assert notes.wrapper == [LAYOUTS[sharding]] * 2
        assert (notes.drafter, notes.target) == ([0.5 if sharding == "fsdp" else 1] * 2, [1, 1])
        assert notes.idle[1] >= 6 or "idle" not in run
        assert_same_weights(tmp_path / run, tmp_path / f"{run}-alone")


@pytest.mark.slow
def test_four_ranks_two_by_two_reach_the_weights_of_one_process(fork, recipe, tmp_path, capsys):
    alone = train_drafter(recipe("alone", EAGLE3, cache="own"))
    rewound(tmp_path / "alone", tmp_path / "resumed")
    student = {"method": "draft-model", "drafter": {"student": "fresh"}, "train__on_policy": 0.5, "train__steps": 2}
    invented = {"minutes": 10, "data__sources": [], "data__rows": 4, "data__max_length": 256, "data__max_new_tokens": 4}
    runs = {run: recipe(run, each | SPLIT) for run, each in (TWO_BY_TWO | {"timed": student | invented}).items()}
    succeed(fork(4, rank.train, runs | {"resumed": recipe("resumed", EAGLE3 | FSDP)}, tmp_path))

    assert notes_of(tmp_path, "ddp", 4).requests == [7, 0, 7, 0]
    moments = load_file(tmp_path / "alone" / "checkpoints" / "step-0000006" / "optimizer.safetensors")
    matrices = sum(key.endswith("/momentum") for key in moments)
    for run in TWO_BY_TWO:
        notes = notes_of(tmp_path, run, 4)
        assert (notes.replica, notes.target, notes.pools) == ([0, 0, 1, 1], [0.5] * 4, [0] * 4)
        assert notes.wrapper == [LAYOUTS[run]] * 4
        assert notes.drafter == pytest.approx([0.25 if run == "fsdp" else 1] * 4, abs=0.01)
        assert (notes.surveys, notes.returned) == ([1, 0, 0, 0], [True, False, False, False])
        assert sum(notes.orthogonalised) == 6 * matrices and min(notes.orthogonalised) >= 6
        assert_same_weights(tmp_path / run, tmp_path / "alone")
        measured = Evaluation.load(tmp_path / run)
        assert (measured.environment["tensor_parallel_size"], measured.identical) == (2, 2)
        assert measured.tokens == alone.tokens

        sizes = [file.stat().st_size for file in (tmp_path / run).glob("checkpoints/step-0000006/weights*")]
        assert len(sizes) == 4 and max(sizes) < 0.5 * sum(sizes)
    assert Evaluation.load(tmp_path / "timed").identical == 2

    # From one process to four, and from four to one.
    assert sum(notes_of(tmp_path, "resumed", 4).orthogonalised) == 2 * matrices
    assert_same_weights(tmp_path / "resumed", tmp_path / "alone")
    rewound(tmp_path / "fsdp", tmp_path / "gathered")
    train_drafter(recipe("gathered", EAGLE3))
    assert "Resuming at step 4 of 6" in capsys.readouterr().err
    assert_same_weights(tmp_path / "gathered", tmp_path / "alone")


@pytest.mark.slow
def test_a_failed_rank_ends_the_job_with_a_message_and_a_slow_one_does_not(fork, recipe, tmp_path):
    messages = {
        "stopped": "Rank 1 no longer hears from rank 0",
        "killed": "Rank 1 lost another rank",
        "stuck": "so a rank is stuck: rank 0 in stumble (rank.py",
    }
    jobs = {
        failure: fork(2, rank.fail, saved(recipe(failure, {}, failure), tmp_path / f"{failure}.yaml"), failure)
        for failure in messages
    }
    for failure, (failed, other) in jobs.items():
        other.join(120)
        assert other.exitcode == 1, other.log.read_text()
        logs = failed.log.read_text() + other.log.read_text()
        assert messages[failure] in logs and "Traceback" not in logs
        assert tiny.metrics(tmp_path / failure)[-1]["step"] == rank.FATAL_STEP - 1
    assert [jobs[failure][0].exitcode for failure in ("stopped", "killed")] == [None, -signal.SIGKILL]


@pytest.mark.slow
def test_a_timed_run_on_two_machines_finishes(llama, tmp_path):
    recipe = tiny.recipe(llama, tmp_path / "run", minutes=10, data__max_length=200, train__steps=None)
    launcher = [sys.executable, "-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes", "2"]
    address = ["--main_process_ip", "127.0.0.1", "--main_process_port", str(free_port())]
    machine = ["--num_machines", "2", "--rdzv_backend", "static", "--machine_rank"]
    command = ["-m", "draftsmith", "train", saved(recipe, tmp_path / "recipe.yaml")]
    environment = os.environ | {"ACCELERATE_USE_CPU": "true", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}

    machines = [subprocess.Popen([*launcher, *address, *machine, at, *command], env=environment) for at in "01"]
    try:
        assert [each.wait(timeout=600) for each in machines] == [0, 0]
    finally:
        for each in machines:
            each.terminate()

    assert Evaluation.load(tmp_path / "run").identical == 2
    assert {line["ranks"] for line in tiny.metrics(tmp_path / "run") if "loss" in line} == {2}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"loading__device_map": "auto"}, "replace it by loading.tensor_parallel_size"),
        (SPLIT | ADAPTER, "target_adapter trains the target's layers"),
        (SPLIT | STUDENT, "cannot be cut"),
        (FSDP | STUDENT | {"train__on_policy": 0.5}, "train.sharding=ddp"),
    ],
)
def test_what_four_ranks_cannot_do_is_refused_before_loading(monkeypatch, tmp_path, settings, message):
    def four_ranks(sharding, tensor_parallel_size):
        return SimpleNamespace(size=4, replicas=4 // tensor_parallel_size, sharded=sharding == "fsdp2")

    monkeypatch.setattr(training, "Ranks", four_ranks)
    with pytest.raises(DraftsmithError, match=message):
        train_drafter(tiny.recipe("never-loaded", tmp_path, **settings))


def test_a_tensor_parallel_size_must_divide_the_ranks(tmp_path):
    with pytest.raises(DraftsmithError, match="does not divide the number of processes, 1"):
        train_drafter(tiny.recipe("never-loaded", tmp_path, **SPLIT))


@pytest.mark.parametrize("limit", ["soon", "0"])
def test_a_senseless_rank_timeout_is_refused(monkeypatch, tmp_path, limit):
    monkeypatch.setenv("DRAFTSMITH_RANK_TIMEOUT", limit)
    with pytest.raises(DraftsmithError, match="number of seconds"):
        train_drafter(tiny.recipe("never-loaded", tmp_path))


@pytest.mark.slow
@pytest.mark.parametrize("fault", [None, "a sum that loses a number"])
def test_the_doctor_checks_the_collectives_and_the_first_rank_reports_for_all(fault, fork, tmp_path):
    ranks = fork(2, rank.doctor, tmp_path, fault)
    for each in ranks:
        each.join(600)
    assert [each.exitcode for each in ranks] == [int(bool(fault)), 0], ranks[0].log.read_text()
    found = json.loads((tmp_path / "0.json").read_text())
    wrong = [(check["name"], check["reason"][-9:]) for check in found["checks"] if check["status"] == "wrong"]
    assert wrong == [("All-reduce", "on rank 1")] * bool(fault)
    assert sum(check["on"] == "2 ranks" for check in found["checks"]) == 5
    assert len(found["rates"]) == 3 + (not fault) and not (tmp_path / "1.json").read_text()


@pytest.mark.slow
def test_ranks_that_cannot_connect_over_gloo_name_the_setting(fork, tmp_path):
    for each in fork(2, rank.doctor, tmp_path, "no such interface"):
        each.join(600)
        assert each.exitcode == 2 and "Set GLOO_SOCKET_IFNAME" in each.log.read_text()
