"""Real vLLM as the teacher, started by the command that the dry run prints. `make test-engines` runs these.

VLLM names a `vllm` executable. Its stock connector needs CUDA, so for a CPU build VLLM_CONNECTOR names a subclass that
does not, as `module:Class`.
"""

import json
import os
import shlex
from contextlib import contextmanager
from pathlib import Path

import pytest

from draftsmith import DraftsmithError, Recipe, evaluate_drafter, export_drafter, train_drafter
from draftsmith.pipeline.planning.dry_run import describe_plan
from tests import tiny
from tests.consumers.test_engines import TARGET, TOPICS, VLLM, downloaded, started
from tests.models.test_outer_layers import edit_config
from tests.pipeline.test_served_run import NO_SERVER_YET, losses
from tests.teacher_server import files_in

pytestmark = pytest.mark.skipif(not VLLM, reason="set VLLM")
EXACT = "--dtype", "float32", "--enforce-eager"


def recipe_for(target, folder, **keys):
    asks = "Write about", "List facts on", "Describe", "Tell a story of"
    rows = [{"prompt": f"{ask} {topic}."} for ask in asks for topic in TOPICS]
    keys |= {"target": target, "out": str(folder / "served"), "engine": "vllm", "loading.dtype": "float32"}
    keys |= {"data.sources": tiny.write_rows(folder / "prompts.jsonl", rows), "data.cache_dir": str(folder / "cache")}
    keys |= {"data.max_new_tokens": 32, "data.max_length": 128, "data.validation_prompts": 2, "data.test_prompts": 6}
    return Recipe.load(None, keys | {"data.dtype": "float32", "train.precision": "fp32", "train.steps": 4})


@contextmanager
def taught_by_vllm(recipe, folder):
    keys = {"teacher.shared_dir": str(folder / "shared"), "teacher.endpoints": NO_SERVER_YET}
    words = shlex.split(describe_plan(recipe.with_keys(keys))["  start"])
    if connector := os.environ.get("VLLM_CONNECTOR"):
        names = dict(zip(("kv_connector_module_path", "kv_connector"), connector.split(":"), strict=True))
        words[-1] = json.dumps(json.loads(words[-1]) | names)
    with started([VLLM, *words[1:], *EXACT], folder) as url:
        yield recipe.with_keys(keys | {"teacher.endpoints": url})
    assert files_in(folder / "shared") == []


def assert_served_as_predicted(recipe, results, folder):
    export = export_drafter(recipe.out, format="vllm", out=folder / "export", num_speculative_tokens=4)
    with started([VLLM, *shlex.split(export.command)[1:], *EXACT, "--max-model-len", "256"], folder) as url:
        served = evaluate_drafter(recipe.out, endpoint=url).served
    assert (served["rounds"], served["tokens"]) == (results.chain["rounds"], results.chain["tokens"])
    assert served["accepted"] > 0


def test_vllm_teaches_as_the_local_target_does_and_serves_the_head_as_predicted(tmp_path):
    recipe = recipe_for(downloaded(TARGET), tmp_path)
    with taught_by_vllm(recipe, tmp_path) as served:
        results = train_drafter(served)
    train_drafter(recipe.with_keys({"out": str(tmp_path / "local")}))
    assert losses(tmp_path / "served") == pytest.approx(losses(tmp_path / "local"), abs=1e-3)
    assert_served_as_predicted(recipe, results, tmp_path)


def test_an_architecture_that_only_vllm_knows_trains_is_measured_and_exports(tmp_path):
    """MiniCPM has Llama's tensors, but scales its embedding, its residuals and its logits."""
    shape = {"hidden_size": 128, "num_hidden_layers": 6, "num_attention_heads": 2, "num_key_value_heads": 2}
    target = Path(tiny.build(tmp_path / "target", max_position_embeddings=256, **shape))
    (target / "configuration.py").write_text(
        "from transformers import PretrainedConfig\nclass Config(PretrainedConfig):\n    model_type = 'minicpm'\n"
    )
    names = {"model_type": "minicpm", "architectures": ["MiniCPMForCausalLM"]}
    scales = {"scale_emb": 1, "scale_depth": 1.4, "dim_model_base": 64}
    edit_config(target, auto_map={"AutoConfig": "configuration.Config"}, **names, **scales)
    recipe = recipe_for(str(target), tmp_path, **{"loading.trust_remote_code": True})
    with pytest.raises(DraftsmithError, match="train with --endpoint"):
        train_drafter(recipe)
    with taught_by_vllm(recipe, tmp_path) as served:
        results = train_drafter(served)
    assert results.chain["rounds"] > 0 and results.deployment["engine"] == "vllm"
    export = export_drafter(recipe.out, format="vllm", out=tmp_path / "export")
    assert export.command.startswith(f"vllm serve {target} --trust-remote-code ")
