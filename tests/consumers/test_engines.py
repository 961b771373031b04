"""Exports in real engines, started by the commands that `export` prints. `make test-engines` runs these.

VLLM names a `vllm` executable. LLAMA_SERVER names a `llama-server`, and LLAMA_CPP the source folder that has its
converter. Block verification and some block drafters need Triton, and VLLM_WITH_TRITON names a `vllm` that has it. All
run in float32, where a drafter's choices are ours.
"""

import os
import shlex
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest

from draftsmith import Recipe, evaluate_drafter, export_drafter, train_drafter
from draftsmith.models.loading.adapters import Lora, add_adapter
from draftsmith.models.loading.checkpoint import lineage
from draftsmith.models.loading.target import load_target
from tests import tiny
from tests.consumers.test_vllm import LOOPBACK, QUIET

VLLM, LLAMA_SERVER, LLAMA_CPP = map(os.environ.get, ("VLLM", "LLAMA_SERVER", "LLAMA_CPP"))
VLLM_WITH_TRITON = os.environ.get("VLLM_WITH_TRITON")
SMALL = ["--dtype", "float32", "--enforce-eager", "--max-model-len", "512"]
WINDOW = {"drafter.sliding_window": 24}  # Every prompt is longer.
TARGET = "HuggingFaceTB/SmolLM2-135M-Instruct"  # llama.cpp converts only tokenizers that it knows
TOPICS = "rivers", "bread", "chess", "winter", "bicycles", "glass", "owls", "maps", "tides", "clocks"


def downloaded(name):
    load_target(name)
    return str(lineage(name)[0].folder)


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """Gives a primed head, or the target itself as a draft model, with the command that serves it."""
    folder, target = tmp_path_factory.mktemp("engines"), downloaded(TARGET)
    rows = [{"prompt": f"{ask} {topic}."} for ask in ("Write about", "List facts on", "Describe") for topic in TOPICS]
    data = {"data.sources": tiny.write_rows(folder / "prompts.jsonl", rows), "data.cache_dir": str(folder / "cache")}
    data |= {"data.max_new_tokens": 32, "data.validation_prompts": 2, "data.test_prompts": 1, "train.steps": 2}

    def export(method, engine, with_lora=False, keys=None, **flags):
        run, own = Path(tempfile.mkdtemp(dir=folder)) / "run", target
        if with_lora:
            adapted = add_adapter(tiny.stock(target), Lora(rank=4, modules=["v_proj"]))
            for name, weight in adapted.named_parameters():
                if "lora_B" in name:
                    weight.data.normal_(0, 0.02)
            adapted.save_pretrained(own := str(folder / "adapter"))
        if method != "draft-model":
            named = {"target": own, "method": method, "engine": engine, "out": str(run)}
            train_drafter(Recipe.load(None, data | named | (keys or {})))
        source = target if method == "draft-model" else run
        engine = engine.split(",")[-1]
        types = {"file_type": "F32", "drafter_file_type": "F32"} if engine == "llama.cpp" else {}
        flags = types | (flags or {"num_speculative_tokens": 4})
        return own, export_drafter(source, target=own, format=engine, out=f"{run}-export", **flags)

    return export


@contextmanager
def started(words, folder):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    words = [*words, "--host", "127.0.0.1", "--port", str(port)]
    with subprocess.Popen(words, cwd=folder, env=os.environ | QUIET | LOOPBACK) as server:
        try:
            while not is_up(url := f"http://127.0.0.1:{port}"):
                assert server.poll() is None, "the engine did not start"
                time.sleep(0.5)
            yield url
        finally:
            server.terminate()


def is_up(url):
    try:
        return httpx.get(f"{url}/health").is_success
    except httpx.TransportError:
        return False


def assert_equal_rounds(target, export, url, folder):
    prompts = tiny.write_rows(folder / "asked.jsonl", [{"prompt": f"Say something on {each}."} for each in TOPICS[:4]])
    found = evaluate_drafter(export.folder, target=target, data=prompts, max_new_tokens=32, endpoint=url)
    assert (found.served["num_speculative_tokens"], found.served["tokens"]) == (4, found.tokens)
    assert found.served["rounds"] == found.rounds < found.tokens


