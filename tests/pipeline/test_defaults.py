import json
import random
from itertools import islice

import pytest

from draftsmith import DraftsmithError, Recipe, train_drafter
from draftsmith.data.records.traffic import Traffic
from draftsmith.models.hardware import Hardware
from draftsmith.pipeline.planning.defaults import choose_defaults, defaults_for, with_defaults
from draftsmith.pipeline.planning.dry_run import Plan
from draftsmith.train.batches.order import global_batches
from draftsmith.train.batches.packing import Packer
from tests import tiny
from tests.pipeline import large


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("large")


def sized(root, name, gpus, gpu="h100", **keys):
    return Plan.of(large.recipe(root, name, **keys), gpu, gpus).footprint.recipe


def planned_steps(recipe, lengths, ranks, padded):
    """The tokens in each row of some steps, as the loop plans them, and the tokens that a row has room for."""
    train = recipe.train
    packer = Packer.of(lengths, [each - 50 for each in lengths], train.micro_batch_tokens, 1.0, padded)
    steps = (packer.rows(batch, ranks) for batch in islice(global_batches(lengths, train.batch_tokens, 0), 20))
    return [[sum(lengths[at] for at in row) for row in rows] for rows in steps], packer.shape.tokens


def test_one_cpu_and_a_version_1_run_keep_the_schema_s_defaults(target, root):
    assert choose_defaults(Recipe(target=target.identity.id, minutes=60), target, 1, None) == {"train.epochs": 8}
    assert choose_defaults(Recipe(target=target.identity.id), target, 8, {}) == {}
    plan = Plan.of(large.recipe(root, large.QWEN), "h100", 8)
    assert defaults_for(plan.given, plan.shapes, plan.footprint.hardware, {}) == {}


@pytest.mark.parametrize(
    ("gpu", "traffic", "keys", "expected"),
    [
        (None, Traffic(0.6, 4096, 3000, 800), {}, (0.6, 1000, 4000)),
        (None, Traffic(0.6, 100), {"data__temperature": 0}, (0, 100, 2048)),
        (None, Traffic(None, None, 100, 20), {"data__max_new_tokens": 7}, (0, 7, 2048)),
        ("h100", Traffic(1.0, 16_000, 6000, 4000), {}, (1.0, 5000, 11_000)),
        ("h100", Traffic(1.0, 32_768), {"minutes": 20}, (1.0, 4096, 8192)),  # halved until the time allows it
    ],
)
def test_a_run_follows_the_logs_unless_told_otherwise(gpu, traffic, keys, expected, root):
    data = Plan.of(large.recipe(root, large.QWEN, data__sources="logs", **keys), gpu, 1, traffic).footprint.recipe.data
    assert (data.temperature, data.max_new_tokens, data.max_length) == expected


def test_no_cpu_rank_idles(target):
    recipe = Recipe(target=target.identity.id)
    assert min(planned_steps(recipe, [1500] * 500, 8, padded=False)[0][0]) == 0  # at the schema's defaults
    recipe = with_defaults(recipe, choose_defaults(recipe, target, 8, None))
    for length in 1500, 2048, 300:
        steps, _ = planned_steps(recipe, [length] * 500, 8, padded=False)
        assert all(len(rows) == 8 and min(rows) for rows in steps)


@pytest.mark.parametrize(
    ("name", "gpus", "keys"),
    [
        (large.QWEN, 8, {}),
        (large.QWEN, 8, {"minutes": 60}),
        (large.QWEN, 1, {"minutes": 60}),
        (large.LLAMA, 8, {"minutes": 60}),
        (large.LLAMA, 8, {"train__batch_tokens": 50_000}),
    ],
)
def test_no_gpu_idles_and_rows_are_well_filled(name, gpus, keys, root):
    recipe, draw = sized(root, name, gpus, **keys), random.Random(0)
    for lengths in [1500] * 500, [draw.randint(100, recipe.data.max_length) for _ in range(500)]:
        steps, room = planned_steps(recipe, lengths, gpus, padded=True)
        rows = [row for step in steps for row in step]
        assert min(rows) > 0
        assert sum(rows) / (len(rows) * room) > (0.75 if "train__batch_tokens" in keys else 0.8)


@pytest.mark.parametrize("gpus", [1, 8])
def test_an_hour_for_a_reasoning_model_has_long_answers_and_enough_steps(gpus, root):
    recipe = sized(root, large.QWEN, gpus, minutes=60)
    data, train = recipe.data, recipe.train
    # 24 minutes each of writing and of training, at 20,000 tokens/s and at least 5,000 on one H100.
    steps = 24 * 60 * 20_000 * gpus / train.batch_tokens
    assert 1500 < steps < 5000
    assert train.warmup_steps < steps / 10 and 3 < steps / train.validate_every < 20
    assert 4096 <= data.max_new_tokens < data.max_length
    assert data.max_new_tokens * data.batch_size / 5000 < 24 * 60 / 4
    assert 128 <= data.batch_size <= 0.8 * (84.8e9 - 16.4e9) / (147_456 * data.max_new_tokens / 2)


