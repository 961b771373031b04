import copy

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig, PromptTuningConfig, get_peft_model
from transformers import AutoModel, AutoModelForCausalLM

from draftsmith import Decoder, DraftsmithError, evaluate_drafter, export_drafter, train_drafter
from draftsmith.models.loading.in_memory import LoadedModel
from draftsmith.models.loading.target import load_target
from tests import tiny

PROMPT = tiny.random_tokens(9)


def snapshot(model):
    """All that a caller could notice."""
    with torch.no_grad():
        logits = copy.deepcopy(model).eval()(torch.tensor([PROMPT])).logits
    return {
        "logits": logits.tolist(),
        "modules": [(name, type(part), part.training, set(vars(part))) for name, part in model.named_modules()],
        "weights": [(w.data_ptr(), w.requires_grad, w.grad, w.tolist()) for w in model.parameters()],
        "attention": model.config._attn_implementation,
    }


def with_lora(model, **settings):
    torch.manual_seed(0)
    return get_peft_model(model, LoraConfig(**{"target_modules": "all-linear"} | settings, init_lora_weights=False))


def injected(model):
    model.add_adapter(LoraConfig(target_modules=["q_proj", "down_proj"], init_lora_weights=False))
    return model


def merged_in_place(model):
    (model := with_lora(model)).merge_adapter()
    return model


def switched_off(model):
    (model := with_lora(model)).disable_adapter_layers()
    return model


def with_saved_module(model):
    model = with_lora(model, modules_to_save=["lm_head"])
    model.base_model.model.lm_head.modules_to_save["default"].weight.data.neg_()
    return model


def in_training(model):
    model.gradient_checkpointing_enable()
    return model.train()


@pytest.mark.parametrize("change", [in_training, with_lora, injected, merged_in_place, switched_off, with_saved_module])
def test_a_loaded_model_decodes_as_itself_and_is_left_as_it_was(llama, near_copy, change):
    model = change(AutoModelForCausalLM.from_pretrained(llama))
    before, expected = snapshot(model), tiny.greedy(copy.deepcopy(model).eval(), PROMPT, 16)
    decoder = Decoder.from_pretrained(model, near_copy, num_speculative_tokens=3)
    assert decoder.generate(PROMPT, max_new_tokens=16).token_ids == expected
    assert snapshot(model) == before


@pytest.mark.parametrize("family", ["gpt2", "gemma2"])
def test_other_families_are_borrowed_too(family, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(name := tiny.build(tmp_path, family))
    before = snapshot(model)
    answer = Decoder.from_pretrained(model=model, drafter="ngram").generate(PROMPT, max_new_tokens=12)
    assert answer.token_ids == tiny.greedy(tiny.stock(name), PROMPT, 12)
    assert snapshot(model) == before


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_no_weight_is_held_twice(llama, dtype):
    model = AutoModelForCausalLM.from_pretrained(llama, dtype=dtype)
    lm = load_target(LoadedModel.of(model)).lm
    assert lm.fused
    assert {weight.data_ptr() for weight in lm.parameters()} == {weight.data_ptr() for weight in model.parameters()}


def test_a_dtype_converts_only_our_copy(llama):
    model = AutoModelForCausalLM.from_pretrained(llama, dtype=torch.bfloat16)
    answer = Decoder.from_pretrained(model, "ngram", dtype="float32").generate(PROMPT, max_new_tokens=12)
    assert model.dtype == torch.bfloat16
    assert answer.token_ids == tiny.greedy(model.float(), PROMPT, 12)


def test_a_decoder_notices_that_its_model_has_been_trained_since(llama):
    decoder = Decoder.from_pretrained(model := tiny.stock(llama), "ngram")
    model.requires_grad_()(torch.tensor([PROMPT])).logits.sum().backward()
    torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True).step()
    with pytest.raises(DraftsmithError, match="have changed"):
        decoder.generate(PROMPT)


