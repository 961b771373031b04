"""Exports against each format's own description, and against the consumers that can run here."""

import json
import shlex

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM

from draftsmith import Decoder, DraftsmithError, export_drafter, train_drafter
from draftsmith.formats import FORMATS, NATIVE
from draftsmith.formats.layouts import eagle
from draftsmith.models.loading.adapters import Lora, add_adapter
from draftsmith.models.loading.target import load_target
from draftsmith.train.batches.corpus import Corpus
from tests import tiny
from tests.formats.drafts import drafted_logits

LAYER = {f"self_attn.{name}_proj.weight" for name in "qkvo"} | {
    f"mlp.{name}_proj.weight" for name in ("gate", "up", "down")
}
LAYER |= {"input_layernorm.weight", "post_attention_layernorm.weight"}
MAPS = {"lm_head.weight", "d2t", "t2d"}
EAGLE = {"fc.weight", "fc.bias"} | {f"layers.0.{name}" for name in LAYER - {"input_layernorm.weight"}}
DFLASH = {"norm.weight"} | {
    f"layers.0.{name}" for name in LAYER | {"self_attn.q_norm.weight", "self_attn.k_norm.weight"}
}
MARKOV = {"fc.weight", "hidden_norm.weight", "confidence_head.proj.weight", "confidence_head.proj.bias"}
MARKOV |= {f"markov_head.markov_w{at}.weight" for at in (1, 2)}


def eagle3(prefix):
    layer = {prefix + name for name in LAYER | {"hidden_norm.weight"}}
    return layer | MAPS | {"fc.weight", "norm.weight", "fc_norm.0.weight", "fc_norm.1.weight"}


KEYS = {
    ("eagle", "vllm"): EAGLE,
    ("eagle", "sglang"): EAGLE,
    ("eagle3", "vllm"): eagle3("midlayer."),
    ("eagle3", "sglang"): eagle3("midlayer."),
    ("eagle3", "speculators"): eagle3("layers.0.") | {"embed_tokens.weight"},
    ("dflash", "vllm"): DFLASH | MAPS | {"fc.weight", "hidden_norm.weight"},
    ("dflash", "speculators"): DFLASH | MAPS | {"fc.weight", "hidden_norm.weight"},
    ("dflash", "sglang"): DFLASH | {"fc.weight", "hidden_norm.weight"},
    ("dflash", "transformers"): DFLASH | {"encoder.fc.weight", "encoder.output_norm_enc.weight"},
    ("dflash", "llama.cpp"): DFLASH | {"fc.weight", "hidden_norm.weight"},
    ("dspark", "llama.cpp"): DFLASH | MAPS | MARKOV,
    ("dspark", "vllm"): DFLASH | MAPS | MARKOV,
    ("dspark", "sglang"): DFLASH | MARKOV,
    ("medusa", "medusa"): {
        f"{k}.{name}" for k in range(4) for name in ("0.linear.weight", "0.linear.bias", "1.weight")
    },
    ("medusa", "vllm-medusa"): {"token_map"}
    | {
        name
        for k in range(4)
        for name in (f"blocks.{k}.layers.0.weight", f"blocks.{k}.layers.0.bias", f"lm_heads.{k}.weight")
    },
    ("redrafter", "redrafter"): {"rnn_w.weight", "rnn_u.weight", "rnn_u.bias", "lm_head.2.weight"}
    | {f"lm_head.{j}.linear.{name}" for j in range(2) for name in ("weight", "bias")},
}
BLOCK_METHODS = "dflash", "dspark", "dflash2"
PAIRS = [
    (method, name) for name in FORMATS for method in FORMATS[name].methods if name != NATIVE and method != "native-mtp"
]


def exported(target, folder, method, name, **options):
    taps = {"taps": [1, 2]} if method in ("eagle3", *BLOCK_METHODS) else {}
    if (method, name) == ("eagle3", "llama.cpp"):
        taps = {"taps": [0, 1, 2], "fc_norm": False, "norm_output": False}
    if (method, name) == ("dflash2", "llama.cpp"):
        taps["selector_top_k"] = 5
    source = tiny.random_head(target, folder / "source", method, **taps | options)
    return source, export_drafter(source, format=name, out=folder / "out")


