"""What the printed commands say of windows, loads, sampling and versions."""

import json
import shlex

import pytest
import torch
import yaml

from draftsmith import DraftsmithError, Recipe, estimate_speedup, export_drafter, sweep_drafters, train_drafter
from draftsmith.evaluate.prediction.cost_model import CostModel
from draftsmith.evaluate.prediction.loads import capped, schedule_of, when_to_stop
from draftsmith.evaluate.results import Evaluation
from draftsmith.formats.design import Design
from draftsmith.formats.folder import DrafterFolder
from draftsmith.heads.methods.eagle3 import Eagle3Options
from draftsmith.models.loading.adapters import Lora, add_adapter
from draftsmith.models.loading.target import load_target
from draftsmith.pipeline.planning.plan import check_serving
from tests import tiny

SLOW_ARITHMETIC = "1e9,4e9"  # On it, a tiny model's pass is bound by its arithmetic once there are a few requests.


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    return load_target(tiny.build(tmp_path_factory.mktemp("deep"), num_hidden_layers=8))


@pytest.fixture(scope="module")
def sampling_run(deep, prompts, tmp_path_factory):
    """A run on a CPU that names no engine, for traffic that samples."""
    folder = tmp_path_factory.mktemp("sampling")
    keys = {"data__sources": prompts, "data__test_prompts": 5, "data__validation_prompts": 1, "data__temperature": 1.0}
    keys |= {"data__cache_dir": str(folder / "cache"), "data__max_new_tokens": 24, "train__steps": 20}
    train_drafter(tiny.recipe(deep.identity.id, folder / "run", method="eagle3", **keys))
    return folder / "run"


def speculative_config(export):
    words = shlex.split(export.command)
    return json.loads(words[words.index("--speculative-config") + 1])


def test_a_schedule_shortens_the_chain_with_the_load_and_then_turns_it_off():
    def model(load):
        return CostModel([0.6], 0.05, 0.05, [1 + load / 50 * extra for extra in range(9)])

    schedule = schedule_of(model, [1, 8, 16, 64])
    assert [tuple(load.values()) for load in schedule] == [(1, 3), (2, 2), (9, 1), (17, 0)]
    assert when_to_stop(schedule) == "Above 16 concurrent requests, speculation should be off."
    assert (capped(schedule, 1), capped(schedule[:1], None)) == ({1: 1, 17: 0}, {})


def test_an_export_from_a_cpu_assumes_the_gpu_that_eval_does(sampling_run, run, tmp_path):
    status, _, log = run("export", sampling_run, "--format", "vllm", "--batch-size", 8, "--out", tmp_path / "out")
    assert status == 0 and "with 8 requests at a time" in log and "the roofline of H100" in log


def test_vllm_gets_a_length_for_each_load_and_sampled_drafts(sampling_run, tmp_path):
    chain = Evaluation.load(sampling_run).credited["chain"]
    assert chain["sampled"]["mean_accepted_length"] > chain["mean_accepted_length"]
    export = export_drafter(sampling_run, format="vllm", out=tmp_path / "out", hardware=SLOW_ARITHMETIC)
    config = speculative_config(export)
    starts, ends, lengths = zip(*config["num_speculative_tokens_per_batch_size"], strict=True)
    assert starts == (1, *(end + 1 for end in ends[:-1]))
    assert (max(lengths), lengths[-1]) == (config["num_speculative_tokens"], 0)
    assert (config["draft_sample_method"], config["rejection_sample_method"]) == ("probabilistic", "block")
    assert export.oldest_engine == "vLLM 0.25"
    assert f"Above {starts[-1] - 1} concurrent requests" in (export.folder / "README.md").read_text()
    assert len(yaml.safe_load((export.folder / "alerts.yml").read_text())["groups"][0]["rules"]) == 2

    predicted = estimate_speedup(sampling_run, engine="vllm").mean_accepted_length(1)
    assert predicted == pytest.approx(1 + chain["sampled"]["cumulative_acceptance"][0])
    fixed = export_drafter(sampling_run, format="vllm", out=tmp_path / "fixed", num_speculative_tokens=2)
    assert "num_speculative_tokens_per_batch_size" not in speculative_config(fixed)


def test_sglang_gets_its_adaptive_file_and_room_for_the_load(sampling_run, tmp_path):
    export = export_drafter(sampling_run, format="sglang", out=tmp_path / "out", hardware=SLOW_ARITHMETIC)
    words = shlex.split(export.command)
    assert words[words.index("--speculative-adaptive-config") + 1] == str(tmp_path / "out" / "adaptive.json")
    steps = [slot["candidate_steps"] for slot in json.loads((tmp_path / "out" / "adaptive.json").read_text()).values()]
    assert [int(words[words.index("--speculative-num-steps") + 1])] in steps and steps[-1] == [0]
    assert {"--speculative-adaptive", "--speculative-use-block-verification"} <= set(words)
    assert "--max-running-requests" not in words
    busy = export_drafter(sampling_run, format="sglang", out=tmp_path / "busy", batch_size=128)
    assert "--max-running-requests 128" in busy.command


def test_sglang_gets_no_schedule_for_a_lora_target(sampling_run, deep, tmp_path):
    add_adapter(tiny.stock(deep.identity.id), Lora(rank=2, modules=["v_proj"])).save_pretrained(tmp_path / "adapter")
    flags = {"target": tmp_path / "adapter", "hardware": SLOW_ARITHMETIC}
    command = export_drafter(sampling_run, format="sglang", out=tmp_path / "out", **flags).command
    assert "--enable-lora" in command and "adaptive" not in command


