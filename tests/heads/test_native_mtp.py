"""A target's own MTP module. The reference is the stock model of one layer that it is made from."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from draftsmith import Decoder, DraftsmithError, export_drafter, train_drafter
from draftsmith.data.rows import Example
from draftsmith.formats.folder import DrafterFolder
from draftsmith.heads.batch import Batch
from draftsmith.heads.chain import chain_logits
from draftsmith.models.loading.native_mtp import MtpCheckpoint
from draftsmith.models.loading.target import load_target
from draftsmith.models.model import Features
from draftsmith.options.loading import Loading
from draftsmith.pipeline.run.choosing import candidates
from draftsmith.train.trainee import Trainee
from tests import tiny
from tests.formats.drafts import drafted_logits

EXPERTS = {"moe_intermediate_size": 16, "num_experts_per_tok": 2}
ROUTED = EXPERTS | {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 0}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 64}
FAMILIES = {
    "qwen3_5_text": {},
    "qwen3_5_moe_text": tiny.HYBRIDS["qwen3_next"],
    "qwen3_next": {},
    "deepseek_v3": ROUTED | {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}},  # which scales scores
    "glm4_moe": ROUTED | {"head_dim": 16, "attention_bias": True, "use_qk_norm": True},
    "glm4_moe_lite": tiny.FAMILIES["deepseek_v3"] | ROUTED,
}


def with_mtp(folder, family, dtype=torch.float32):
    """Returns the target, and the function that its module computes."""
    name, settings = tiny.build(folder / "target", family, **FAMILIES[family]), FAMILIES[family]
    is_qwen = family.startswith("qwen")
    layer = {"layer_types": ["full_attention"]} if is_qwen else {"mlp_layer_types": ["sparse"]}
    tiny.build(folder / "one", family, seed=1, noise=0.05, **settings | layer | {"num_hidden_layers": 1})
    one, gains, joining = tiny.stock(folder / "one").model, torch.rand(2, 32), 0.2 * torch.randn(32, 64)
    prefix, parts = "model.layers.3.", ("enorm", "hnorm", "eh_proj", "shared_head.norm")
    if is_qwen:
        prefix, parts = "mtp.", ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "norm")
    module = {
        f"{prefix}{part}.weight": tensor.detach().clone()
        for part, tensor in zip(parts, (*gains, joining, one.norm.weight), strict=True)
    }
    for key, tensor in load_file(folder / "one" / "model.safetensors").items():
        if ".layers.0." in key:
            module[prefix + "layers.0." * is_qwen + key.partition(".layers.0.")[2]] = tensor
    save_file({key: tensor.to(dtype) for key, tensor in module.items()}, Path(name) / "mtp.safetensors")

    def reference(embedded, hidden):
        normed = [torch.rms_norm(each, [32], eps=one.config.rms_norm_eps) for each in (embedded, hidden)]
        joined = torch.cat(normed, dim=-1) * (gains + is_qwen).flatten()
        return one(inputs_embeds=(joined @ joining.T)[None], use_cache=False).last_hidden_state[0]

    return name, reference


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_it_drafts_as_the_stock_layer_does_and_leaves_the_output_alone(family, tmp_path):
    name, reference = with_mtp(tmp_path, family)
    target, model, tokens = load_target(name), tiny.stock(name), tiny.random_tokens(12)
    embedded = model.model.embed_tokens(torch.tensor(tokens[1:]))
    states = model.model(torch.tensor([tokens[:9]]), use_cache=False).last_hidden_state[0]
    for length in 9, 10, 11:
        states = torch.cat([states, reference(embedded[:length], states)[-1:]])

    head = DrafterFolder.open("native-mtp").load(target, torch.float32)
    drafted = chain_logits(head, tokens[:10], target.lm.forward_full([tokens[:9]]), tokens[10:])
    torch.testing.assert_close(drafted, model.lm_head(states[9:]), atol=1e-3, rtol=1e-3)
    decoder = Decoder.from_pretrained(name, "native-mtp", tree_size=5, lookup=False)
    assert decoder.generate(tokens, max_new_tokens=6).token_ids == tiny.greedy(model, tokens, 6)


@pytest.mark.parametrize(("family", "engine"), [("qwen3_5_text", "vllm"), ("deepseek_v3", "sglang")])
@pytest.mark.exhaustive
def test_it_is_fine_tuned_and_written_back_into_a_copy_of_the_target(family, engine, prompts, tmp_path):
    name, _ = with_mtp(tmp_path, family, torch.bfloat16)
    settings = {"train__steps": 20, "train__learning_rate": 0.01, "train__validate_every": 20, "data__rows": 3}
    train_drafter(tiny.recipe(name, run := tmp_path / "run", method="native-mtp", data__sources=prompts, **settings))
    losses = [line["loss"] for line in tiny.metrics(run) if "loss" in line]
    assert losses[-1] < losses[0] / 2

    done = export_drafter(run, format=engine, out=(out := tmp_path / "export"))
    before, after = (load_file(Path(each) / "mtp.safetensors") for each in (name, out))
    assert {key: each.dtype for key, each in before.items()} == {key: each.dtype for key, each in after.items()}
    kept = {key for key in before if torch.equal(before[key], after[key])}
    assert kept == {key for key in before if ".experts." in key or "e_score" in key}
    assert (out / "model.safetensors").samefile(Path(name) / "model.safetensors")
    assert str(out) in done.command and name not in done.command
    own, trained = drafted_logits("native-mtp", load_target(str(out))), drafted_logits(run, load_target(name))
    assert 0 < (own - trained).abs().max() < 0.05 * trained.abs().max()  # by the rounding to bfloat16


def test_fp8_blocks_are_read_and_written_back(target, tmp_path):
    scales, matrix = torch.tensor([[1.0, 2], [4, 8]]), torch.ones(6, 7).to(torch.float8_e4m3fn)
    save_file({"mtp.fc.weight": matrix, "mtp.fc.weight_scale_inv": scales}, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": {"weight_block_size": [4, 4]}}))
    checkpoint = MtpCheckpoint.find(tmp_path, type("Config", (), {"model_type": "qwen3_next", "num_hidden_layers": 2}))
    ((name, read),) = checkpoint.tensors()
    assert read[[0, 3, 3, 4, 5], [0, 3, 4, 3, 6]].tolist() == [1, 1, 2, 4, 8]
    trained = {name: 1000 * read * (1 + torch.rand(6, 7))}
    assert checkpoint.as_stored(trained)[name].dtype == matrix.dtype
    torch.testing.assert_close(checkpoint.rounded(trained), trained, rtol=2**-4, atol=0)


def test_only_a_checkpoint_that_has_the_whole_module_gets_it(llama, tmp_path):
    name, _ = with_mtp(tmp_path, "qwen3_5_text")
    assert candidates(tiny.recipe(name, tmp_path, method="auto"), load_target(name))[0].method == "native-mtp"
    module = load_file(file := Path(name) / "mtp.safetensors")
    save_file({key: tensor.clone() for key, tensor in module.items() if "q_proj" not in key}, tmp_path / "part")
    (tmp_path / "part").replace(file)
    with pytest.raises(DraftsmithError, match=r"lacks layer\.self_attn\.q_proj"):
        Decoder.from_pretrained(name, "native-mtp")
    file.unlink()
    for each in name, llama:
        with pytest.raises(DraftsmithError, match="no MTP module of its own"):
            Decoder.from_pretrained(each, "native-mtp")


@pytest.mark.parametrize("family", ["deepseek_v3", "qwen3_next"])
@pytest.mark.parametrize("precision", ["bf16", "fp32"])
def test_in_training_its_frozen_experts_keep_the_targets_half_precision(family, precision, tmp_path):
    name, _ = with_mtp(tmp_path, family, torch.bfloat16)
    target, example = load_target(name, Loading(dtype="bfloat16")), Example(tuple(range(2, 14)), (True,) * 12)
    trainee = Trainee(tiny.recipe(name, tmp_path, method="native-mtp", train__precision=precision), target)
    features = Features.join(target.lm.features([example.tokens[:-1]], ()))
    with trainee.autocast():
        loss = trainee(Batch.pack([example], features, 1.0), 0)
    loss.backward()

    experts = list(trainee.drafter.layer.mlp.experts.parameters())
    assert {(each.dtype, each.grad) for each in experts} == {(torch.bfloat16, None)}
    assert {each.dtype for each in trainee.trained().values()} == {torch.float32}
    assert trainee.drafter.layer.mlp.gate.weight.grad.any()  # which only the experts' outputs can give it