def config_of(export):
    return json.loads((export.folder / "config.json").read_text())


@pytest.mark.parametrize(("method", "name"), [*PAIRS, ("mtp", "draftsmith"), ("draft-model", "draftsmith")])
@pytest.mark.exhaustive
def test_export_then_import_keeps_logits_and_acceptance(method, name, target, tmp_path):
    source, export = exported(target, tmp_path, method, name)
    (export.folder / "draftsmith.json").unlink(missing_ok=True)  # the engine's own files must be enough

    torch.testing.assert_close(
        drafted_logits(export.folder, target), drafted_logits(source, target), atol=1e-4, rtol=1e-4
    )
    before, after = (
        Decoder.from_pretrained(target.identity.id, each, tree_size=100, lookup=False).generate("x", max_new_tokens=60)
        for each in (source, export.folder)
    )
    assert before.stats.drafted_by_position == after.stats.drafted_by_position != ()
    assert before.stats.accepted_by_position == after.stats.accepted_by_position
    # A random selector's five candidates, all that llama.cpp can hold at this width, are never right.
    assert after.stats.accepted_by_position or (method, name) == ("dflash2", "llama.cpp")


@pytest.mark.parametrize(("method", "name"), KEYS)
def test_a_reduced_head_has_exactly_the_formats_tensors(method, name, target, tmp_path, capsys):
    source, export = exported(target, tmp_path, method, name, draft_vocab_size=40)
    (weights,) = export.folder.glob("*.safetensors")
    assert set(load_file(weights)) == KEYS[method, name]

    widens = (method, name) in {
        ("eagle", "vllm"),
        ("dflash", "sglang"),
        ("dflash", "transformers"),
        ("dspark", "sglang"),
        ("dflash", "llama.cpp"),
    }
    assert ("whole vocabulary" in capsys.readouterr().err) == widens
    ours, theirs = drafted_logits(source, target), drafted_logits(export.folder, target)
    torch.testing.assert_close(theirs[:, :40], ours, atol=1e-4, rtol=1e-4)
    assert widens or torch.equal(theirs.argmax(-1), ours.argmax(-1))


def test_the_token_maps_hold_offsets(llama, prompts, target, tmp_path):
    train_drafter(
        tiny.recipe(llama, tmp_path / "run", method="eagle3", drafter__draft_vocab_size=20, data__sources=prompts)
    )
    ids = load_file(tmp_path / "run" / "model.safetensors")["vocabulary"]
    tensors = load_file(
        export_drafter(tmp_path / "run", format="vllm", out=tmp_path / "out").folder / "model.safetensors"
    )
    assert ids[-1] > 19 and torch.equal(tensors["d2t"] + torch.arange(20), ids)
    assert torch.equal(tensors["t2d"].nonzero()[:, 0], ids)
    assert torch.equal(tensors["lm_head.weight"], tiny.stock(llama).lm_head.weight[ids])


@pytest.mark.parametrize(
    ("method", "name", "layers", "are_outputs"),
    [
        ("eagle3", "vllm", lambda config: config["eagle_aux_hidden_state_layer_ids"], False),
        ("eagle3", "sglang", lambda config: config["eagle_config"]["eagle_aux_hidden_state_layer_ids"], True),
        ("eagle3", "speculators", lambda config: config["eagle_aux_hidden_state_layer_ids"], False),
        ("dflash", "sglang", lambda config: config["dflash_config"]["target_layer_ids"], True),
        ("dflash", "speculators", lambda config: config["aux_hidden_state_layer_ids"], False),
        ("dflash", "transformers", lambda config: config["target_layer_ids"], True),
    ],
)
@torch.no_grad()
def test_layer_ids_name_the_tensors_that_were_tapped(method, name, layers, are_outputs, llama, target, tmp_path):
    model, tokens, seen = tiny.stock(llama), tiny.random_tokens(9), []
    for index in layers(config_of(exported(target, tmp_path, method, name)[1])):
        model.model.layers[index].register_forward_hook(
            lambda _, given, made: seen.append(made if are_outputs else given[0])
        )
    model(torch.tensor([tokens]))
    torch.testing.assert_close(
        torch.cat(seen, -1)[0], target.lm.forward_full([tokens], [1, 2]).tapped, atol=1e-4, rtol=1e-4
    )


