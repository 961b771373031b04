import json
import shlex
from dataclasses import replace
from pathlib import Path

import pytest
from transformers import AutoConfig, FalconH1Config

from draftsmith import Recipe, train_drafter
from draftsmith.decode.batching import memory
from draftsmith.decode.engine import Engine
from draftsmith.decode.sequence import Request
from draftsmith.evaluate.prediction.roofline import Machine
from draftsmith.models.footprint import Work, kv_bytes, transient_bytes
from draftsmith.models.loading.target import load_target
from draftsmith.options.decoding import Sampling
from draftsmith.pipeline.planning.dry_run import Plan, describe_plan
from draftsmith.pipeline.planning.memory import POOL
from draftsmith.pipeline.planning.shapes import usual_context
from draftsmith.pipeline.planning.timing import estimate_rates
from draftsmith.train.batches.corpus import Corpus
from draftsmith.train.recipe_file import parse_assignment
from tests import tiny
from tests.pipeline import large


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("large")


def footprint(root, name, gpus=1, **keys):
    return Plan.of(large.recipe(root, name, **keys), "h100", gpus).footprint


def test_a_dry_run_foresees_the_run_and_writes_nothing(llama, prompts, cache, tmp_path):
    recipe = tiny.recipe(llama, tmp_path / "run", data__sources=prompts)
    plan = describe_plan(recipe)
    assert not cache.exists()
    assert not (tmp_path / "run").exists()

    train_drafter(recipe)
    tokens = sum(Corpus(tmp_path / "run" / "corpus").training.lengths)
    assert int(plan["Tokens"].split()[-1]) == pytest.approx(tokens, rel=0.15)
    assert f"{4 * (32 * 32 + 32):,} trained parameters" in plan["Drafter"]
    assert f"{tiny.stock(llama).num_parameters():,} parameters" in plan["Target"]
    assert "hours" in plan["Time"]


@pytest.mark.parametrize("drafter", [{}, {"method": "draft-model"}, {"target_adapter": {}}])
def test_a_dry_run_plans_for_a_target_that_is_too_large_to_load(drafter, tmp_path):
    name = tiny.build(tmp_path / "target")
    config = json.loads((tmp_path / "target" / "config.json").read_text())
    (tmp_path / "target" / "config.json").write_text(
        json.dumps(config | {"hidden_size": 2**20, "intermediate_size": 2**20})
    )
    plan = describe_plan(tiny.recipe(name, tmp_path / "run", **drafter))
    assert "does not fit" in plan["Time"]
    assert "no one setting is enough" in plan["To fit"]


def test_a_named_gpu_needs_no_weights_and_shows_each_phase_and_the_defaults(run, root, tmp_path):
    name = large.folder(root, large.QWEN)
    assert not list(Path(name).glob("*.safetensors"))
    flags = "--minutes", 60, "--out", tmp_path / "run", "--dry-run", "--hardware", "h100", "--gpus", 8
    status, printed, _ = run("train", "--target", name, *flags)
    lines = {line[:12].strip(): line[12:] for line in printed.splitlines()}
    assert status == 0
    assert "8,190,735,360 parameters in bfloat16" in lines["Target"]
    assert lines["Hardware"].startswith("8 × H100")
    assert "data.max_new_tokens=4096" in lines["Defaults"]
    assert all("target 16.4 GB" in lines[phase] for phase in ("writing", "priming", "training"))
    assert "which fits" in lines["Memory"] and "estimated" in lines["Time"]


def test_a_plan_and_a_prediction_give_the_same_decoding_rate(root):
    planned = footprint(root, large.QWEN)
    lm, h100 = planned.trainee.target.lm, Machine.parse("h100")
    predicted = 1 / h100.seconds(Work.in_engine(lm), 1, 1, usual_context(planned.recipe, lm))
    assert estimate_rates(planned, h100.gpu).decode == pytest.approx(predicted)
    assert predicted == pytest.approx(145, rel=0.05)  # the rate that is published for this model


def test_a_mistake_in_the_hardware_is_named(run, root):
    target = "train", "--target", large.folder(root, large.QWEN)
    planning, split = (*target, "--dry-run", "--hardware", "h100"), "loading.tensor_parallel_size="
    for expected, arguments in {
        "go with --dry-run": (*target, "--gpus", 8),
        "The GPUs are: b200": (*target, "--dry-run", "--hardware", "h1000"),
        "Choose 1 or 2 or 4 or 8": (*planning, "--set", split + "3"),
        "does not divide 6 GPUs": (*planning, "--gpus", 6, "--set", split + "4"),
    }.items():
        status, _, log = run(*arguments)
        assert status == 2 and expected in log


@pytest.mark.parametrize("family", ["qwen3", "gpt2", "deepseek_v3"])
def test_a_token_s_keys_and_values_take_what_the_pool_gives_them(family, tmp_path):
    lm = load_target(tiny.build(tmp_path, family, **({"num_key_value_heads": None} if family == "gpt2" else {}))).lm
    pool = lm.new_pool()
    pool.grow(1)
    assert 16 * kv_bytes(lm) == sum(tensor.nbytes for tensor in pool.tensors.values())


