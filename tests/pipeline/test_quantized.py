"""Targets whose checkpoint is quantized already, or that are quantized on loading."""

import json
import shutil
from pathlib import Path

import pytest

from draftsmith import DraftsmithError
from draftsmith.models.footprint import Work
from draftsmith.models.loading import quantization
from draftsmith.models.loading.target import load_target
from draftsmith.options.loading import Loading
from draftsmith.pipeline.planning.dry_run import Plan, describe_plan
from draftsmith.pipeline.run.choosing import candidates
from tests import tiny
from tests.pipeline import large

FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
FOUR_BITS = {"quant_method": "bitsandbytes", "load_in_4bit": True}


def compressed(bits, kind, **more):
    group = {"targets": ["Linear"], "weights": {"num_bits": bits, "type": kind}}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}, **more}


def quantized(name, folder, settings):
    """A plan reads only the config."""
    config = Path(shutil.copytree(name, folder)) / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"quantization_config": settings}))
    return str(folder)


@pytest.mark.parametrize(
    ("keys", "refusal"),
    [
        ({"method": "draft-model"}, "derived from a quantized target"),
        ({"method": "draft-model", "drafter__student": "fresh"}, "derived from a quantized target"),
        ({"target_adapter": {}}, "not quantized"),
    ],
)
def test_what_needs_plain_weights_is_refused_for_a_quantized_checkpoint(keys, refusal, llama, tmp_path):
    recipe = tiny.recipe(quantized(llama, tmp_path / "target", FP8), tmp_path / "run", **keys)
    with pytest.raises(DraftsmithError, match=refusal):
        Plan.of(recipe, "h100")


def test_a_comparison_leaves_out_the_student_that_cannot_be_cut(llama, tmp_path):
    def methods(name, loaded, **keys):
        target = load_target(name, Loading().shapes_only()) if loaded else None
        return [each.method for each in candidates(tiny.recipe(name, tmp_path, method="auto", **keys), target)]

    *heads, last = methods(llama, True)
    assert last == "draft-model"
    assert methods(llama, True, loading__quantization=FOUR_BITS) == heads
    assert methods(quantized(llama, tmp_path / "target", FP8), True) == heads
    assert last not in methods(llama, False, loading__quantization=FOUR_BITS)


@pytest.mark.parametrize(
    ("settings", "gpu", "has_kernels", "bits"),
    [
        (compressed(4, "int"), "h100", True, 16),
        (compressed(8, "float"), "h100", True, 16),
        (compressed(8, "float", use_optimized_inference=True), "h100", True, 8.5),
        (compressed(8, "float", use_optimized_inference=True), "a100", True, 16),
        (FP8, "l40s", True, 8.5),
        (FP8, "a100", True, 16),
        (FP8 | {"dequantize": True}, "h100", True, 16),
        ({"quant_method": "mxfp4"}, "h100", True, 4.5),
        ({"quant_method": "mxfp4"}, "h100", False, 16),
        ({"quant_method": "awq", "bits": 4}, "a100", False, 4.5),
    ],
)
def test_a_plan_counts_the_weights_as_they_will_lie_in_memory(settings, gpu, has_kernels, bits, tmp_path, monkeypatch):
    monkeypatch.setattr(quantization, "is_kernels_available", lambda: has_kernels)
    monkeypatch.setattr(quantization, "is_triton_available", lambda _: True)
    name = quantized(tiny.build(tmp_path / "plain"), tmp_path / "target", settings)
    footprint = Plan.of(tiny.recipe(name, tmp_path / "run"), gpu).footprint
    layer = 2 * 32 * 32 + 2 * 32 * 16 + 3 * 32 * 48 + 2 * 32
    assert footprint.layer_bytes == 3 * layer * bits / 8


@pytest.mark.parametrize(
    ("settings", "bits"),
    [
        *(({"quant_method": "gptq", "bits": bits}, bits) for bits in (2, 3, 4, 8)),
        ({"quant_method": "awq", "bits": 4}, 4),
        ({"quant_method": "mxfp4"}, 4),
        (FOUR_BITS, 4),
        (FP8, 8),
        (compressed(3, "int"), 3),
        (
            compressed(4, "int")
            | {"config_groups": {"a": {"input_activations": {"num_bits": 8}, "weights": {"num_bits": 4}}}},
            4,
        ),
    ],
)
def test_the_roofline_reads_the_layers_at_their_stored_width(settings, bits, llama, tmp_path):
    name = quantized(llama, tmp_path / "target", settings)
    work = Work.in_engine(load_target(name, Loading(dtype="bfloat16").shapes_only()).lm)
    layer = 2 * 32 * 32 + 2 * 32 * 16 + 3 * 32 * 48 + 2 * 32
    assert work.weights_read() == 3 * layer * bits / 8 + 258 * 32 * 2


@pytest.mark.exhaustive
def test_a_70b_in_packed_four_bits_does_not_pass_for_one_h100(tmp_path):
    name = quantized(large.folder(tmp_path, large.LLAMA_70B), tmp_path / "target", compressed(4, "int"))
    plan = describe_plan(tiny.recipe(name, tmp_path / "run"), "h100")
    assert "expands its quantized layers" in plan["Target"]
    assert "does not fit" in plan["Memory"] and "bitsandbytes" not in plan["To fit"]
