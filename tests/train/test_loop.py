import json
import os
import signal
import threading

import pytest
import torch
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import TrainerCallback

from draftsmith import Decoder, DraftsmithError, train_drafter
from draftsmith.data.rows import Example
from draftsmith.train import checkpoints
from draftsmith.train import trainee as trainees
from draftsmith.train.batches.on_policy import with_student_answers
from draftsmith.train.distributed.ranks import Ranks
from draftsmith.train.interrupts import Interrupted
from draftsmith.train.loop import Loop
from draftsmith.train.trainee import Trainee
from tests import tiny

STUDENT = {"method": "draft-model", "drafter__layers": 2}
MEDUSA_2 = {"target_adapter": {"rank": 2, "heads_only_steps": 2, "learning_rate": 0.01}}


@pytest.fixture
def train(llama, prompts, tmp_path):
    def run(name, target=llama, **overrides):
        train_drafter(tiny.recipe(target, tmp_path / name, **{"data__sources": prompts} | overrides))
        return {
            key: each.clone()
            for file in sorted((tmp_path / name).rglob("*model.safetensors"))
            for key, each in load_file(file).items()
        }

    return run


@pytest.mark.parametrize(
    "how",
    [
        {"train__micro_batch_tokens": 40},
        {"train__chunk_tokens": 5},
        {"train__gradient_checkpointing": True},
        {"data__features": "online"},
    ],
)
@pytest.mark.exhaustive
def test_how_the_work_is_divided_does_not_change_the_weights(how, train):
    torch.testing.assert_close(train("one", **STUDENT), train("other", **STUDENT, **how), atol=3e-5, rtol=0)


def test_gradient_checkpointing_runs_each_layer_again(llama, target, tmp_path):
    trainee = Trainee(tiny.recipe(llama, tmp_path, train__gradient_checkpointing=True, **STUDENT), target)
    lm, calls = trainee.drafter.lm, []
    lm.layers[0].self_attn.register_forward_hook(lambda *_: calls.append(1))
    lm.forward_full([tiny.random_tokens(5)]).hidden.sum().backward()
    assert len(calls) == 2


@pytest.mark.parametrize("drafter", [{}, STUDENT | {"drafter__train_embeddings": True}])
def test_under_bf16_the_master_weights_are_fp32_and_every_tensor_moves(drafter, train):
    half = {"train__precision": "bf16", "loading__dtype": "bfloat16", "train__learning_rate": 1e-5, **drafter}
    before, after = train("before", train__steps=0, **half), train("after", train__steps=2, **half)
    for name in after.keys() - {"vocabulary"}:
        assert after[name].dtype == torch.float32
        assert not torch.equal(before[name], after[name]), name


@pytest.mark.parametrize(
    ("number", "drafter"),
    [
        (signal.SIGINT, {"drafter__draft_vocab_size": 100}),
        (signal.SIGTERM, STUDENT | {"drafter__train_embeddings": True, "train__on_policy": 0.5}),
        (signal.SIGTERM, MEDUSA_2),
        (signal.SIGINT, {"method": "eagle3"}),  # primed, and with Muon
    ],
)
@pytest.mark.exhaustive
def test_a_signal_saves_first_and_resuming_equals_not_stopping(number, drafter, train, tmp_path, monkeypatch):
    tied, step = tiny.build(tmp_path / "tied", tie_word_embeddings=True), Loop._step

    def signalled(loop, steps, position):
        if position.step == 2:
            signal.raise_signal(number)
        return step(loop, steps, position)

    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        patch.setattr(Loop, "_step", signalled)
        train("stopped", tied, **drafter)

    assert [path.name for path in (tmp_path / "stopped" / "checkpoints").iterdir()] == ["step-0000003"]
    torch.testing.assert_close(train("stopped", tied, **drafter), train("whole", tied, **drafter), atol=0, rtol=0)
    assert [line["step"] for line in tiny.metrics(tmp_path / "stopped") if "loss" in line] == [1, 2, 3, 4, 5, 6]


