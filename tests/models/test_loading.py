import shutil
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM

from draftsmith import Decoder, DraftsmithError
from draftsmith.models.attention.pool import KVPool
from draftsmith.models.loading.target import load_target
from draftsmith.models.output import OutputLayer
from draftsmith.options.loading import Loading
from tests import tiny

SMALL = {"vocab_size": tiny.VOCABULARY, "hidden_size": 16, "num_hidden_layers": 2}


@pytest.mark.parametrize(
    ("family", "settings", "reason"),
    [
        ("mamba", {}, "no attention layer"),
        ("rwkv", {}, "no attention layer"),
        ("bloom", {}, "attention interface"),
    ],
)
def test_a_model_that_cannot_be_driven_is_refused_by_name(family, settings, reason, tmp_path):
    AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **SMALL, **settings)).save_pretrained(tmp_path)
    tiny.byte_tokenizer().save_pretrained(tmp_path)
    with pytest.raises(DraftsmithError, match=rf"\({family}\).*{reason}"):
        load_target(str(tmp_path))


JAMBA = {
    "attn_layer_period": 2,
    "attn_layer_offset": 1,
    "num_experts": 1,
    "mamba_d_state": 8,
    "use_mamba_kernels": False,
}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_state_that_cannot_be_rolled_back_is_found_however_faint_it_is(dtype, tmp_path):
    name = tiny.build(tmp_path, "jamba", initializer_range=0.01, **JAMBA)
    with pytest.raises(DraftsmithError, match=r"\(jamba\) carries state"):
        load_target(name, Loading(dtype=dtype))


def test_a_model_that_goes_wrong_only_after_a_commit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(KVPool, "commit_states", lambda *_: None)
    with pytest.raises(DraftsmithError, match="after a tree and a commit"):
        load_target(tiny.build(tmp_path, "qwen3_5_text"))


def test_a_model_whose_logits_we_cannot_reproduce_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(OutputLayer, "of", lambda model: OutputLayer(model.get_output_embeddings()))
    with pytest.raises(DraftsmithError, match="changes its logits"):
        load_target(tiny.build(tmp_path, "granite"))


def test_the_fingerprint_follows_the_weights_and_the_tokenizer_but_not_the_folder(llama, near_copy, target, tmp_path):
    moved = shutil.copytree(llama, tmp_path / "moved")
    retokenized = tiny.build(tmp_path / "other", tokenizer=tiny.byte_tokenizer(extra=["ab"]))
    same = [
        load_target(str(name)).identity.fingerprint == target.identity.fingerprint
        for name in (moved, near_copy, retokenized)
    ]
    assert same == [True, False, False]


def test_a_peft_adapter_is_a_target(llama, target, tmp_path):
    torch.manual_seed(0)
    adapted = get_peft_model(tiny.stock(llama), LoraConfig(target_modules="all-linear", init_lora_weights=False))
    adapted.save_pretrained(tmp_path / "adapter")
    prompt = tiny.random_tokens(8)

    answer = Decoder.from_pretrained(tmp_path / "adapter", "ngram").generate(prompt, max_new_tokens=16).token_ids

    assert answer == tiny.greedy(adapted.base_model.model, prompt, 16) != tiny.greedy(tiny.stock(llama), prompt, 16)
    assert load_target(str(tmp_path / "adapter")).identity.fingerprint != target.identity.fingerprint


def test_a_target_split_by_device_map_gives_the_same_features(llama, target):
    placement = {"model.embed_tokens": "cpu", "model.layers": "cpu", "model.norm": "cpu", "lm_head": "cpu"}
    split = load_target(llama, Loading(device_map=placement | {"model.rotary_emb": "cpu"}))
    tokens = [tiny.random_tokens(9)]
    torch.testing.assert_close(
        split.lm.forward_full(tokens).hidden, target.lm.forward_full(tokens).hidden, atol=1e-4, rtol=1e-4
    )


def test_a_mistyped_path_is_not_taken_for_a_hub_id(tmp_path):
    with pytest.raises(DraftsmithError, match="there is no such folder"):
        load_target(str(tmp_path / "runs" / "mien"))


@pytest.mark.parametrize("missing", ["config.json", "model.safetensors", "tokenizer*"])
def test_an_incomplete_folder_is_a_clear_error(missing, llama, tmp_path):
    folder = Path(shutil.copytree(llama, tmp_path / "model", ignore=shutil.ignore_patterns(missing)))
    with pytest.raises(DraftsmithError, match=str(folder)):
        load_target(str(folder))


@pytest.mark.parametrize(
    ("loading", "message"),
    [
        ({"device": "cuda:99"}, "'cuda:99' is not available"),
        ({"device_map": {"": 99}}, "'cuda:99' is not available"),
        ({"device_map": {"model": "cpu", "lm_head": "disk"}}, "offloads"),
        ({"quantization": '{"quant_method": "gptq"}'}, "quantization settings"),
    ],
)
def test_a_target_that_cannot_be_placed_as_asked_is_a_clear_error(loading, message, llama):
    with pytest.raises(DraftsmithError, match=message):
        Decoder.from_pretrained(llama, **loading)


def test_the_context_ends_where_longrope_would_switch(tmp_path):
    factors = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
    name = tiny.build(tmp_path, "phi3", rope_parameters=factors, original_max_position_embeddings=24)
    prompts = [tiny.random_tokens(4), tiny.random_tokens(20)]
    results = Decoder.from_pretrained(name, "ngram").generate_batch(prompts, max_new_tokens=12)
    assert [result.token_ids for result in results] == list(map(tiny.greedy, [tiny.stock(name)] * 2, prompts, [12, 4]))
