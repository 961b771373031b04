"""`version-1-checkpoint` was written by the release, after two steps of the recipe below."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from draftsmith import DraftsmithError
from draftsmith.train.checkpoints import Checkpoints
from draftsmith.train.distributed.ranks import Ranks
from draftsmith.train.optimizer import Optimizer
from draftsmith.train.trainee import Trainee
from tests import tiny

VERSION_1 = Path(__file__).with_name("version-1-checkpoint")
STEP = "step-0000002"


@pytest.fixture
def resume(target):
    def load(folder, heads=2):
        recipe = tiny.recipe(target.identity.id, folder, drafter__num_heads=heads, train__optimizer="muon")
        trainee, checkpoints = Trainee(recipe, target), Checkpoints(folder, keep=2)
        optimizer, position = Optimizer(trainee.parameter_groups(), 0.0, Ranks()), checkpoints.position()
        checkpoints.load_weights(position.step, trainee)
        checkpoints.load_optimizer(position.step, trainee, optimizer)
        return position, trainee, optimizer

    return load


@pytest.fixture
def versions(resume, tmp_path):
    shutil.copytree(VERSION_1, tmp_path / "1" / STEP)
    Checkpoints(tmp_path / "2", keep=2).save(*resume(tmp_path / "1"), Ranks())
    return {1: tmp_path / "1", 2: tmp_path / "2"}


@pytest.mark.parametrize("version", [1, 2])
def test_a_checkpoint_loads_whole(resume, versions, version):
    position, trainee, optimizer = resume(versions[version])
    assert json.loads((versions[version] / STEP / "state.json").read_text())["format_version"] == version
    assert (position.step, position.steps, position.best_step) == (2, 2, 2)
    weights = trainee.trained()
    states = {f"{name}/{kind}": value for name in weights for kind, value in optimizer.state[weights[name]].items()}
    for loaded, file in (weights, "weights"), (states, "optimizer"):
        expected = load_file(VERSION_1 / f"{file}.safetensors")
        torch.testing.assert_close(loaded, expected, atol=0, rtol=0, check_device=False)


def drop_a_key(path):
    if path.suffix == ".json":
        path.write_text(
            json.dumps({key: value for key, value in json.loads(path.read_text()).items() if key != "steps"})
        )
    else:
        tensors = {key: tensor.clone() for key, tensor in load_file(path).items()}
        del tensors[min(key for key in tensors if "bias" in key)]
        save_file(tensors, path)


def halve(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("damage", [Path.unlink, halve, drop_a_key])
@pytest.mark.parametrize("file", ["state.json", "weights.safetensors", "optimizer.safetensors"])
def test_damage_is_named_with_its_remedy(resume, versions, version, damage, file):
    damage(versions[version] / STEP / file)
    with pytest.raises(DraftsmithError, match=f"{STEP}: .* Remove that folder"):
        resume(versions[version])


def test_zeroed_bytes_are_noticed(resume, versions):
    path = versions[2] / STEP / "weights.safetensors"
    path.write_bytes(path.read_bytes()[:-64] + bytes(64))
    with pytest.raises(DraftsmithError, match=r"weights\.safetensors has changed"):
        resume(versions[2])


def test_another_recipes_checkpoint_is_refused(resume, versions):
    with pytest.raises(DraftsmithError, match="other weights than this recipe trains"):
        resume(versions[2], heads=1)


def test_a_later_version_asks_for_an_upgrade(versions):
    (versions[2] / STEP / "state.json").write_text('{"format_version": 3}')
    with pytest.raises(DraftsmithError, match="upgrade draftsmith"):
        Checkpoints(versions[2], keep=2).position()