@pytest.mark.parametrize(
    ("method", "name", "options", "oldest"),
    [
        ("eagle3", "vllm", {"num_layers": 2}, "vLLM 0.22"),
        ("eagle3", "speculators", {"num_layers": 2}, "vLLM 0.22"),
        ("eagle3", "sglang", {"num_layers": 2}, "SGLang 0.5.12"),
        ("dflash", "vllm", {"num_layers": 2, "window_layers": [0], "causal_layers": [0]}, "vLLM 0.28"),
        ("dspark", "sglang", {}, "SGLang 0.5.17"),
        ("dspark", "llama.cpp", {"causal_layers": [0]}, "llama.cpp commit 0c1e57098"),
    ],
)
def test_a_windowed_head_is_exported_with_its_window(method, name, options, oldest, deep, tmp_path):
    """The export's own check drafts after 24 tokens, and so fails if the window of 10 is lost."""
    source = tiny.random_head(deep, tmp_path / "source", method, sliding_window=10, **options)
    export = export_drafter(source, format=name, out=tmp_path / "out")
    read = DrafterFolder.open(str(export.folder)).options
    assert read["sliding_window"] == 10 and read.items() >= options.items() and export.oldest_engine == oldest
    assert ("--speculative-draft-window-size 9" in export.command) == ((method, name) == ("eagle3", "sglang"))


@pytest.mark.parametrize("method", ["dflash", "dspark"])
def test_a_block_drafter_for_gemma_reads_its_matrices_as_engines_do(method, prompts, tmp_path):
    target = load_target(tiny.build(tmp_path / "target", "gemma4_text", final_logit_softcapping=5.0))
    keys = {"method": method, "engine": "vllm", "data__sources": prompts, "train__steps": 1}
    train_drafter(tiny.recipe(target.identity.id, tmp_path / "run", **keys))
    export = export_drafter(tmp_path / "run", format="vllm", out=tmp_path / "out")
    head, tokens = DrafterFolder.open(str(export.folder)).load(target, torch.float32), torch.arange(5)
    assert torch.equal(head.embed(tokens), target.lm.model.get_input_embeddings().weight[:5])
    assert not torch.equal(head.embed(tokens), target.lm.embed(tokens)) and head.output.softcap is None


def test_one_head_is_trained_for_several_engines(deep, prompts, tmp_path):
    keys = {"method": "eagle3", "engine": "sglang, llama.cpp", "data__sources": prompts, "train__steps": 0}
    train_drafter(tiny.recipe(deep.identity.id, tmp_path / "run", **keys))
    for name in "sglang", "llama.cpp":
        assert export_drafter(tmp_path / "run", format=name, out=tmp_path / name).oldest_engine
    with pytest.raises(DraftsmithError, match=r"llama\.cpp cannot run this drafter: it has no eagle"):
        check_serving(Recipe.load(None, {"target": "any", "method": "eagle", "engine": "vllm,llama.cpp"}), None)
    with pytest.raises(DraftsmithError, match="unknown engine 'tgi'"):
        Recipe.load(None, {"target": "any", "engine": "vllm,tgi"})


def test_a_refusal_names_the_flag_that_avoids_it():
    reason = Design("eagle3", Eagle3Options(), False).obstacle("llama.cpp")
    assert reason.startswith("it does not support drafter.fc_norm, which `train --engine llama.cpp` turns off")


def test_a_config_alone_tells_what_each_method_could_gain(run, tmp_path):
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "vocab_size": 128256}
    config = {"model_type": "llama", "num_attention_heads": 64, "num_key_value_heads": 8, **sizes}
    (tmp_path / "config.json").write_text(json.dumps(config))
    found = estimate_speedup(target=tmp_path, hardware="8xh200")
    assert {"eagle3", "dspark"} <= found.by_method.keys() and "8 × H200" in found.basis
    for by_load in found.by_method.values():
        assert by_load[1].speedup() > by_load[128].speedup() and by_load[1].break_even < by_load[128].break_even
        assert by_load[128].at_acceptance(by_load[128].break_even).speedup() == pytest.approx(1, abs=0.011)
    assert "breaks even at" in run("estimate", "--target", tmp_path, "--hardware", "8xh200")[1]
    assert "cannot hold" in run("estimate", "--target", tmp_path, "--hardware", "1xl4")[2]


def test_a_sweep_predicts_for_an_engine_and_its_hardware(sampling_run, prompts, tmp_path):
    asked = {"data": prompts, "limit": 6, "num_speculative_tokens": [1, 2], "batch_size": [1, 256]}
    sweep = sweep_drafters(sampling_run, out=tmp_path / "out", engine="vllm", hardware=SLOW_ARITHMETIC, **asked)
    alone, _, busy, _ = sweep.results
    assert alone["predicted_speedup"] > 1 > busy["predicted_speedup"] and "roofline" in alone["basis"]
    assert ["--format vllm" in best["flags"] for best in sweep.recommended()] == [True, False]
    with pytest.raises(DraftsmithError, match="differs in engine"):
        sweep_drafters(sampling_run, out=tmp_path / "out", acceptance_only=True, **asked)
