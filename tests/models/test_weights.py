"""A checkpoint runs with all of its language model's weights, or not at all."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from draftsmith import Decoder, DraftsmithError
from draftsmith.models.loading.target import load_target
from draftsmith.options.loading import Loading
from tests import tiny

PROMPT = tiny.random_tokens(8)
ONES = torch.ones(32)


def rewrite(name, tensors=None, **config):
    weights, file = Path(name) / "model.safetensors", Path(name) / "config.json"
    stored = {key: each.clone() for key, each in (load_file(weights) | (tensors or {})).items()}
    save_file(stored, weights, {"format": "pt"})
    file.write_text(json.dumps(json.loads(file.read_text()) | config))
    return name


def in_fp8(name, scale_name):
    """The stored tensors, with one scale for each matrix, and the weights that they stand for."""
    stored, exact = {}, {}
    for key, weight in load_file(Path(name) / "model.safetensors").items():
        if key.endswith("_proj.weight"):
            scale = weight.abs().max().reshape(1, 1) / 448
            stored[key], stored[key + scale_name] = (weight / scale).to(torch.float8_e4m3fn), scale
            exact[key] = stored[key].float() * scale
    return stored, exact


def answer(name):
    return Decoder.from_pretrained(name, "none").generate(PROMPT, max_new_tokens=8).token_ids


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"quant_method": "modelopt", "quant_algo": "FP8"}, r"quantized \(modelopt FP8\)"),
        ({"quant_algo": "NVFP4"}, r"quantized \(NVFP4\)"),
        ({"group_size": 64, "bits": 4}, "its config does not name"),
        ({"quant_method": "fp8"}, "is quantized, and .*weight_scale"),  # whose scales have another name
        ({"quant_method": "nvfp4"}, r"with its quantization \(nvfp4\)|quantized \(nvfp4\)"),
        (None, "is quantized, and transformers would drop 21 .*weight_scale"),
    ],
)
def test_scales_that_nothing_would_apply_are_refused(settings, cause, tmp_path):
    name = tiny.build(tmp_path)
    rewrite(name, in_fp8(name, "_scale")[0], **{"quantization_config": settings} if settings else {})
    with pytest.raises(DraftsmithError, match=cause):
        load_target(name)


def test_a_model_that_was_loaded_without_its_scales_is_refused_and_a_plan_is_not(tmp_path):
    name = tiny.build(tmp_path)
    rewrite(name, in_fp8(name, "_scale")[0], quantization_config={"quant_method": "modelopt"})
    with pytest.raises(DraftsmithError, match=r"quantized \(modelopt\)"):
        Decoder.from_pretrained(tiny.stock(name))
    assert load_target(name, Loading().shapes_only()).lm.width == 32


@pytest.mark.skipif(tiny.DEVICE != "cpu", reason="a GPU runs FP8 kernels, which round differently")
def test_fp8_that_transformers_reads_gives_the_dequantized_model(tmp_path):
    model = tiny.stock(name := tiny.build(tmp_path))
    stored, exact = in_fp8(name, "_scale_inv")
    model.load_state_dict(exact, strict=False)
    rewrite(name, stored, quantization_config={"quant_method": "fp8", "weight_block_size": [128, 128]})
    assert answer(name) == tiny.greedy(model, PROMPT, 8)


@pytest.mark.parametrize(
    ("family", "tensors", "config", "cause"),
    [
        ("llama", {"model.layers.0.self_attn.q_proj.bias": ONES}, {}, "leave out, such as .*q_proj.bias"),
        ("llama", {"model.layers.1.self_attn.q_norm.weight": ONES}, {}, "leave out, such as .*q_norm"),
        ("llama", {"model.layers.1.mlp.up_proj.lora_A.weight": ONES}, {}, "leave out, such as .*lora_A"),
        ("llama", {"lm_head.bias": ONES}, {}, "leave out, such as lm_head.bias"),
        ("llama", {"model.embed_norm.weight": ONES}, {}, "leave out, such as model.embed_norm"),
        ("llama", {"lm_head_scale": ONES}, {}, "leave out, such as lm_head_scale"),
        ("llama", {"model.layers.3.eh_proj.weight": ONES}, {"num_hidden_layers": 2}, r"such as model\.layers\.2"),
        ("llama", {}, {"num_hidden_layers": 1, "num_nextn_predict_layers": 1}, r"such as model\.layers\.1"),
        ("llama", {}, {"num_hidden_layers": 2}, r"leave out, such as model\.layers\.2"),
        ("llama", {}, {"vocab_size": 250}, r"lm_head.weight has the shape \[258, 32\], not \[250, 32\]"),
        ("gemma3", {"language_model.model.layers.0.mlp.up_proj.weight_scale": ONES}, {}, "is quantized"),
        ("mixtral", {"model.layers.0.block_sparse_moe.experts.0.w1.weight_scale": ONES}, {}, "quantized|be loaded"),
    ],
)
def test_weights_that_would_be_left_out_are_refused(family, tensors, config, cause, tmp_path):
    with pytest.raises(DraftsmithError, match=cause):
        load_target(rewrite(tiny.build(tmp_path, family), tensors, **config))


def test_tensors_that_text_does_not_pass_through_change_nothing(tmp_path):
    name = tiny.build(tmp_path, tie_word_embeddings=True)
    expected = tiny.greedy(tiny.stock(name), PROMPT, 8)
    keys = ["v_head.summary.weight", "model.vision_tower.blocks.0.weight", "model.mm_projector.weight", "mtp.fc.weight"]
    keys += ["model.layers.3.eh_proj.weight", "model.layers.3.mlp.up_proj.weight"]
    keys += [f"model.layers.0.self_attn.{key}" for key in ("rotary_emb.inv_freq", "rotary_emb.cos_cached", "k_scale")]
    extra = dict.fromkeys(keys, ONES) | {"model.layers.0.self_attn.q_proj.bias": 0 * ONES}
    extra["lm_head.weight"] = load_file(tmp_path / "model.safetensors")["model.embed_tokens.weight"]
    assert answer(rewrite(name, extra)) == expected


@pytest.mark.parametrize(
    ("family", "key", "pickled"),
    [
        ("llama", "model.layers.0.mlp.up_proj.bias", True),
        ("gemma3", "language_model.model.layers.0.mlp.up_proj.bias", False),
        ("mixtral", "model.layers.0.block_sparse_moe.gate.bias", False),
    ],
)
def test_a_bias_of_zeros_is_ignored_however_it_is_stored(family, key, pickled, tmp_path):
    def saved(bias):
        name = rewrite(tiny.build(tmp_path, family), {key: bias})
        if pickled:
            torch.save(load_file(file := tmp_path / "model.safetensors"), tmp_path / "pytorch_model.bin")
            file.unlink()
        return name

    assert load_target(saved(0 * ONES)).lm.width == 32
    with pytest.raises(DraftsmithError, match=r"leave out, such as .*bias"):
        load_target(saved(ONES))