@pytest.mark.parametrize(
    "settings",
    [{"method": "eagle3", "engine": "vllm"}, {"method": "draft-model"}, {"target_adapter__heads_only_steps": 0}],
)
@pytest.mark.exhaustive
def test_a_model_and_a_dataset_train_what_their_files_would(llama, prompts, tmp_path, settings, capsys):
    model, dataset = AutoModelForCausalLM.from_pretrained(llama).train(), Dataset.from_list(tiny.questions(30))
    before = snapshot(model)
    recipe = tiny.recipe(llama, tmp_path / "loaded", **settings)
    train_drafter(recipe, model=model, tokenizer=tiny.byte_tokenizer(), dataset=dataset)
    assert snapshot(model) == before

    train_drafter(tiny.recipe(llama, tmp_path / "named", data__sources=prompts, **settings))
    losses = [[row["loss"] for row in tiny.metrics(tmp_path / run) if "loss" in row] for run in ("loaded", "named")]
    assert losses[0] == pytest.approx(losses[1], rel=1e-4) and losses[0]
    export_drafter(tmp_path / "loaded", out=tmp_path / "export")
    assert "other weights" not in capsys.readouterr().err


def test_a_run_knows_its_model_and_its_rows_again(llama, tmp_path, capsys):
    model, dataset = with_lora(tiny.stock(llama)), Dataset.from_list(tiny.questions(30))
    recipe = tiny.recipe(llama, tmp_path / "run")
    first = train_drafter(recipe, model=model, dataset=dataset)
    assert train_drafter(recipe, model=copy.deepcopy(model), dataset=Dataset.from_list(tiny.questions(30))) == first
    for other in {"model": tiny.stock(llama)}, {"dataset": dataset.select(range(29))}:
        with pytest.raises(DraftsmithError, match="holds another run"):
            train_drafter(recipe, **{"model": model, "dataset": dataset} | other)

    capsys.readouterr()
    evaluation = evaluate_drafter(tmp_path / "run", model=model, dataset=dataset.select([3, 4, 5]), max_new_tokens=8)
    assert evaluation.identical == 3 and "other weights" not in capsys.readouterr().err
    Decoder.from_pretrained(drafter=tmp_path / "run")  # the base model, without the adapter
    assert "other weights" in capsys.readouterr().err


def test_a_model_that_has_no_files_trains_from_a_dict(llama, tmp_path):
    model = tiny.stock(llama)
    model.name_or_path = ""
    keys = tiny.recipe(llama, tmp_path / "run", method="eagle3", engine="vllm", data__test_prompts=8).given()
    del keys["target"]
    dataset = Dataset.from_list(tiny.questions(60))
    evaluation = train_drafter(keys, model=model, tokenizer=tiny.byte_tokenizer(), dataset=dataset)
    assert evaluation.target == "LlamaForCausalLM" and evaluation.prompts == 8


def test_what_cannot_be_used_is_refused_with_its_remedy(llama):
    model, rows = tiny.stock(llama), Dataset.from_list(tiny.questions(3))
    prompted = get_peft_model(tiny.stock(llama), PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    for keywords, remedy in [
        ({"target": 5}, "not int"),
        ({"target": AutoModel.from_pretrained(llama)}, "not LlamaModel"),
        ({"target": prompted}, "Use LoRA"),
        ({"target": tiny.stock(llama).to("meta")}, "save_pretrained"),
        ({"target": model, "model": model}, "one of them"),
        ({"target": model, "tokenizer": "gpt2"}, "not str"),
        ({"target": model, "device_map": "auto"}, "cannot be split"),
        ({"target": llama, "tokenizer": tiny.byte_tokenizer()}, "goes with a loaded model"),
        ({"target": llama, "data": tiny.questions(3)}, "from_list"),
        ({"target": llama, "data": rows.to_iterable_dataset()}, "from_generator"),
        ({"target": llama, "data": rows.with_transform(lambda row: row)}, "`map`"),
    ]:
        with pytest.raises(DraftsmithError, match=remedy):
            evaluate_drafter("ngram", **{"data": rows} | keywords)