def test_the_choices_follow_the_budget_the_card_and_the_template(root):
    hour, brief = (sized(root, large.QWEN, 1, minutes=minutes) for minutes in (60, 5))
    assert brief.data.max_new_tokens < hour.data.max_new_tokens
    assert brief.train.batch_tokens < hour.train.batch_tokens
    gain = (hour.train.batch_tokens / brief.train.batch_tokens) ** 0.5
    assert hour.train.learning_rate / brief.train.learning_rate == pytest.approx(gain, rel=0.05)

    small = sized(root, large.QWEN, 1, "l40s")
    assert small.data.batch_size < hour.data.batch_size
    assert sized(root, large.QWEN, 1, chat__template_args={"enable_thinking": False}).data.max_new_tokens == 1024

    blocks = [sized(root, large.QWEN, gpus, method="dflash", minutes=60).options for gpus in (1, 8)]
    assert [(each.num_layers, each.block_size) for each in blocks] == [(2, 8), (5, 16)]


def test_a_key_that_is_given_is_never_chosen_even_at_its_default(root):
    given = {
        "train__batch_tokens": 1024,
        "train__learning_rate": None,
        "data__max_new_tokens": 256,
        "drafter__unroll": 2,
    }
    chosen = Plan.of(large.recipe(root, large.QWEN, **given), "h100", 8).chosen
    assert "data.batch_size" in chosen
    assert not chosen.keys() & {key.replace("__", ".") for key in given}


def test_a_drafter_that_is_trained_further_keeps_its_size(root):
    chosen = Plan.of(large.recipe(root, large.QWEN, method="dflash", init_from="some/head"), "h100").chosen
    assert chosen and not any(key.startswith("drafter.") for key in chosen)


def test_a_resumed_run_keeps_what_it_trains_and_rearranges_the_work(root, target):
    plan = Plan.of(large.recipe(root, large.QWEN, minutes=60), "h100", 8)
    recipe, stored = plan.given, json.loads(json.dumps(plan.chosen))
    assert defaults_for(recipe, plan.shapes, plan.footprint.hardware, stored) == stored

    moved = defaults_for(recipe, plan.shapes, Hardware.named("a100-40gb", 32), stored)
    assert {key for key in stored if moved[key] != stored[key]} == {"data.batch_size", "train.micro_batch_tokens"}
    on_a_cpu = choose_defaults(recipe, target, 1, stored)
    assert on_a_cpu["train.batch_tokens"] == stored["train.batch_tokens"] and "data.batch_size" not in on_a_cpu

    assert "data.batch_size" not in choose_defaults(recipe.with_keys({"data.batch_size": 3}), target, 1, stored)
    with pytest.raises(DraftsmithError, match=r"train\.batch_tokens chosen as \d+, so it cannot go on with 1024"):
        choose_defaults(recipe.with_keys({"train.batch_tokens": 1024}), target, 1, stored)


def test_a_run_trains_with_its_choices_and_stores_them(llama, prompts, tmp_path, monkeypatch):
    monkeypatch.setattr(Hardware, "like", lambda device, devices: Hardware.named("h100", devices))
    data = {"sources": prompts, "rows": 8, "max_new_tokens": 8, "test_prompts": 2}
    train_drafter(Recipe.load(None, {"target": llama, "out": str(tmp_path / "run"), "data": data, "train.steps": 2}))

    stored = json.loads((tmp_path / "run" / "run.json").read_text())["defaults"]
    repeat = Recipe.load(tmp_path / "run" / "recipe.yaml").given()
    assert stored["drafter.unroll"] == 4 and stored.items() <= repeat.items()
    assert "validation/acceptance_4" in tiny.metrics(tmp_path / "run")[0]


def test_a_brief_cpu_run_writes_fewer_prompts_to_hold_out(target):
    def chosen(**keys):
        found = choose_defaults(Recipe.load(None, {"target": target.identity.id} | keys), target, 1, None)
        return {key: value for key, value in found.items() if key.startswith("data.")}

    assert chosen(minutes=3) == {"data.validation_prompts": 4, "data.test_prompts": 12}
    assert chosen(**{"minutes": 3, "data.test_prompts": 30}) == {"data.validation_prompts": 4}
    assert chosen(minutes=5) == {}


def test_a_wide_target_on_a_cpu_gets_a_lean_head_and_a_step_that_suits_it(root):
    on_cpu, on_gpu = (sized(root, large.QWEN, 1, gpu, engine="llama.cpp") for gpu in (None, "h100"))
    assert (on_cpu.options.intermediate_size, on_gpu.options.intermediate_size) == (4096, None)
    assert (on_cpu.train.batch_tokens, on_cpu.train.muon_block) == (4096, 256)
    for recipe in on_cpu, on_gpu:
        train = recipe.train
        assert train.learning_rate == pytest.approx(
            2e-3 * (min(16_384, train.batch_tokens) / 1024) ** 0.5 * 576 / 4096, rel=0.05
        )
        assert train.batch_tokens / 32 < train.muon_block <= train.batch_tokens / 16
        assert recipe.options.norm_before_fc and recipe.options.norm_before_residual
