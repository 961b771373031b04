import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from draftsmith import DraftsmithError
from draftsmith.errors import UnsupportedModel
from draftsmith.models.loading.dequantize import dequantized
from draftsmith.models.loading.outer_layers import load_outer_layers
from draftsmith.models.loading.target import load_target
from draftsmith.options.loading import Loading
from tests import tiny
from tests.teacher_server import TeacherServer

TOKENS = tiny.random_tokens(9)
ROWS, WIDTH, GROUP = 24, 64, 16


def edit_config(folder, **changes):
    file = Path(folder) / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))
    return str(folder)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {}),
        ("llama", {"tie_word_embeddings": True}),
        ("gemma2", {}),  # It scales its embeddings, scales its norm by 1 + weight, and caps its logits.
        ("granite", {}),
        ("gpt2", {}),
        ("gpt_neox", {}),
        ("lfm2", {}),
        ("gemma3", {}),
        ("qwen3_5", {}),
        ("jamba", {"num_experts": 2, "attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False}),
    ],
)
@torch.no_grad()
def test_the_outer_layers_give_the_stock_embeddings_and_logits(family, settings, tmp_path):
    name = tiny.build(tmp_path, family, noise=0.05, **settings)
    lm, stock = load_outer_layers(name, Loading()).lm, tiny.stock(name)
    last, ids = TeacherServer(stock, [3], tmp_path).states(TOKENS)[:, 0], torch.tensor(TOKENS)
    torch.testing.assert_close(lm.output(lm.final_norm(last)), stock(ids[None], use_cache=False).logits[0])
    torch.testing.assert_close(lm.embed(ids), stock.get_input_embeddings()(ids))
    assert all(weight.is_meta for weight in lm.layers.parameters())
    with pytest.raises(DraftsmithError, match="needs the target's layers"):
        lm.forward_full([TOKENS])


def test_the_identity_is_that_of_the_whole_target(llama, target):
    outer = load_outer_layers(llama, Loading())
    assert (outer.identity, outer.eos_ids) == (target.identity, target.eos_ids)


def test_only_the_shards_of_the_outer_layers_are_needed(llama, tmp_path):
    tiny.stock(llama).save_pretrained(tmp_path, max_shard_size="20kB")
    tiny.byte_tokenizer().save_pretrained(tmp_path)
    shards = json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"]
    unneeded = set(shards.values()) - {file for name, file in shards.items() if ".layers." not in name}
    for file in unneeded:
        (tmp_path / file).unlink()
    assert unneeded
    assert torch.equal(
        load_outer_layers(str(tmp_path), Loading()).lm.output.projection.weight, tiny.stock(llama).lm_head.weight
    )
    (tmp_path / shards["lm_head.weight"]).unlink()
    with pytest.raises(DraftsmithError, match=r"lacks model-.*which holds lm_head"):
        load_outer_layers(str(tmp_path), Loading())


def test_a_model_with_a_type_of_its_own_and_a_known_architecture_gets_that_architecture(tmp_path):
    name = edit_config(tiny.build(tmp_path, "deepseek_v3"), model_type="its_own")
    assert type(load_outer_layers(name, Loading()).lm.model).__name__ == "DeepseekV3ForCausalLM"


def test_an_unknown_model_is_outlined_from_its_config_without_running_its_code(tmp_path):
    tiny.build(tmp_path)
    sizes = {"n_embd": 32, "n_layer": 3, "n_head": 4, "padded_vocab_size": 258, "dim_model_base": 8, "eos_token_id": 1}
    code = {"auto_map": {"AutoConfig": "own.Config"}, "model_type": "novel", "architectures": ["NovelForCausalLM"]}
    (tmp_path / "config.json").write_text(json.dumps(sizes | code | {"n_routed_experts": 4, "num_experts_per_tok": 2}))
    (tmp_path / "own.py").write_text("raise SystemExit")
    with pytest.raises(DraftsmithError, match="code of its own"):
        load_target(str(tmp_path))
    target = load_outer_layers(str(tmp_path), Loading())
    assert (target.identity.num_layers, target.lm.width, target.lm.output.scale) == (3, 32, 0.25)
    (tmp_path / "config.json").write_text(json.dumps(code))
    with pytest.raises(DraftsmithError, match="does not give hidden_size"):
        load_outer_layers(str(tmp_path), Loading())


@pytest.mark.parametrize("code", ["from transformers import Gone", "{}['default']", "CONFIG"])
def test_a_model_whose_own_code_fails_is_unsupported_and_not_a_crash(code, tmp_path):
    config = "import transformers\nclass Config(transformers.PretrainedConfig):\n    model_type = 'novel'"
    name = tiny.build(tmp_path)
    edit_config(tmp_path, auto_map={"AutoConfig": "own.Config"}, model_type="novel")
    (tmp_path / "own.py").write_text(code.replace("CONFIG", config))
    with pytest.raises(UnsupportedModel, match="brings does not run here"):
        load_target(name, Loading(trust_remote_code=True))


