import pytest
import torch
from safetensors.torch import load_file, save_file

from draftsmith import Decoder, DraftsmithError, train_drafter
from draftsmith.data.rows import Example
from draftsmith.distill.students import StudentOptions, derive_student
from draftsmith.models import induction
from draftsmith.models.induction import induction_scores
from draftsmith.models.loading.target import load_target
from tests import tiny

TOKENS = tiny.random_tokens(20)
CALIBRATION = [Example(tuple(TOKENS), (True,) * 20)]


def test_a_cut_drops_the_layer_and_the_neurons_that_do_nothing(tmp_path):
    name = tiny.build(tmp_path)
    weights = {key: weight.clone() for key, weight in load_file(tmp_path / "model.safetensors").items()}
    for key, weight in weights.items():
        if key.endswith(("1.self_attn.o_proj.weight", "1.mlp.down_proj.weight")):
            weight.zero_()
        if key.endswith("up_proj.weight"):
            weight[::2] = 0
    save_file(weights, tmp_path / "model.safetensors")

    student, layers = derive_student(load_target(name), StudentOptions(layers=2, intermediate_size=24), CALIBRATION)

    assert layers == [0, 2]
    assert student.model.layers[1].mlp.up_proj.weight.shape == (24, 32)
    ids = torch.tensor([TOKENS])
    torch.testing.assert_close(student(ids).logits, tiny.stock(name)(ids).logits, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("family", ["qwen3", "gemma3_text", "gpt2", "gpt_neox", "phi3", "mixtral"])
def test_any_family_can_be_cut_and_a_cut_of_every_layer_is_the_target(family, tmp_path):
    name = tiny.build(tmp_path, family)
    target, ids = load_target(name), torch.tensor([TOKENS])
    whole, _ = derive_student(target, StudentOptions(layers=3), CALIBRATION)
    torch.testing.assert_close(whole.eval()(ids).logits, tiny.stock(name)(ids).logits, atol=1e-4, rtol=1e-4)
    assert derive_student(target, StudentOptions(layers=1), CALIBRATION)[0](ids).logits.isfinite().all()


@pytest.mark.parametrize("options", [{"layers": 4}, {"intermediate_size": 49}])
def test_a_student_larger_than_the_target_is_refused(options, target):
    with pytest.raises(DraftsmithError, match=next(iter(options))):
        derive_student(target, StudentOptions(**options), CALIBRATION)


@pytest.mark.parametrize(
    "student",
    [
        {"layers": 2, "intermediate_size": 32},
        {"student": "fresh", "layers": 1, "train_embeddings": True},
        {"student": "existing"},
        {"student": "existing", "lora": {"rank": 4}},
    ],
)
@pytest.mark.exhaustive
def test_a_trained_student_has_learnt_and_is_an_assistant_model_for_transformers(student, llama, prompts, tmp_path):
    if student.get("student") == "existing":
        student = student | {"student": tiny.build(tmp_path / "existing", seed=1)}
    settings = {"method": "draft-model", "drafter": student, "train__steps": 20, "train__learning_rate": 3e-3}
    out = tmp_path / "run"
    train_drafter(tiny.recipe(llama, out, data__sources=prompts, **settings))

    losses = [line["validation/loss_1"] for line in tiny.metrics(out) if "validation/loss_1" in line]
    assert losses[-1] < losses[0]
    # The folder holds the trained weights, LoRA merged: its validation loss is the last one of the run.
    again = tiny.recipe(llama, tmp_path / "again", data__sources=prompts, method="draft-model", init_from=str(out))
    train_drafter(again)
    assert tiny.metrics(tmp_path / "again")[0]["validation/loss_1"] == pytest.approx(losses[-1], rel=1e-4)
    expected = tiny.greedy(tiny.stock(llama), TOKENS, 12)
    assert tiny.greedy(tiny.stock(llama), TOKENS, 12, assistant_model=tiny.stock(out)) == expected
    assert Decoder.from_pretrained(out).generate(TOKENS, max_new_tokens=3).token_ids == tiny.greedy(
        tiny.stock(out), TOKENS, 3
    )


def test_induction_scores_are_those_of_transformers_own_attention_weights(llama, target):
    seen, model = [], tiny.stock(llama)
    with target.lm.model.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])):
        scores = induction_scores(target.lm)
    tokens = seen[0].flatten().tolist()
    period = len(tokens) // 2
    assert tokens[1 : 1 + period] == tokens[1 + period :]
    model.set_attn_implementation("eager")
    repeat = torch.arange(period + 3, len(tokens))
    layers = model(torch.tensor([tokens]), output_attentions=True).attentions
    expected = [weights[0][:, repeat, repeat - period + 1].mean(dim=1).max().item() for weights in layers]
    assert scores == pytest.approx(expected, rel=1e-3)


def test_a_cut_keeps_the_induction_layers_and_the_one_below_them(tmp_path, monkeypatch):
    target = load_target(tiny.build(tmp_path, num_hidden_layers=10))
    _, usual = derive_student(target, StudentOptions(layers=5), CALIBRATION)
    monkeypatch.setattr(induction, "induction_scores", lambda _: [0.1] * 6 + [0.8, 0.2, 0.9, 0.1])
    assert {5, 6, 8} <= set(derive_student(target, StudentOptions(layers=5), CALIBRATION)[1]) != set(usual)
    assert derive_student(target, StudentOptions(layers=5, prime=False), CALIBRATION)[1] == usual
