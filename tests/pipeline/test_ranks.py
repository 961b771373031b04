"""Two gloo ranks on the CPU, started by the real launcher."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml
from safetensors.torch import load_file

from draftsmith import Evaluation, train_drafter
from tests import tiny

pytestmark = pytest.mark.slow

TOLERANCE = 5e-5  # absolute, on weights that move by about 1e-2
STUDENT = {"method": "draft-model", "drafter": {"layers": 2, "train_embeddings": True}, "train__learning_rate": 2e-3}
ADAPTER = {"target_adapter": {"rank": 2, "heads_only_steps": 2, "learning_rate": 2e-3}}
FSDP = {"train__sharding": "fsdp2"}
UNEVEN = {"train__micro_batch_tokens": 40, "train__batch_tokens": 90, "train__validate_every": 2}
ONE_EXAMPLE = {"train__batch_tokens": 1}
RUNS = {
    "ddp-heads": UNEVEN,
    "ddp-student-idle": STUDENT | ONE_EXAMPLE,
    "ddp-adapter": ADAPTER,
    "fsdp-heads-idle": FSDP | ONE_EXAMPLE,
    "fsdp-student": FSDP | STUDENT | UNEVEN | {"train__gradient_checkpointing": True},
    "fsdp-adapter": FSDP | ADAPTER | UNEVEN,
    "ddp-dflash-idle": ONE_EXAMPLE | {"method": "dflash", "drafter__previous_token_rank": 2},
    "fsdp-eagle3": FSDP | UNEVEN | {"method": "eagle3"},
    "slow": {},
}


def launch(port, *arguments):
    launcher = [sys.executable, "-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes", "2"]
    environment = os.environ | {"ACCELERATE_USE_CPU": "true", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    address = ["--main_process_ip", "127.0.0.1", "--main_process_port", str(port)]
    return subprocess.Popen([*launcher, *address, *map(str, arguments)], env=environment)


def finish(*launchers):
    try:
        assert [launcher.wait(timeout=600) for launcher in launchers] == [0] * len(launchers)
    finally:
        for launcher in launchers:
            launcher.terminate()


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def weights(folder):
    return {key: each for file in folder.rglob("*model.safetensors") for key, each in load_file(file).items()}


def test_two_ranks_reach_the_weights_of_one_process(prompts, tmp_path):
    name = tiny.build(tmp_path / "target", tie_word_embeddings=True)
    for run, settings in RUNS.items():
        recipe = tiny.recipe(name, tmp_path / run, data__sources=prompts, **settings)
        (tmp_path / f"{run}.yaml").write_text(yaml.safe_dump(recipe.model_dump(mode="json")))

    finish(launch(free_port(), Path(__file__).with_name("rank.py"), tmp_path))

    for run, settings in RUNS.items():
        for rank in 0, 1:
            notes = json.loads((tmp_path / f"{run}.{rank}.json").read_text())
            layout = ("FSDPTrainee", 0.5) if "fsdp" in run else ("DistributedDataParallel", 1)
            assert (notes["world"], notes["wrapper"], notes["held"], notes["answered"]) == (2, *layout, 7), run
        assert notes["idle"] == 6 or "idle" not in run
        alone = {"data__sources": prompts, "data__cache_dir": str(tmp_path / "alone-cache")}
        train_drafter(tiny.recipe(name, tmp_path / "alone" / run, **alone, **settings))
        expected = weights(tmp_path / "alone" / run)
        torch.testing.assert_close(
            weights(tmp_path / run), expected, atol=TOLERANCE, rtol=0, msg=lambda m, r=run: f"{r}: {m}"
        )


def test_a_timed_run_on_two_machines_finishes(llama, tmp_path):
    recipe = tiny.recipe(llama, tmp_path / "run", minutes=10, data__max_length=200, train__steps=None)
    (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(recipe.model_dump(mode="json")))
    port, command = free_port(), ["-m", "draftsmith", "train", tmp_path / "recipe.yaml"]
    machines = ["--num_machines", 2, "--rdzv_backend", "static", "--machine_rank"]

    finish(*(launch(port, *machines, rank, *command) for rank in (0, 1)))

    assert Evaluation.load(tmp_path / "run").identical == 2
    assert {line["ranks"] for line in tiny.metrics(tmp_path / "run") if "loss" in line} == {2}