def test_a_quantized_output_layer_is_expanded_and_an_unknown_format_is_refused(tmp_path):
    name, file = tiny.build(tmp_path), tmp_path / "model.safetensors"
    tensors = load_file(file)
    scale = tensors["lm_head.weight"].abs().amax(dim=1, keepdim=True) / 127
    whole = (tensors["lm_head.weight"] / scale).round().to(torch.int8)
    save_file(tensors | {"lm_head.weight": whole, "lm_head.weight_scale": scale}, file)
    assert torch.equal(load_outer_layers(name, Loading()).lm.output.projection.weight, whole * scale)
    save_file(tensors | {"lm_head.weight": whole, "lm_head.SCB": scale}, file)
    with pytest.raises(DraftsmithError, match=r"format that we cannot read \(SCB, weight\)"):
        load_outer_layers(name, Loading())


def words(fields, bits=4, order=None, word=32):
    """Pack each row with Python's integers, the first field in the lowest bits."""
    count = word // bits
    order = order or range(count)
    rows = [
        [sum(row[start + at] << bits * place for place, at in enumerate(order)) for start in range(0, len(row), count)]
        for row in fields.tolist()
    ]
    return torch.tensor(rows).to(torch.int32 if word == 32 else torch.uint8)


def formats():
    draws = torch.Generator().manual_seed(0)
    fields, zeros = (torch.randint(16, [ROWS, size], generator=draws) for size in (WIDTH, WIDTH // GROUP))
    scales = torch.rand(ROWS, WIDTH // GROUP, generator=draws).half()
    by_group = torch.arange(WIDTH) // GROUP
    shuffled = by_group[torch.randperm(WIDTH, generator=draws)]

    def affine(groups):
        return (fields - zeros[:, groups]) * scales.float()[:, groups]

    packed = {"weight_packed": words(fields), "weight_scale": scales}
    yield "symmetric int4", packed, {}, (fields - 8) * scales.float()[:, by_group]
    asymmetric = packed | {"weight_zero_point": words(zeros.T).T, "weight_g_idx": shuffled}
    yield "asymmetric int4", asymmetric, {}, affine(shuffled)
    gptq = {"qweight": words(fields).T, "scales": scales.T, "g_idx": shuffled}
    yield "gptq", gptq | {"qzeros": words((zeros.T - 1) % 16)}, {}, affine(shuffled)
    yield "gptq_v2", gptq | {"qzeros": words(zeros.T)}, {"checkpoint_format": "gptq_v2"}, affine(shuffled)
    awq = {
        name: words(found.T, order=[0, 2, 4, 6, 1, 3, 5, 7])
        for name, found in {"qweight": fields, "qzeros": zeros}.items()
    }
    yield "awq", awq | {"scales": scales.T}, {}, affine(by_group)

    exponent, mantissa = fields >> 1 & 3, fields & 1
    fp4 = torch.where(exponent > 0, (1 + mantissa / 2) * 2.0 ** (exponent - 1), mantissa / 2) * (1 - 2 * (fields >> 3))
    nibbles, small = words(fields, word=8), scales.to(torch.float8_e4m3fn)
    expected = fp4 * small.float()[:, by_group] / 4
    yield (
        "nvfp4",
        {"weight_packed": nibbles, "weight_scale": small, "weight_global_scale": torch.tensor([4.0])},
        {},
        expected,
    )
    yield "modelopt", {"weight": nibbles, "weight_scale": small, "weight_scale_2": torch.tensor(0.25)}, {}, expected
    yield (
        "mxfp4",
        {"weight_packed": nibbles, "weight_scale": (120 + zeros).byte()},
        {},
        fp4 * 2.0 ** (zeros - 7)[:, by_group],
    )

    fp8, blocks = fp4.to(torch.float8_e4m3fn), scales[:2].float()  # The second block of rows is half as tall.
    expected = fp4 * blocks[torch.arange(ROWS) // GROUP][:, by_group]
    yield "block fp8", {"weight": fp8, "weight_scale_inv": blocks}, {"weight_block_size": [GROUP, GROUP]}, expected
    yield "fp8", {"weight": fp8, "weight_scale": torch.tensor(0.5), "input_scale": torch.tensor(9.0)}, {}, fp4 / 2


@pytest.mark.parametrize(
    ("tensors", "settings", "expected"), [pytest.param(*rest, id=name) for name, *rest in formats()]
)
def test_each_format_is_expanded_to_the_numbers_that_were_packed(tensors, settings, expected):
    torch.testing.assert_close(dequantized(tensors, WIDTH, settings), expected)
