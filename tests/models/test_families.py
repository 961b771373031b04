"""Hybrids, multimodal checkpoints, Gemma 4 and Llama 4, from a folder to a trained drafter and its export."""

import json

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, LlamaConfig

from benchmarks import architectures
from draftsmith import Decoder, DraftsmithError, export_drafter, train_drafter
from draftsmith.data.rows import Example
from draftsmith.distill.students import StudentOptions, derive_student
from draftsmith.models.checks.support import adopt
from draftsmith.models.loading.target import load_target
from draftsmith.models.sizes import Sizes
from draftsmith.options.loading import Loading
from tests import tiny

PROMPTS = [tiny.random_tokens(5, 1) * 3, tiny.random_tokens(1, 2), tiny.random_tokens(11, 3)]
CALIBRATION = [Example(tuple(PROMPTS[0]), (True,) * 15)]
DEPLOYED = [*tiny.MULTIMODAL, "qwen3_next", "kimi_linear", "nemotron_h", "granitemoehybrid", "lfm2"]


@pytest.mark.parametrize("family", DEPLOYED)
@pytest.mark.exhaustive
def test_the_default_head_is_trained_and_decodes_as_transformers_does(family, prompts, tmp_path):
    name, run = tiny.build(tmp_path / "target", family), tmp_path / "run"
    train_drafter(tiny.recipe(name, run, method="eagle3", data__sources=prompts, train__steps=12))
    chats = [[{"role": "user", "content": row["prompt"]}] for row in tiny.questions(3)]
    learnt = tiny.byte_tokenizer().apply_chat_template(chats, add_generation_prompt=True, return_dict=False)

    decoder = Decoder.from_pretrained(drafter=run, tree_size=12, lookup=False)
    results = decoder.generate_batch(PROMPTS + learnt, batch_size=4, max_new_tokens=12)

    model = tiny.stock(name)
    assert [each.token_ids for each in results] == [tiny.greedy(model, prompt, 12) for prompt in PROMPTS + learnt]
    assert sum(each.stats.accepted for each in results) > 0


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("family", tiny.MULTIMODAL)
def test_no_vision_tower_is_held(family, device, tmp_path):
    name, loading = tiny.build(tmp_path, family), Loading()
    held = dict(load_target(name, loading.shapes_only() if device == "meta" else loading).lm.named_parameters())
    whole = dict(AutoModelForImageTextToText.from_pretrained(name).named_parameters())
    towers = "vision_tower", "vision_model", "visual"
    assert [any(tower in key for tower in towers for key in each) for each in (whole, held)] == [True, False]


def test_a_multimodal_draft_model_holds_no_tower_either(tmp_path):
    name = tiny.build(tmp_path, "qwen3_5")
    assert not any("visual" in key for key in Decoder.from_pretrained(name, name)._pair.drafter.state_dict())


def test_a_processor_s_template_and_the_tokenizer_s_end_of_turn_are_found(tmp_path):
    name = tiny.build(tmp_path, "mistral3", eos_token_id=7)
    (tmp_path / "chat_template.jinja").unlink()
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": tiny.CHATML}))
    target = load_target(name)
    assert (target.tokenizer.chat_template, target.eos_ids) == (tiny.CHATML, {7, tiny.END})


@pytest.mark.parametrize("family", ["llama4", "nemotron_h", "falcon_h1"])
@pytest.mark.exhaustive
def test_lora_by_default_leaves_out_what_peft_cannot_wrap(family, prompts, tmp_path):
    adapter = {"target_adapter__heads_only_steps": 0, "train__steps": 1}
    train_drafter(
        tiny.recipe(tiny.build(tmp_path / "target", family), tmp_path / "run", data__sources=prompts, **adapter)
    )
    assert (tmp_path / "run" / "adapter" / "adapter_model.safetensors").exists()


def test_a_stateful_family_is_refused_where_no_trial_can_show_it(tmp_path):
    AutoConfig.for_model("jamba").save_pretrained(tmp_path)
    tiny.byte_tokenizer().save_pretrained(tmp_path)
    with pytest.raises(DraftsmithError, match="cannot be rolled back"):
        load_target(str(tmp_path), Loading().shapes_only())


def test_an_export_names_the_whole_checkpoint(tmp_path):
    name = tiny.build(tmp_path / "target", "qwen3_5")
    head = tiny.random_head(load_target(name), tmp_path / "head", "eagle3")
    export = export_drafter(head, format="speculators", out=tmp_path / "export")
    verifier = json.loads((export.folder / "config.json").read_text())["speculators_config"]["verifier"]
    assert verifier == {"name_or_path": name, "architectures": ["Qwen3_5ForConditionalGeneration"]}


