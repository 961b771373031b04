"""Fine-tunes as their trainers save them."""

import json
import shutil

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file

from draftsmith import Decoder, DraftsmithError, train_drafter
from draftsmith.models.loading.target import load_target
from draftsmith.options.loading import Loading
from tests import tiny
from tests.models.test_weights import rewrite

NEW = [tiny.VOCABULARY, tiny.VOCABULARY + 1]
PROMPT = tiny.random_tokens(8) + NEW
PADDED = tiny.VOCABULARY + 6
WHOLE = {"modules_to_save": ["embed_tokens", "lm_head"]}


def with_tokens(*tokens):
    tokenizer = tiny.byte_tokenizer()
    tokenizer.add_tokens(list(tokens), special_tokens=True)
    return tokenizer


def lora(base, folder, rows, save_embedding_layers="auto", **settings):
    model = tiny.stock(base)
    model.resize_token_embeddings(rows, mean_resizing=False)
    tuned = get_peft_model(model, LoraConfig(**{"target_modules": ["q_proj"], "init_lora_weights": False} | settings))
    for weight in tuned.parameters():
        weight.data += 0.05 * weight.requires_grad * torch.randn_like(weight)
    tuned.save_pretrained(folder, save_embedding_layers=save_embedding_layers)
    with_tokens("<a>", "</a>").save_pretrained(folder)
    return tuned.eval().base_model.model


def answer(target, drafter="ngram", prompt=PROMPT, length=8):
    return Decoder.from_pretrained(target, drafter).generate(prompt, max_new_tokens=length).token_ids


@pytest.mark.parametrize(
    ("base", "rows", "settings"),
    [
        ({}, 260, WHOLE),
        ({}, 260, {"trainable_token_indices": NEW}),
        ({}, 320, {}),  # padded to a multiple of 64
        ({}, 260, {"target_modules": ["embed_tokens", "lm_head"]}),
        ({"vocab_size": PADDED}, 260, WHOLE),  # which trims the padding
        ({"tie_word_embeddings": True}, 260, {"trainable_token_indices": NEW, "save_embedding_layers": False}),
        ({"tie_word_embeddings": True}, 260, {"trainable_token_indices": NEW}),
    ],
)
def test_an_adapter_that_resized_the_embedding_gives_its_own_tokens(base, rows, settings, tmp_path):
    tuned = lora(tiny.build(tmp_path / "base", **base), tmp_path / "lora", rows, **settings)
    assert answer(tmp_path / "lora") == tiny.greedy(tuned, PROMPT, 8)
    assert load_target(str(tmp_path / "lora"), Loading().shapes_only()).lm.vocab_size == rows


def test_an_adapter_may_have_a_models_config_beside_it(llama, tmp_path):
    tuned = lora(llama, tmp_path, 260, **WHOLE)
    tuned.config.save_pretrained(tmp_path)
    assert answer(tmp_path) == tiny.greedy(tuned, PROMPT, 8)


@pytest.mark.parametrize(
    ("change", "cause"),
    [({"target_modules": ["q_proj", "k_proj"]}, "lacks weights"), ({"r": 4}, "size mismatch for .*lora_A")],
)
def test_an_adapter_that_does_not_match_its_config_is_refused(change, cause, llama, tmp_path):
    lora(llama, tmp_path, tiny.VOCABULARY)
    file = tmp_path / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    with pytest.raises(DraftsmithError, match=cause):
        load_target(str(tmp_path))


def test_an_adapter_for_a_deeper_model_is_refused(tmp_path):
    lora(tiny.build(tmp_path / "base", num_hidden_layers=4), tmp_path / "lora", tiny.VOCABULARY)
    tiny.build(tmp_path / "base")
    with pytest.raises(DraftsmithError, match=r"left out, such as model\.layers\.3"):
        load_target(str(tmp_path / "lora"))


@pytest.mark.parametrize(
    ("before", "after", "base_is_gone"),
    [((), ("<think>", "</think>"), True), (("<reserved_0>", "<reserved_1>"), ("<think>", "<reserved_1>"), False)],
)
def test_special_tokens_in_spare_rows_keep_the_base_models_drafters(before, after, base_is_gone, prompts, tmp_path):
    base = tiny.build(tmp_path / "base", tokenizer=with_tokens(*before), vocab_size=PADDED)
    head = tiny.random_head(load_target(base), tmp_path / "head", "eagle3")
    tuned = tiny.build(tmp_path / "tuned", tokenizer=with_tokens(*after), vocab_size=PADDED, noise=0.01)
    expected = tiny.greedy(tiny.stock(tuned), PROMPT, 8)
    assert answer(tuned, base) == expected
    if base_is_gone:
        shutil.rmtree(base)
    assert answer(tuned, head) == expected
    keys = {"method": "eagle3", "init_from": str(head), "data__sources": prompts, "drafter__prime": False}
    assert train_drafter(tiny.recipe(tuned, tmp_path / "run", train__steps=1, **keys)).identical == 2


