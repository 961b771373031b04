"""Checkpoints as other toolkits publish them."""

import json
import os

import pytest
import torch
from safetensors.torch import load_file, save_file

from draftsmith import Decoder, DraftsmithError, export_drafter, train_drafter
from tests import tiny
from tests.formats.drafts import drafted_logits


def published(target, folder, method, name, **options):
    """Returns our own folder and the same drafter without anything of ours."""
    source = tiny.random_head(target, folder / "source", method, **options)
    theirs = export_drafter(source, format=name, out=folder / "theirs").folder
    (theirs / "draftsmith.json").unlink()
    return source, theirs


def edit_config(folder, without=(), **changes):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(
        json.dumps({key: config[key] for key in config if key not in without} | changes)
    )


def test_an_eagle3_with_a_llama_config_pickled_weights_and_sizes_of_its_own_loads(llama, target, tmp_path):
    sizes = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16, "intermediate_size": 20}
    options = {"fc_norm": False, "norm_output": False, "rope_parameters": {"rope_theta": 77.0}, "train_output": True}
    source, theirs = published(target, tmp_path, "eagle3", "vllm", draft_vocab_size=50, **sizes, **options)
    tensors = load_file(theirs / "model.safetensors") | {
        "embed_tokens.weight": tiny.stock(llama).model.embed_tokens.weight
    }
    (theirs / "model.safetensors").unlink()
    torch.save(tensors, theirs / "pytorch_model.bin")
    dropped = (
        "rope_parameters",
        "head_dim",
        "fc_norm",
        "norm_output",
        "eagle_config",
        "eagle_aux_hidden_state_layer_ids",
    )
    edit_config(theirs, dropped, architectures=["LlamaForCausalLM"])

    torch.testing.assert_close(drafted_logits(theirs, target), drafted_logits(source, target))


def test_speculators_names_its_target_and_normalises_the_residual_unless_told_not_to(target, llama, tmp_path):
    source, theirs = published(target, tmp_path, "eagle3", "speculators", norm_before_residual=True, qk_norm=True)
    edit_config(theirs, ["norm_before_residual"])
    torch.testing.assert_close(drafted_logits(theirs, target), drafted_logits(source, target))
    assert Decoder.from_pretrained(drafter=theirs).generate([5, 6], max_new_tokens=9).token_ids == tiny.greedy(
        tiny.stock(llama), [5, 6], 9
    )


def test_medusa_heads_with_matrices_of_their_own_load_whatever_the_config_counts(target, tmp_path):
    source, theirs = published(target, tmp_path, "medusa", "medusa", train_output=True)
    torch.save(load_file(theirs / "medusa_lm_head.safetensors"), theirs / "medusa_lm_head.pt")
    (theirs / "medusa_lm_head.safetensors").unlink()
    edit_config(theirs, medusa_num_heads=2)
    torch.testing.assert_close(drafted_logits(theirs, target), drafted_logits(source, target))


def test_a_pickle_with_code_in_it_is_not_run(target, tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    _, theirs = published(target, tmp_path, "eagle", "vllm")
    (theirs / "model.safetensors").unlink()
    torch.save({"fc.weight": Payload()}, theirs / "pytorch_model.bin")
    with pytest.raises(DraftsmithError, match="holds code"):
        drafted_logits(theirs, target)
    assert not (tmp_path / "ran").exists()


def test_a_models_own_code_runs_only_when_it_is_trusted(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    name = tiny.build(tmp_path / "own")
    lines = [
        "import pathlib",
        "from transformers import LlamaConfig, LlamaForCausalLM",
        f"pathlib.Path({str(tmp_path / 'ran')!r}).touch()",
        "class Config(LlamaConfig): model_type = 'own'",
        "class Model(LlamaForCausalLM): config_class = Config",
    ]
    (tmp_path / "own" / "own.py").write_text("\n".join(lines))
    expected = tiny.greedy(tiny.stock(name), [5, 6], 5)
    edit_config(
        tmp_path / "own", model_type="own", auto_map={"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    )
    with pytest.raises(DraftsmithError, match="--trust-remote-code"):
        Decoder.from_pretrained(name)
    assert not (tmp_path / "ran").exists()
    assert (
        Decoder.from_pretrained(name, trust_remote_code=True).generate([5, 6], max_new_tokens=5).token_ids == expected
    )


def test_a_missing_or_an_unknown_tensor_and_an_unknown_feature_are_refused(target, tmp_path):
    _, theirs = published(target, tmp_path, "eagle3", "vllm", draft_vocab_size=50)
    tensors = load_file(theirs / "model.safetensors")
    for name, changed in {
        "norm.weight": {key: tensors[key] for key in tensors if key != "norm.weight"},
        "output.projection.weight": {key: tensors[key] for key in tensors if key != "d2t"},
        "fc.bias": tensors | {"fc.bias": torch.ones(32)},
    }.items():
        save_file(changed, theirs / "model.safetensors")
        with pytest.raises(DraftsmithError, match=f"{name} missing, unexpected or of another shape"):
            drafted_logits(theirs, target)
    edit_config(theirs, hidden_act="gelu")
    with pytest.raises(DraftsmithError, match="an activation other than SiLU"):
        drafted_logits(theirs, target)


def test_an_eagle3_of_several_layers_loads(target, tmp_path):
    _, theirs = published(target, tmp_path, "eagle3", "vllm")
    source = tiny.random_head(target, tmp_path / "deep", "eagle3", num_layers=2)
    tensors = load_file(source / "model.safetensors") | {"layers.1.hidden_norm.weight": torch.ones(32)}
    del tensors["vocabulary"]
    save_file(
        {name.replace("midlayer", "layers.0"): each for name, each in tensors.items()}, theirs / "model.safetensors"
    )
    edit_config(theirs, num_hidden_layers=2)
    torch.testing.assert_close(drafted_logits(theirs, target), drafted_logits(source, target))


SLIDING = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 6}


@pytest.mark.parametrize(
    ("keys", "options"),
    [
        (SLIDING, {"sliding_window": 6, "window_layers": [0], "causal_layers": [0]}),
        (SLIDING | {"is_causal": False}, {"sliding_window": 6, "window_layers": [0]}),
        ({"use_swa": True, "swa_window_size": 7}, {"sliding_window": 7}),
        ({"is_causal": True}, {"causal_layers": [0, 1]}),
    ],
)
def test_windowed_and_causal_block_layers_load_as_vllm_reads_them(keys, options, target, tmp_path):
    plain, theirs = published(target, tmp_path, "dflash", "vllm", num_layers=2)
    source = tiny.random_head(target, tmp_path / "other", "dflash", num_layers=2, **options)
    edit_config(theirs, **keys)
    torch.testing.assert_close(drafted_logits(theirs, target), drafted_logits(source, target))
    assert not torch.allclose(drafted_logits(theirs, target), drafted_logits(plain, target))


@pytest.mark.parametrize(
    ("method", "name"), [("eagle3", "speculators"), ("medusa", "vllm-medusa"), ("redrafter", "redrafter")]
)
@pytest.mark.exhaustive
def test_training_starts_from_a_published_drafter(method, name, llama, target, prompts, tmp_path):
    _, theirs = published(target, tmp_path, method, name, draft_vocab_size=50)
    for steps in 0, 2:
        settings = {"init_from": str(theirs), "data__sources": prompts, "train__steps": steps, "drafter__prime": False}
        train_drafter(tiny.recipe(llama, tmp_path / str(steps), method=method, **settings))
        assert torch.equal(drafted_logits(tmp_path / str(steps), target), drafted_logits(theirs, target)) == (
            steps == 0
        )