def test_checkpoints_are_pruned_to_the_last_few_and_the_best_which_can_be_published(train, tmp_path):
    overfit = {"train__steps": 12, "train__validate_every": 1, "train__learning_rate": 0.2, "data__rows": 2}
    weights = train("run", train__publish="best", **overfit)

    lines = [line for line in tiny.metrics(tmp_path / "run") if line["step"] and "validation/loss_1" in line]
    best = min(lines, key=lambda line: sum(line[f"validation/loss_{depth}"] for depth in range(1, 5)))["step"]
    kept = sorted((tmp_path / "run" / "checkpoints").iterdir())
    assert [int(path.name[5:]) for path in kept] == [best, 11, 12]
    assert torch.equal(
        load_file(kept[0] / "weights.safetensors")["drafter.heads.0.0.linear.bias"], weights["heads.0.0.linear.bias"]
    )


def test_a_loss_that_is_not_finite_stops_the_run(train, tmp_path):
    with pytest.raises(DraftsmithError, match="not finite at step"):
        train("run", train__learning_rate=1e37)
    assert not (tmp_path / "run" / "config.json").exists()


def test_a_warm_start_on_other_data_begins_with_the_originals_vocabulary_and_acceptance(train, tmp_path):
    original = train("original", drafter__draft_vocab_size=40)
    warm = train("warm", init_from=str(tmp_path / "original"), data__rows=3, seed=1)
    assert torch.equal(warm["vocabulary"], original["vocabulary"])
    last, first = tiny.metrics(tmp_path / "original")[-1], tiny.metrics(tmp_path / "warm")[0]
    assert first == pytest.approx(last | {"step": 0})
    with pytest.raises(DraftsmithError, match="keeps the shape"):
        train("other", init_from=str(tmp_path / "original"), drafter__num_heads=2)


def test_on_policy_answers_are_sampled_from_the_student(llama, target, tmp_path):
    trainee = Trainee(tiny.recipe(llama, tmp_path, train__on_policy=1.0, **STUDENT), target)
    trainee.drafter.lm.model.lm_head.weight.data *= 1e4  # so that sampling is greedy
    trainee.save(tmp_path / "student")
    prompt = tiny.random_tokens(5)

    (example,) = with_student_answers(trainee, [Example((*prompt, *[7] * 6), (False,) * 5 + (True,) * 6)], step=0)

    assert list(example.tokens) == prompt + tiny.greedy(tiny.stock(tmp_path / "student"), prompt, 6)
    assert example.mask == (False,) * 5 + (True,) * 6
    turns = Example((*prompt, 7, 7, 8, 9, 9, 9), (False,) * 5 + (True, True, False, True, True, True))
    rewritten = {with_student_answers(trainee, [turns], step)[0] for step in range(8)}
    student = tiny.stock(tmp_path / "student")
    assert {(each.mask.index(True), each.tokens) for each in rewritten} == {
        (start, (*turns.tokens[:start], *tiny.greedy(student, turns.tokens[:start], length)))
        for start, length in ((5, 2), (8, 3))
    }


def test_medusa_2_leaves_the_target_alone_during_the_warm_up(train):
    weights = train("run", train__steps=2, **MEDUSA_2)
    assert {bool(weight.any()) for name, weight in weights.items() if "lora_B" in name} == {False}
    torch.testing.assert_close(
        weights["heads.0.0.linear.weight"], train("plain", train__steps=2)["heads.0.0.linear.weight"]
    )


def test_medusa_2_saves_its_adapter_and_reports_a_drift_that_the_kl_term_holds_down(train, llama, tmp_path):
    drifts = []
    for name, weight in ("free", 0), ("held", 100):
        train(name, train__steps=20, target_adapter=MEDUSA_2["target_adapter"] | {"kl_weight": weight})
        drifts.append(json.loads((tmp_path / name / "results.json").read_text())["drift"])
    assert drifts[0]["kl"] > 2 * drifts[1]["kl"] > 0
    assert drifts[0]["adapted_perplexity"] > drifts[0]["original_perplexity"]

    prompt = tiny.random_tokens(6)
    answer = Decoder.from_pretrained(drafter=tmp_path / "free").generate(prompt, max_new_tokens=16).token_ids
    adapted = Decoder.from_pretrained(tmp_path / "free" / "adapter").generate(prompt, max_new_tokens=16).token_ids
    assert answer == adapted != tiny.greedy(tiny.stock(llama), prompt, 16)


