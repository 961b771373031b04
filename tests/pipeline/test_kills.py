"""Real processes, killed or starved of disk."""

import multiprocessing
import random
import resource
import signal
import time

import pytest
import torch
from safetensors.torch import load_file

from draftsmith import DraftsmithError, train_drafter
from draftsmith.train.checkpoints import Checkpoints
from tests import tiny

pytestmark = pytest.mark.slow

# Children are forked from a server that has done the slow imports once.
processes = multiprocessing.get_context("forkserver")
processes.set_forkserver_preload(
    [
        "datasets",
        "draftsmith.pipeline.run.phases",
        "draftsmith.distill.regenerate",
        "transformers.models.llama.modeling_llama",
        __name__,
    ]
)


def kill_when(condition, delay, function, *arguments):
    process = processes.Process(target=function, args=arguments)
    process.start()
    while process.is_alive() and not condition():
        time.sleep(0.0005)
    time.sleep(delay)
    process.kill()
    process.join()
    assert process.exitcode == -signal.SIGKILL


def size(path):
    try:
        return path.stat().st_size
    except FileNotFoundError:  # a log that has just become a shard
        return 0


def long_recipe(llama, folder, name):
    where = {"data__cache_dir": str(folder / f"{name}-cache"), "data__batch_size": 4, "data__max_length": 128}
    return tiny.recipe(
        llama, folder / name, data__rows=40, data__temperature=0.8, train__steps=90, train__validate_every=6, **where
    )


def test_a_run_killed_at_random_moments_ends_with_the_weights_of_one_that_was_not(llama, tmp_path):
    recipe, chance, out = long_recipe(llama, tmp_path, "killed"), random.Random(0), tmp_path / "killed"
    checkpoints = Checkpoints(out / "checkpoints", keep=2)

    def answers(count):
        """Each takes about 70 bytes."""
        return lambda: sum(map(size, (tmp_path / "killed-cache").glob("*/*/answers/*-*"))) >= 70 * count

    def step(number):
        return lambda: max(checkpoints.steps(), default=0) >= number

    def saving(number):
        return lambda: step(number)() and any(checkpoints.folder.glob(".partial-*"))

    for moment in answers(8), answers(40), step(6), step(18):
        kill_when(moment, chance.uniform(0, 0.03), train_drafter, recipe)
    for moment in saving(36), saving(54), (out / "recipe.yaml").exists:
        kill_when(moment, chance.uniform(0, 0.002), train_drafter, recipe)
    train_drafter(recipe)

    train_drafter(long_recipe(llama, tmp_path, "whole"))
    killed, whole = (load_file(tmp_path / name / "model.safetensors") for name in ("killed", "whole"))
    # Answers written in other batches have features that differ in their last bits.
    torch.testing.assert_close(killed, whole, atol=1e-4, rtol=0)
    assert [line["step"] for line in tiny.metrics(out) if "loss" in line] == list(range(1, 91))


def _train_until_the_disk_fills(recipe, messages):
    save = Checkpoints.save

    def save_then_fill(checkpoints, *arguments):
        save(checkpoints, *arguments)
        checkpoints.wait()
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))  # room for the weights, but not for Adam's moments

    Checkpoints.save = save_then_fill
    try:
        train_drafter(recipe)
    except DraftsmithError as error:
        messages.put(str(error))


def test_a_full_disk_is_a_clear_error_and_the_last_checkpoint_still_loads(llama, prompts, cache, tmp_path, capsys):
    recipe = tiny.recipe(
        llama, tmp_path / "run", data__sources=prompts, data__cache_dir=str(cache), train__validate_every=2
    )
    messages = processes.SimpleQueue()
    process = processes.Process(target=_train_until_the_disk_fills, args=(recipe, messages))
    process.start()
    process.join()

    assert not messages.empty()
    assert "Free some disk space" in messages.get()
    assert [path.name for path in (tmp_path / "run" / "checkpoints").iterdir()] == ["step-0000002"]
    train_drafter(recipe)
    assert "Resuming at step 2 of 6" in capsys.readouterr().err
