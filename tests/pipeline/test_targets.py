"""A target that teaches in bfloat16, and is measured in float32."""

import gc
import weakref

import pytest
import torch

from draftsmith import Recipe, train_drafter
from draftsmith.models.fast_paths import arithmetic
from draftsmith.pipeline import teachers
from draftsmith.pipeline.run import phases as run
from tests import tiny


@pytest.fixture
def loads(monkeypatch):
    """On a CPU that has bfloat16, for which the tiny model counts as wide. Each load is noted with its dtype."""
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: True)
    monkeypatch.setattr(arithmetic, "_NARROWEST", 8)
    found, held, load = [], weakref.WeakSet(), teachers.load_target

    def noted(source, loading, **named):
        if loading.device == "meta":  # Plans load only the shapes.
            return load(source, loading, **named)
        gc.collect()
        assert not held, "two copies of the target are in memory"
        held.add((target := load(source, loading, **named)).lm)
        found.append(target.lm.dtype)
        return target

    monkeypatch.setattr(teachers, "load_target", noted)
    return found


def test_the_target_teaches_in_bfloat16_and_the_drafter_is_measured_exactly(llama, prompts, loads, tmp_path):
    results = train_drafter(tiny.recipe(llama, tmp_path / "run", data__sources=prompts, method="eagle3"))
    assert loads == [torch.bfloat16, torch.float32]
    assert results.environment["dtype"] == "float32" and results.identical == results.prompts
    assert Recipe.load(tmp_path / "run" / "recipe.yaml").data.dtype == "bfloat16"


@pytest.mark.parametrize("key", ["loading__dtype", "data__dtype"])
def test_a_dtype_that_is_given_is_kept(key, llama, prompts, loads, tmp_path):
    train_drafter(tiny.recipe(llama, tmp_path / "run", data__sources=prompts, **{key: "float32"}))
    assert loads == [torch.float32]


def test_a_run_that_began_in_float32_goes_on_in_it(llama, prompts, loads, tmp_path, monkeypatch):
    recipe = tiny.recipe(llama, tmp_path / "run", data__sources=prompts)
    with monkeypatch.context() as patch:
        patch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
        patch.setattr(run, "train_on_corpus", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            train_drafter(recipe)
    train_drafter(recipe)
    assert loads == [torch.float32] * 2
