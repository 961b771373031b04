"""What training does for the program that calls it, and to it."""

import os
import random
import sys
from types import SimpleNamespace

import pytest
import torch
from accelerate import PartialState
from transformers import EarlyStoppingCallback, TrainerCallback

from draftsmith import DraftsmithError, train_drafter
from draftsmith.progress import progress_bar
from tests import tiny


def test_callbacks_hear_every_step_and_can_stop_the_run(llama, prompts, tmp_path):
    events, logs = [], []

    class Watcher(TrainerCallback):
        def on_train_begin(self, args, state, control, **_):
            events.append(("begin", args.method, state.max_steps))

        def on_step_end(self, args, state, control, **_):
            control.should_evaluate = state.global_step == 1
            control.should_training_stop = state.global_step == 3

        def on_evaluate(self, args, state, control, metrics, **_):
            events.append(("evaluate", state.global_step, "validation/acceptance_1" in metrics))

        def on_train_end(self, args, state, control, **_):
            events.append(("end", state.global_step))

    recipe = tiny.recipe(llama, tmp_path / "run", data__sources=prompts, train__steps=50, train__validate_every=100)
    assert train_drafter(recipe, callbacks=[Watcher, logs.append]).prompts == 2
    assert events == [("begin", "medusa", 50), *(("evaluate", step, True) for step in (0, 1, 3)), ("end", 3)]
    assert [row | {"format_version": 1} for row in logs] == tiny.metrics(tmp_path / "run")
    with pytest.raises(DraftsmithError, match="not str"):
        train_drafter(recipe, callbacks=["wandb"])
    with pytest.raises(DraftsmithError, match="needs a Trainer's arguments"):
        train_drafter(recipe, callbacks=[EarlyStoppingCallback()])


def test_training_leaves_the_callers_random_numbers_and_environment(llama, prompts, tmp_path, monkeypatch):
    monkeypatch.setenv("ACCELERATE_USE_FSDP", "true")
    monkeypatch.setattr(PartialState, "_shared_state", {})
    torch.optim.AdamW([torch.zeros(1, requires_grad=True)])  # torch sets a variable of its own on first use

    def state():
        return torch.get_rng_state().tolist(), random.getstate(), dict(os.environ), torch.get_num_threads()

    torch.manual_seed(123)
    before = state()
    train_drafter(tiny.recipe(llama, tmp_path / "run", data__sources=prompts))
    assert state() == before
    assert not PartialState._shared_state


def test_in_a_notebook_progress_is_one_line_of_text_that_is_rewritten(monkeypatch):
    shown = []
    handle = SimpleNamespace(update=lambda data, raw: shown.append(data))
    monkeypatch.setitem(sys.modules, "IPython", SimpleNamespace(get_ipython=lambda: SimpleNamespace(kernel=object())))
    monkeypatch.setitem(sys.modules, "IPython.display", SimpleNamespace(display=lambda *_, **__: handle))
    with progress_bar("Training") as update:
        update(0.5, "<b>step</b> 1")
        update(1, "step 2")
    assert shown[0] == {"text/plain": f"Training {'█' * 12}{'░' * 12} 50% <b>step</b> 1"}
    assert "100% step 2" in shown[1]["text/plain"]