def test_an_added_token_in_place_of_an_ordinary_one_is_another_tokenizer(tmp_path):
    base = tiny.build(tmp_path / "base", tokenizer=tiny.byte_tokenizer(extra=["ab"]), vocab_size=PADDED)
    head = tiny.random_head(load_target(base), tmp_path / "head", "medusa")
    tuned = tiny.build(tmp_path / "tuned", tokenizer=with_tokens("<think>"), vocab_size=PADDED)
    for drafter, cause in (base, "id 258 is 'ab'"), (head, "another tokenizer"):
        with pytest.raises(DraftsmithError, match=cause):
            answer(tuned, drafter)


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}


@pytest.mark.parametrize(
    ("stated", "rope", "context"),
    [
        (16, YARN, 64),
        (20, YARN, 64),  # as in Qwen3
        (64, YARN, 64),
        (16, {"rope_type": "linear", "factor": 4.0}, 64),
        (48, {"rope_type": "dynamic", "factor": 4.0}, 48),
    ],
)
def test_rope_scaling_extends_the_context(stated, rope, context, tmp_path):
    settings = {"max_position_embeddings": stated, "rope_parameters": dict(rope), "eos_token_id": tiny.VOCABULARY}
    name, prompt = tiny.build(tmp_path, **settings), tiny.random_tokens(40)
    assert answer(name, name, prompt, 100) == tiny.greedy(tiny.stock(name), prompt, context - 40)


def test_an_adapter_beside_its_models_weights_is_applied_and_hides_no_fault_of_theirs(tmp_path):
    tuned = lora(name := tiny.build(tmp_path), tmp_path, 260, **WHOLE)
    assert answer(name) == tiny.greedy(tuned, PROMPT, 8)
    rewrite(name, {"model.layers.0.mlp.up_proj.weight_scale": torch.ones(1)})
    with pytest.raises(DraftsmithError, match="is quantized"):
        load_target(name)


def test_an_adapter_beside_its_models_weights_is_not_tensor_parallel(tmp_path):
    lora(name := tiny.build(tmp_path), tmp_path, tiny.VOCABULARY)
    with pytest.raises(DraftsmithError, match="cannot have an adapter"):
        load_target(name, Loading(tensor_parallel_size=2))


@pytest.mark.parametrize("key", ["model.layers.0.mlp.down_proj.ia3_l", "model.layers.3.input_layernorm.weight"])
def test_an_adapters_unused_weight_is_refused_whatever_its_name(key, llama, tmp_path):
    lora(llama, tmp_path, tiny.VOCABULARY)
    file = tmp_path / "adapter_model.safetensors"
    save_file(load_file(file) | {f"base_model.model.{key}": torch.ones(32)}, tmp_path / "changed")
    (tmp_path / "changed").replace(file)
    with pytest.raises(DraftsmithError, match=f"left out, such as {key}"):
        load_target(str(tmp_path))


@pytest.mark.parametrize("settings", [{}, {"base_model_name_or_path": None}])
def test_an_adapter_without_a_base_model_is_refused(settings, tmp_path):
    (tmp_path / "adapter_config.json").write_text(json.dumps(settings))
    with pytest.raises(DraftsmithError, match="does not name its base model"):
        load_target(str(tmp_path))


def test_a_trimmed_embedding_keeps_the_heads_that_do_not_need_its_padding(prompts, tmp_path):
    base = load_target(tiny.build(tmp_path / "base", vocab_size=PADDED))
    tuned = tiny.build(tmp_path / "tuned", tokenizer=with_tokens("<a>", "</a>"), vocab_size=260)
    head = tiny.random_head(base, tmp_path / "head", "eagle3", draft_vocab_size=200)
    assert answer(tuned, head) == tiny.greedy(tiny.stock(tuned), PROMPT, 8)
    keys = {"method": "eagle3", "init_from": str(head), "data__sources": prompts, "drafter__prime": False}
    assert train_drafter(tiny.recipe(tuned, tmp_path / "run", train__steps=1, **keys)).identical == 2

    for cause, options in {
        "draft vocabulary": {"draft_vocab_size": PADDED},
        "mask token": {"mask_token_id": PADDED - 1},
        "bias_in": {"previous_token_rank": 2},
    }.items():
        head = tiny.random_head(base, tmp_path / cause, "dflash", **{"draft_vocab_size": 200} | options)
        with pytest.raises(DraftsmithError, match=rf"its {cause}.*resize_token_embeddings\({PADDED}\)"):
            answer(tuned, head)