@pytest.mark.parametrize("auto", [AutoModelForImageTextToText, AutoModelForCausalLM])
@pytest.mark.parametrize("family", ["qwen3_5", "gemma3"])
def test_an_adapter_is_merged_whichever_class_it_was_trained_with(family, auto, tmp_path):
    name = tiny.build(tmp_path / "base", family)
    whole = auto.from_pretrained(name)
    adapted = get_peft_model(whole, LoraConfig(target_modules="all-linear", init_lora_weights=False))
    adapted.save_pretrained(tmp_path / "adapter")
    answer = Decoder.from_pretrained(tmp_path / "adapter").generate(PROMPTS[0], max_new_tokens=12).token_ids
    assert answer == tiny.greedy(whole, PROMPTS[0], 12) != tiny.greedy(tiny.stock(name), PROMPTS[0], 12)


def test_an_adapter_that_lacks_weights_is_refused(tmp_path):
    adapted = get_peft_model(tiny.stock(tiny.build(tmp_path / "base")), LoraConfig(target_modules=["q_proj"]))
    adapted.peft_config["default"].target_modules = {"q_proj", "v_proj"}
    adapted.save_pretrained(tmp_path / "adapter")
    with pytest.raises(DraftsmithError, match="lacks weights"):
        load_target(str(tmp_path / "adapter"))


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        *((family, {}) for family in ("gemma3", "llama4", "mistral3", "qwen3_5", "nemotron_h", "lfm2")),
        ("gemma4", {"num_kv_shared_layers": 0}),
    ],
)
def test_a_cut_of_every_layer_is_the_target_and_one_of_a_single_layer_can_draft(family, settings, tmp_path):
    name = tiny.build(tmp_path, family, **settings)
    target, ids = load_target(name), torch.tensor(PROMPTS[:1])
    whole, _ = derive_student(target, StudentOptions(layers=target.identity.num_layers), CALIBRATION)
    torch.testing.assert_close(whole.eval()(ids).logits, tiny.stock(name)(ids).logits, atol=1e-3, rtol=1e-3)
    single, _ = derive_student(target, StudentOptions(layers=1), CALIBRATION)
    assert len(adopt("student", single.eval()).cache_shapes.kv) == 1


@pytest.mark.parametrize(("family", "cause"), [("qwen3_vl", "no class"), ("gemma4", "no keys of their own")])
def test_a_cut_that_cannot_be_made_is_refused_with_its_cause(family, cause, tmp_path):
    with pytest.raises(DraftsmithError, match=cause):
        derive_student(load_target(tiny.build(tmp_path, family)), StudentOptions(), CALIBRATION)


@pytest.mark.parametrize(
    ("family", "settings", "expected"),
    [
        (
            "qwen3_5_text",
            {"hidden_size": 5120, "num_attention_heads": 24, "intermediate_size": 17408},
            (20, 4, 256, 17408),
        ),
        ("gemma4_text", {}, (8, 4, 256, 9216)),
        ("deepseek_v3", {}, (128, 8, 64, 18432)),
        ("gpt_oss", {}, (64, 8, 64, 8640)),
    ],
)
def test_a_new_head_has_sizes_that_an_engine_takes(family, settings, expected, tmp_path):
    AutoConfig.for_model(family, num_hidden_layers=6, **settings).save_pretrained(tmp_path)
    tiny.byte_tokenizer().save_pretrained(tmp_path)
    sizes = Sizes.servable(load_target(str(tmp_path), Loading().shapes_only()).lm)
    assert (sizes.heads, sizes.kv_heads, sizes.head_size, sizes.intermediate) == expected
    LlamaConfig(
        hidden_size=sizes.width,
        num_attention_heads=sizes.heads,
        head_dim=sizes.head_size,
        rope_parameters=dict(sizes.rope),
    )


def test_a_run_records_the_sizes_that_it_chose_so_that_older_heads_keep_theirs(prompts, tmp_path):
    name = tiny.build(tmp_path / "target", "qwen3", num_attention_heads=6)
    train_drafter(tiny.recipe(name, tmp_path / "run", method="eagle3", data__sources=prompts, train__steps=0))
    older = tiny.random_head(load_target(name), tmp_path / "older", "eagle3")
    heads = [Decoder.from_pretrained(drafter=each)._pair.drafter.sizes.heads for each in (tmp_path / "run", older)]
    assert heads == [4, 6]


def test_the_walk_over_architectures_tells_its_outcomes_apart(monkeypatch):
    assert [architectures.examine(each)[0] for each in ("lfm2", "bloom")] == [
        architectures.WORKS,
        architectures.REFUSED,
    ]
    monkeypatch.setattr("draftsmith.models.attention.interface._configured_chunk", lambda _: None)
    assert architectures.examine("llama4_text")[0] == architectures.WRONG