@pytest.mark.parametrize("free", [10**9, 200_000])
def test_the_kv_pool_is_what_the_engine_allocates_whether_or_not_memory_binds(free, target, tmp_path, monkeypatch):
    sizes = {"data__batch_size": 8, "data__max_length": 128, "data__max_new_tokens": 120}
    planned = Plan.of(tiny.recipe(target.identity.id, tmp_path, **sizes)).footprint
    planned = replace(planned, hardware=replace(planned.hardware, memory=planned.target + free))

    monkeypatch.setattr(memory, "free_bytes", lambda _: free)
    engine = Engine(replace(target, eos_ids=frozenset()), slots=8)
    for seed in range(8):
        engine.add(Request(tiny.random_tokens(120, seed), Sampling(max_new_tokens=8)))
    engine.step()
    allocated = sum(tensor.nbytes for tensor in engine.pools[0].tensors.values())
    assert planned.writing()[POOL] == pytest.approx(allocated, rel=0.3 if free > allocated * 4 else 0.05)


def test_splitting_and_quantizing_the_target_are_counted(root):
    vocabulary = 2 * 128_256 * 8192 + 8192
    layers = 70_553_706_496 - vocabulary
    split = footprint(root, large.LLAMA_70B, 8, loading__tensor_parallel_size=4)
    assert split.target == pytest.approx(2 * (vocabulary + layers / 4), rel=1e-4)  # the norms are not split
    assert split.kv_bytes == 80 * 2 * 8 * 128 * 2 / 4
    assert split.writing()[POOL] <= 0.8 * (79 * 2**30 - split.target)
    assert footprint(root, large.LLAMA_70B, 4, loading__device_map="auto").target == 2 * (vocabulary + layers / 4)

    bitsandbytes = {"quant_method": "bitsandbytes", "bnb_4bit_quant_type": "fp4"}
    for bits, settings in (8, bitsandbytes | {"load_in_8bit": True}), (3, {"quant_method": "gptq", "bits": 3}):
        quantized = footprint(root, large.LLAMA, loading__quantization=settings).target
        assert quantized == pytest.approx(2 * 1.05e9 + 6.98e9 * (bits + 0.5) / 8, rel=0.01)


def test_fsdp2_splits_a_draft_model_s_weights_gradients_and_moments(root):
    ddp, fsdp = (
        footprint(root, "llama-3.1-8b-8gpu", 8, train__sharding=kind).training()["drafter and optimiser"]
        for kind in ("ddp", "fsdp2")
    )
    weights, whole = 1_235_814_400, 128_256 * 2048 + 2 * 60_821_504
    assert ddp >= 16 * weights
    assert fsdp == pytest.approx(16 * weights / 8 + 2 * weights + 8 * whole, rel=0.01)


@pytest.mark.parametrize(("name", "gpu", "first"), [(large.LLAMA_70B, "h100", "tensor"), (large.LLAMA, "l4", "")])
def test_a_run_that_will_not_fit_is_told_changes_that_make_it_fit(name, gpu, first, root):
    recipe = large.recipe(root, name)
    plan = describe_plan(recipe, gpu)
    assert "does not fit" in plan["Memory"]
    remedies = plan["To fit"].split("; or ")
    assert len(remedies) >= 2 and first in remedies[0]
    for remedy in remedies:
        settings, _, gpus = remedy.removesuffix(" GPUs").partition(" on ")
        changed = recipe.with_keys(dict(map(parse_assignment, shlex.split(settings)[1::2])))
        assert Plan.of(changed, gpu, int(gpus or 1)).footprint.fits()


@pytest.mark.parametrize("name", large.GPU_RECIPES)
def test_a_bundled_recipe_fits_its_gpus(name, root):
    assert footprint(root, name, large.gpus(name)).fits()


def footprint_of(tmp_path, family, **keys):
    AutoConfig.for_model(family).save_pretrained(tmp_path)
    tiny.byte_tokenizer().save_pretrained(tmp_path)
    return Plan.of(Recipe.load(None, {"target": str(tmp_path), **keys}), "h200", 4).footprint


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        pytest.param(
            "falcon_h1",
            {"loading.tensor_parallel_size": 4},
            marks=pytest.mark.skipif(not FalconH1Config.base_model_tp_plan, reason="transformers has no plan for it"),
        ),
        ("qwen3_next", {"loading.quantization": {"quant_method": "bitsandbytes", "load_in_4bit": True}}),
    ],
)
def test_weights_that_a_plan_or_a_quantizer_leaves_alone_are_counted_whole(family, keys, tmp_path):
    assert footprint_of(tmp_path, family, **keys).target > 0.95 * footprint_of(tmp_path, family).target


@pytest.mark.parametrize(
    ("family", "tracked"), [("kimi_linear", 26.9e9), ("granitemoehybrid", 9.9e9), ("llama4_text", 10e9)]
)
def test_layers_that_take_more_than_an_mlp_are_counted(family, tracked, tmp_path):
    """`tracked` is the peak of one such module on the meta device, over 8,192 tokens."""
    assert 8192 * transient_bytes(footprint_of(tmp_path, family).trainee.target.lm) == pytest.approx(tracked, rel=0.2)