@pytest.mark.parametrize(
    "rope", [{"rope_type": "default", "rope_theta": 50.0}, {"rope_type": "linear", "rope_theta": 50.0, "factor": 2.0}]
)
def test_rope_and_the_position_limit_survive_and_a_tied_target_is_not_tied(rope, tmp_path):
    name = tiny.build(tmp_path / "target", rope_parameters=rope, max_position_embeddings=777, tie_word_embeddings=True)
    export = exported(load_target(name), tmp_path, "eagle3", "vllm")[1]
    config = AutoConfig.from_pretrained(export.folder)
    assert (config.rope_parameters, config.max_position_embeddings, config.tie_word_embeddings) == (rope, 777, False)
    assert config_of(export)["rope_theta"] == 50 and "d2t" not in load_file(export.folder / "model.safetensors")


def test_an_export_that_does_not_reproduce_the_logits_is_discarded(target, tmp_path, monkeypatch):
    keys = eagle.eagle3_keys
    monkeypatch.setattr(eagle, "eagle3_keys", lambda head: keys(head) | {"norm_output": False})
    with pytest.raises(DraftsmithError, match="does not reproduce"):
        exported(target, tmp_path, "eagle3", "vllm")
    assert [entry.name for entry in tmp_path.iterdir()] == ["source"]


@pytest.mark.parametrize("method", ["draft-model", "dflash"])
@pytest.mark.exhaustive
def test_transformers_runs_the_export_with_our_accepted_counts(method, llama, prompts, tmp_path):
    options = {"taps": [1, 2]} if method == "dflash" else {"layers": 2}
    settings = {"train__steps": 25, "train__learning_rate": 0.005, "data__rows": 2, "data__max_new_tokens": 21}
    train_drafter(
        tiny.recipe(llama, tmp_path / "run", method=method, drafter=options, data__sources=prompts, **settings)
    )
    export = export_drafter(tmp_path / "run", format="transformers", out=tmp_path / "out")
    example = Corpus(tmp_path / "run" / "corpus").training[0]
    prompt, model, lengths = list(example.tokens[: example.mask.index(True)]), tiny.stock(llama), []

    class Rounds:
        put, end = staticmethod(lambda tokens: lengths.append(tokens.numel())), staticmethod(lambda: None)

    if method == "dflash":
        assistant, report = AutoModel.from_pretrained(export.folder, output_loading_info=True)
        answer = tiny.greedy(model, prompt, 21, assistant_model=assistant, speculation_type="dflash", streamer=Rounds)
    else:
        assistant, report = AutoModelForCausalLM.from_pretrained(export.folder, output_loading_info=True)
        assistant.generation_config.update(num_assistant_tokens=4, assistant_confidence_threshold=0.0)
        # Its first round drafts at once, where ours begin after the target's first token.
        first = tiny.greedy(model, prompt, 1)
        answer, lengths[:0] = (
            first + tiny.greedy(model, prompt + first, 20, assistant_model=assistant, streamer=Rounds),
            [1],
        )

    ours = Decoder.from_pretrained(drafter=tmp_path / "run", num_speculative_tokens=4).generate(
        prompt, max_new_tokens=21
    )
    assert not report["missing_keys"] and not report["unexpected_keys"] and answer == ours.token_ids
    by_position = [sum(length > at + 1 for length in lengths[2:]) for at in range(4)]
    assert (len(lengths[2:]), [count for count in by_position if count]) == (
        ours.stats.rounds,
        list(ours.stats.accepted_by_position),
    )
    assert ours.stats.accepted > 0


def test_a_draft_model_is_padded_to_the_targets_vocabulary(llama, tmp_path):
    padded = tiny.build(tmp_path / "target", vocab_size=272)
    export = export_drafter(llama, target=padded, format="vllm", out=tmp_path / "out")
    assert tiny.stock(export.folder).lm_head.weight.shape[0] == config_of(export)["vocab_size"] == 272