@pytest.mark.slow
def test_trackers_are_off_unless_asked_for_and_then_get_the_metrics(train, tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR":
        monkeypatch.setenv(name, str(tmp_path / "wandb-home"))
    train("quiet")
    train("tracked", train__trackers=["wandb", "tensorboard"])

    assert not {"wandb", "tensorboard"} & {path.name for path in (tmp_path / "quiet").iterdir()}
    events = EventAccumulator(str(tmp_path / "tracked" / "tensorboard")).Reload()
    losses = [line["loss"] for line in tiny.metrics(tmp_path / "tracked") if "loss" in line]
    assert [event.value for event in events.Scalars("loss")] == pytest.approx(losses)
    training, evaluation = sorted((tmp_path / "tracked" / "wandb").glob("offline-run-*/*.wandb"), key=os.path.getmtime)
    assert str(losses[-1]).encode() in training.read_bytes()
    assert b"mean_accepted_length" in evaluation.read_bytes()


def test_a_head_trains_on_the_commoner_half_of_its_vocabulary_and_is_saved_with_all_of_it(train, monkeypatch):
    monkeypatch.setattr(trainees, "_FEWEST_TRAINED_TOKENS", 10)
    settings = {"method": "eagle3", "train__steps": 2}
    wide, narrow = (
        train(str(size), drafter__draft_vocab_size=size, train__vocab_share=40 / size, **settings) for size in (80, 40)
    )
    assert len(wide["vocabulary"]) == 80 and torch.isin(narrow["vocabulary"], wide["vocabulary"]).all()
    assert torch.equal(wide["fc.weight"], narrow["fc.weight"])


def test_training_goes_on_while_a_checkpoint_is_written_and_does_not_change_it(llama, prompts, tmp_path, monkeypatch):
    went_on, write, at_the_save = threading.Event(), checkpoints.save_file, {}

    class Watching(TrainerCallback):
        def on_step_end(self, recipe, state, control, model, **_):
            if state.global_step == 3:
                at_the_save.update({f"drafter.{name}": each.clone() for name, each in model.named_parameters()})
            elif state.global_step == 5:
                went_on.set()

    def write_late(tensors, path):
        assert went_on.wait(60)
        write(tensors, path)

    monkeypatch.setattr(checkpoints, "save_file", write_late)
    recipe = tiny.recipe(llama, tmp_path / "run", data__sources=prompts, train__validate_every=3)
    train_drafter(recipe, callbacks=[Watching])

    saved = load_file(tmp_path / "run" / "checkpoints" / "step-0000003" / "weights.safetensors")
    assert saved and all(torch.equal(each, at_the_save[name]) for name, each in saved.items())


def test_a_plain_step_gathers_no_pickles_and_on_save_finds_its_checkpoint(llama, prompts, tmp_path, monkeypatch):
    gathers, gather, by_step, found = [], Ranks.gather, [], []

    class Watching(TrainerCallback):
        def on_step_begin(self, *_, **__):
            by_step.append(len(gathers))

        def on_save(self, recipe, state, *_, **__):
            found.append((tmp_path / "run" / "checkpoints" / f"step-{state.global_step:07d}").is_dir())

    monkeypatch.setattr(Ranks, "gather", lambda self, value: gathers.append(value) or gather(self, value))
    recipe = tiny.recipe(llama, tmp_path / "run", data__sources=prompts, train__validate_every=3)
    train_drafter(recipe, callbacks=[Watching])
    assert by_step[3] == by_step[5] and found == [True, True]