@pytest.mark.skipif(not VLLM, reason="set VLLM")
@pytest.mark.parametrize(
    ("method", "with_lora"),
    [*((method, False) for method in ("eagle3", "eagle", "dflash", "draft-model")), ("eagle3", True)],
)
def test_vllm_takes_as_many_rounds_as_we_do(method, with_lora, exported, tmp_path):
    target, export = exported(method, "vllm", with_lora)
    with started([VLLM, *shlex.split(export.command)[1:], *SMALL], tmp_path) as url:
        assert_equal_rounds(target, export, url, tmp_path)


def after_a_long_prompt(url, target, export, folder):
    """The window hides the text that the answer repeats, so an engine that ignored it would take fewer rounds."""
    text = "Owls hunt at night, and their soft feathers let them fly without a sound. They swallow their prey whole."
    filler = " ".join(f"Ignore the {topic}." for topic in TOPICS)
    rows = [{"prompt": f'"{text}" {filler} {ask} the sentences in quotes.'} for ask in ("Repeat", "Copy", "Quote")]
    prompts = tiny.write_rows(folder / "long.jsonl", rows)
    found = evaluate_drafter(export.folder, target=target, data=prompts, max_new_tokens=40, endpoint=url)
    assert found.served["tokens"] == found.tokens and found.served["rounds"] == found.rounds < found.tokens


@pytest.mark.skipif(not VLLM, reason="set VLLM")
@pytest.mark.parametrize(("method", "layers"), [("eagle3", 2), ("dflash", 1)])
def test_vllm_keeps_to_a_drafter_s_window(method, layers, exported, tmp_path):
    target, export = exported(method, "vllm", keys=WINDOW | {"drafter.num_layers": layers, "train.steps": 10})
    with started([VLLM, *shlex.split(export.command)[1:], *SMALL], tmp_path) as url:
        after_a_long_prompt(url, target, export, tmp_path)
        assert_equal_rounds(target, export, url, tmp_path)


@pytest.mark.skipif(not VLLM_WITH_TRITON, reason="set VLLM_WITH_TRITON")
def test_vllm_follows_a_schedule_and_samples_drafts_as_we_predict(exported, tmp_path):
    keys = {"data.temperature": 0.7, "data.test_prompts": 5, "data.validation_prompts": 1, "train.steps": 20}
    target, export = exported("eagle3", "vllm", keys=keys, hardware="h100")
    assert "per_batch_size" in export.command and '"block"' in export.command
    rows = [{"prompt": f"{ask} {topic}."} for ask in ("Say something on", "Explain") for topic in TOPICS]
    words = [VLLM_WITH_TRITON, *shlex.split(export.command)[1:], *SMALL, "--max-num-batched-tokens", "128"]
    with started([*words, "--max-num-seqs", "4"], tmp_path) as url:
        prompts = tiny.write_rows(tmp_path / "asked.jsonl", rows)
        found = evaluate_drafter(export.folder, target=target, data=prompts, max_new_tokens=24, endpoint=url)
    low, high = found.chain["sampled"]["intervals"]["mean_accepted_length"]
    print(f"vLLM has τ = {found.served['mean_accepted_length']:.2f}, and we predict {low:.2f} to {high:.2f}.")
    assert found.served["num_speculative_tokens"] > 1  # With one draft token, block verification changes nothing.
    # The engine wrote other answers, so its figure is as uncertain as ours.
    assert abs(found.served["mean_accepted_length"] - (low + high) / 2) < 2**0.5 * (high - low) / 2


@pytest.mark.skipif(not (LLAMA_SERVER and LLAMA_CPP), reason="set LLAMA_SERVER and LLAMA_CPP")
@pytest.mark.parametrize(
    ("method", "keys"),
    [*((method, {}) for method in ("eagle3", "dflash", "dspark", "dflash2", "draft-model")), ("dspark", WINDOW)],
)
def test_llama_cpp_takes_as_many_rounds_as_we_do(method, keys, exported, tmp_path):
    target, export = exported(method, "vllm,llama.cpp" if method == "eagle3" else "llama.cpp", keys=keys)
    *conversions, serve = map(shlex.split, export.command.splitlines())
    for _, script, *arguments in conversions:
        subprocess.run([sys.executable, Path(LLAMA_CPP) / script, *arguments], cwd=tmp_path, check=True)
    exact = [word for flag in ("-ctk", "-ctv", "-ctkd", "-ctvd") for word in (flag, "f32")]
    with started([LLAMA_SERVER, *serve[1:], *exact, "-fa", "off", "-c", "1024", "-t", "1"], tmp_path) as url:
        assert_equal_rounds(target, export, url, tmp_path)
        if keys:
            after_a_long_prompt(url, target, export, tmp_path)