@pytest.mark.parametrize("method", ["eagle3", "draft-model"])
def test_an_export_has_the_dtype_of_the_targets_checkpoint_whatever_else_that_holds(method, tmp_path):
    name = tiny.build(tmp_path / "target")
    tiny.stock(name).bfloat16().save_pretrained(name)
    (tmp_path / "target" / "generation_config.json").write_text('{"temperature": 0.6, "eos_token_id": 1}')
    assert config_of(exported(load_target(name), tmp_path, method, "sglang")[1])["dtype"] == "bfloat16"


def test_the_launch_commands(target, llama, medusa, tmp_path):
    words = shlex.split(exported(target, tmp_path / "a", "eagle3", "vllm")[1].command)
    assert words[:4] == ["vllm", "serve", llama, "--speculative-config"]
    assert json.loads(words[4]) == {
        "method": "eagle3",
        "model": str(tmp_path / "a" / "out"),
        "num_speculative_tokens": 3,
    }
    assert exported(target, tmp_path / "b", "dflash", "sglang")[1].command.endswith("--speculative-num-draft-tokens 5")
    command = exported(target, tmp_path / "d", "dflash", "sglang", previous_token_rank=2)[1].command
    assert command.endswith("--speculative-dspark-block-size 4 --speculative-num-draft-tokens 5")
    command = exported(target, tmp_path / "c", "eagle", "sglang", draft_vocab_size=9)[1].command
    assert torch.load(command.split()[-1], weights_only=True) == list(range(9))


@pytest.mark.parametrize(
    ("method", "options", "served", "length"),
    [("dspark", {}, "dspark", 4), ("dflash2", {}, "dflash", 4), ("dflash", {"previous_token_rank": 3}, "dspark", 4)],
)
def test_a_block_drafter_is_served_under_the_engine_s_name_for_it(method, options, served, length, tmp_path):
    target = load_target(tiny.build(tmp_path / "target", "granite"))  # which scales its logits
    source, export = exported(target, tmp_path, method, "vllm", **options)
    asked = json.loads(shlex.split(export.command)[4])
    assert (asked["method"], asked["num_speculative_tokens"]) == (served, length)
    assert config_of(export).get("sample_from_anchor", False) == (method == "dspark")
    torch.testing.assert_close(
        drafted_logits(export.folder, target), drafted_logits(source, target), atol=1e-4, rtol=1e-4
    )


def test_a_run_for_llama_cpp_gets_options_that_it_runs_and_the_commands_to_convert_it(prompts, tmp_path):
    name = tiny.build(tmp_path / "target", num_hidden_layers=4)
    train_drafter(tiny.recipe(name, tmp_path / "run", method="eagle3", engine="llama.cpp", data__sources=prompts))
    export = export_drafter(tmp_path / "run", format="llama.cpp", out=tmp_path / "out", num_speculative_tokens=2)
    first, second, serve = map(shlex.split, export.command.splitlines())
    assert (config_of(export)["fc_norm"], config_of(export)["norm_output"]) == (False, False)
    assert (first[2], second[2:5]) == (name, [str(export.folder), "--target-model-dir", name])
    assert serve[:9] == [
        "llama-server",
        "-m",
        first[-1],
        "-md",
        second[-1],
        "--spec-type",
        "draft-eagle3",
        "--spec-draft-n-max",
        "2",
    ]


def test_a_lora_target_is_served_as_its_base_model_with_the_adapter(llama, tmp_path):
    add_adapter(tiny.stock(llama), Lora(rank=20)).save_pretrained(adapter := str(tmp_path / "adapter"))
    target = load_target(adapter)
    _, export = exported(target, tmp_path / "a", "eagle3", "speculators")
    words = shlex.split(export.command)
    assert words[2] == llama == config_of(export)["speculators_config"]["verifier"]["name_or_path"]
    assert words[5:] == ["--enable-lora", "--lora-modules", f"adapted={adapter}", "--max-lora-rank", "32"]
    command = exported(target, tmp_path / "b", "eagle3", "sglang")[1].command
    assert command.startswith(f"sglang serve --model-path {llama} --enable-lora --lora-paths adapted={adapter} ")


@pytest.mark.parametrize(("method", "name"), [("eagle3", "vllm"), ("draft-model", "vllm"), ("medusa", "draftsmith")])
def test_weights_are_as_readable_as_other_files_and_the_card_has_the_target_s_licence(method, name, tmp_path):
    target = load_target(tiny.build(tmp_path / "target"))
    (tmp_path / "target" / "README.md").write_text("---\nlicense: llama3.1\ntags: [a]\n---\n")
    source, export = exported(target, tmp_path, method, name)
    assert len({file.stat().st_mode for folder in (source, export.folder) for file in folder.iterdir()}) == 1
    assert "\nlicense: llama3.1\n" in (export.folder / "README.md").read_text()


@pytest.mark.parametrize(
    ("family", "name", "methods"),
    [
        ("gemma3_text", "vllm", "draft-model"),
        ("gemma", "vllm", "draft-model, eagle3, dflash, dflash2, dspark"),
        ("qwen2", "sglang", "draft-model, eagle, eagle3"),
    ],
)
def test_a_refusal_recommends_only_methods_that_the_engine_runs_for_that_target(family, name, methods, tmp_path):
    target = load_target(tiny.build(tmp_path / "target", family))
    with pytest.raises(DraftsmithError, match=f"for this target are: {methods}\\.$"):
        exported(target, tmp_path, "dflash", name, mask_token_id=0)


def test_the_suggested_length_is_the_best_measured_one(medusa, tmp_path):
    results = json.loads((medusa / "results.json").read_text())
    results["headline"]["chain"]["conditional_acceptance"] = [0.9, 0.9, 0.01]
    results["costs"] |= {"verify": [1, 1.1, 1.2, 1.3, 1.4], "first_draft_step": 0.1, "further_draft_step": 0}
    (export_drafter(medusa, out=tmp_path / "copy").folder / "results.json").write_text(json.dumps(results))
    assert export_drafter(tmp_path / "copy", format="medusa", out=tmp_path / "out").command.endswith("--speculate 2")


def test_what_an_engine_cannot_run_is_refused_with_the_alternatives(run, target, llama, medusa, tmp_path):
    biased = tiny.random_head(target, tmp_path / "biased", "dflash", previous_token_rank=2)
    last = tiny.random_head(target, tmp_path / "last", "eagle3", taps=[1, 3])
    gpt2 = tiny.build(tmp_path / "gpt2", "gpt2")
    out = ["--out", tmp_path / "out"]
    normed = ["--set", "drafter.norm_output=true"]
    mistakes = {
        "it has no medusa. It fits the formats draftsmith, medusa, vllm-medusa": [
            "export",
            medusa,
            "--format",
            "vllm",
            *out,
        ],
        "it does not support drafter.previous_token_rank": ["export", biased, "--format", "transformers", *out],
        "only layers 1 to 2. It fits the formats draftsmith, vllm, speculators": [
            "export",
            last,
            "--format",
            "sglang",
            *out,
        ],
        "There is no format": ["export", medusa, "--format", "onnx", *out],
        "is not empty": ["export", medusa, "--out", medusa],
        "it does not support drafter.fc_norm": ["export", last, "--format", "llama.cpp", *out],
        "it does not support drafter.norm_output": ["train", "--target", llama, "--engine", "llama.cpp", *normed, *out],
        "4 tokens at most": ["export", medusa, "--num-speculative-tokens", 5, *out],
        "has none": ["export", last, "--hardware", "h100", *out],
        "--base-model": ["export", medusa, "--push", "me/drafter"],
        "layers of a gpt2 model": ["train", "--target", gpt2, "--engine", "vllm", *out],
        "it has no mtp": ["train", "--target", llama, "--method", "mtp", "--engine", "vllm", *out],
    }
    for expected, arguments in mistakes.items():
        status, printed, log = run(*arguments)
        assert (status, printed) == (2, "") and expected in log, log
    assert sorted(entry.name for entry in tmp_path.iterdir()) == ["biased", "gpt2", "last"]


def test_llama_cpp_is_refused_a_selector_whose_scores_outgrow_a_hidden_state(target, tmp_path):
    with pytest.raises(DraftsmithError, match="selector_top_k can be 5 at most"):  # 6 + 6² > 32
        exported(target, tmp_path, "dflash2", "llama.cpp", selector_top_k=6)
