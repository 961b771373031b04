"""Whole runs with a served teacher. The server is started by the command that the dry run prints."""

import json
import shutil
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from draftsmith import Decoder, DraftsmithError, evaluate_drafter, export_drafter, train_drafter
from draftsmith.errors import TeacherLost
from draftsmith.pipeline.planning.dry_run import Plan, describe_plan
from tests import tiny
from tests.evaluate.test_served import LENGTH, engine, vllm
from tests.models.test_outer_layers import edit_config
from tests.pipeline import large
from tests.teacher_server import TeacherServer, files_in

NO_SERVER_YET = "http://127.0.0.1:1"


def serve(stack, recipe, model, count=1, **changes):
    """Return the recipe with servers that run `model`, and those servers."""
    shared = {"teacher.shared_dir": str(Path(recipe.out).parent / "shared")}
    command = describe_plan(recipe.with_keys(shared | {"teacher.endpoints": NO_SERVER_YET}))["  start"]
    servers = [
        stack.enter_context(TeacherServer.started_by(command, model=model, **changes).running()) for _ in range(count)
    ]
    return recipe.with_keys(shared | {"teacher.endpoints": [server.url for server in servers]}), *servers


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture(scope="module")
def hollow(llama, tmp_path_factory):
    """The tiny Llama without the weights of its layers, so that any attempt to load them fails."""
    folder = Path(shutil.copytree(llama, tmp_path_factory.mktemp("hollow") / "llama"))
    weights = load_file(folder / "model.safetensors")
    save_file({name: weights[name] for name in weights if ".layers." not in name}, folder / "model.safetensors")
    return str(folder)


def losses(folder):
    return [entry["loss"] for entry in tiny.metrics(folder) if "loss" in entry]


@pytest.mark.parametrize(
    "keys",
    [
        {"method": "eagle3"},
        {"method": "medusa", "data__features": "online"},
        pytest.param({"method": "dflash", "data__answers": "dataset"}, marks=pytest.mark.exhaustive),
        pytest.param({"method": "eagle"}, marks=pytest.mark.exhaustive),
        pytest.param({"method": "draft-model", "drafter__student": "fresh"}, marks=pytest.mark.exhaustive),
    ],
    ids=str,
)
def test_a_served_teacher_gives_the_local_one_s_losses_and_acceptance(keys, stack, llama, hollow, tmp_path):
    turns = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    rows = [{"messages": [{"role": "user", "content": str(index)}, turns[1], *turns]} for index in range(20)]
    keys = {"data__sources": tiny.write_rows(tmp_path / "rows.jsonl", rows), "data__max_length": 120} | keys
    recipe, _ = serve(stack, tiny.recipe(hollow, tmp_path / "served", **keys), llama, context=256)
    served, local = train_drafter(recipe), train_drafter(tiny.recipe(llama, tmp_path / "local", **keys))

    assert losses(tmp_path / "served") == pytest.approx(losses(tmp_path / "local"), abs=1e-3)
    assert (served.chain["rounds"], served.chain["tokens"]) == (local.chain["rounds"], local.chain["tokens"])
    assert served.speedup is None
    assert files_in(recipe.teacher.folder) == []


@pytest.mark.exhaustive
def test_without_data_the_server_writes_the_prompts_too(stack, llama, hollow, tmp_path):
    """They are sampled, and a server draws other tokens from a seed than we do, so the losses cannot be compared."""
    recipe, server = serve(stack, tiny.recipe(hollow, tmp_path / "run", data__sources=[], data__max_length=120), llama)
    training = train_drafter(recipe).training
    sampled = [request for request in server.requests if request.get("temperature") == 1]
    assert len(sampled) >= training["self_written_rows"] == training["rows"] > 0


@pytest.fixture(scope="module")
def unknown(llama, prompts, tmp_path_factory):
    """A finished run for a target whose architecture transformers does not know, and its server."""
    root = tmp_path_factory.mktemp("unknown")
    target = Path(shutil.copytree(llama, root / "target"))
    edit_config(target, model_type="mystery", architectures=["MysteryForCausalLM"])
    data = {"data__sources": prompts, "data__test_prompts": 8, "data__cache_dir": str(root / "cache")}
    with ExitStack() as stack:
        recipe, server = serve(stack, tiny.recipe(str(target), root / "run", method="eagle3", **data), llama)
        yield recipe, server, train_drafter(recipe)


def test_an_unknown_architecture_is_pointed_here_and_then_trains_with_a_prediction(unknown, tmp_path):
    recipe, _, results = unknown
    with pytest.raises(DraftsmithError, match="train with --endpoint"):
        train_drafter(recipe.with_keys({"teacher.endpoints": [], "out": str(tmp_path / "run")}))
    assert results.chain["rounds"] > 0
    assert (results.deployment["engine"], results.deployment["basis"]) == ("vllm", "the roofline of H100")


def test_its_drafter_exports_without_the_target(unknown, llama, tmp_path):
    export = export_drafter(unknown[0].out, format="vllm", out=tmp_path / "out")
    assert export.command.startswith(f"vllm serve {unknown[0].target} ")
    plain, drafted = (
        Decoder.from_pretrained(llama, name).generate("a", max_new_tokens=8) for name in ("none", export.folder)
    )
    assert drafted.token_ids == plain.token_ids


def test_eval_replays_on_a_teacher_whether_or_not_its_names_say_so(unknown, stack, llama, run):
    recipe, server, results = unknown
    silent = stack.enter_context(TeacherServer(llama, server.layers, server.folder).running())
    for url in server.url, silent.url:
        again = evaluate_drafter(recipe.out, endpoint=url)
        assert (again.chain["rounds"], again.served) == (results.chain["rounds"], None)
    assert files_in(server.folder) == []
    status, _, log = run("eval", recipe.out)
    assert status == 2 and "Give --endpoint" in log


def test_eval_reads_an_engine_s_counters_without_the_target(unknown, llama, run, tmp_path):
    drafter = unknown[0].out
    with engine(Decoder.from_pretrained(llama, drafter, num_speculative_tokens=LENGTH, lookup=False), vllm) as url:
        status, printed, _ = run("eval", drafter, "--endpoint", url, "--out", tmp_path / "out")
    found = json.loads((tmp_path / "out" / "results.json").read_text())
    ours = evaluate_drafter(drafter, target=llama, num_speculative_tokens=LENGTH, lookup=False, acceptance_only=True)
    assert (status, found["served"]["alone"], found["tokens"]) == (0, True, ours.tokens)
    assert found["rounds"] == ours.rounds
    assert "vLLM makes" in printed and "Draftsmith's decoder" not in printed


@pytest.mark.parametrize("lost_after", [8, 22], ids=["writing", "training"])
def test_a_run_that_loses_its_servers_resumes_to_the_same_weights(lost_after, stack, llama, prompts, tmp_path):
    keys = {"data__sources": prompts, "data__features": "online", "train__steps": 12, "teacher__wait_minutes": 0}
    whole, server = serve(stack, tiny.recipe(llama, tmp_path / "whole", drafter__prime=False, **keys), llama)
    train_drafter(whole)

    broken = whole.with_keys({"out": str(tmp_path / "broken"), "data.cache_dir": str(tmp_path / "other-cache")})
    server.requests.clear()
    server.on_request = lambda _: setattr(server, "is_down", len(server.requests) >= lost_after)
    with pytest.raises(TeacherLost, match="run the same command again"):
        train_drafter(broken)
    server.on_request, server.is_down = lambda _: None, False
    train_drafter(broken)
    torch.testing.assert_close(*(load_file(tmp_path / name / "model.safetensors") for name in ("whole", "broken")))


def test_an_example_whose_states_are_never_finite_does_not_end_the_run(stack, llama, prompts, tmp_path, capsys):
    recipe, server = serve(
        stack, tiny.recipe(llama, tmp_path / "run", data__sources=prompts, data__features="online"), llama
    )
    fetched = []

    def spoil_the_first_example(reply, tensors):
        if len(reply["choices"][0]["token_ids"]) == 1:
            fetched.append(tensors["token_ids"].tolist())
            tensors["hidden_states"].div_(fetched[-1] != fetched[0])

    server.tamper = spoil_the_first_example
    train_drafter(recipe)
    assert "so it is left out" in capsys.readouterr().err
    assert all(0 < loss < 100 for loss in losses(tmp_path / "run"))


@pytest.mark.exhaustive
def test_a_timed_run_compares_methods_on_two_servers_and_then_trains_longer(
    stack, llama, hollow, prompts, tmp_path, capsys
):
    keys = {"method": "auto", "minutes": 0.2, "data__sources": prompts, "data__batch_size": 4}
    recipe, *servers = serve(stack, tiny.recipe(hollow, tmp_path / "run", **keys), llama, count=2)
    methods = train_drafter(recipe).training["methods"]
    assert {standing["basis"] for standing in methods} == {"the roofline of H100"}
    assert all(len(server.requests) > 2 for server in servers)
    assert "is the bottleneck" in capsys.readouterr().err
    assert train_drafter(recipe.with_keys({"minutes": 0.4})).training["continued"]["prompts"] == 2


@pytest.mark.parametrize(
    ("keys", "problem"),
    [
        ({"method": "draft-model", "drafter__student": "cut"}, "A cut student is made of the target's layers"),
        ({"target_adapter": {"rank": 2}}, "target_adapter trains the target's layers"),
        ({"method": "native-mtp"}, "native-mtp is built like the target's layers"),
        ({"loading__device_map": "auto"}, "the servers quantize and split the target"),
    ],
)
def test_what_needs_the_layers_is_refused_before_anything_is_read(keys, problem, tmp_path):
    recipe = tiny.recipe("no/such-model", tmp_path / "run", teacher__endpoints=NO_SERVER_YET, **keys)
    for attempt in train_drafter, describe_plan:
        with pytest.raises(DraftsmithError, match=problem):
            attempt(recipe)


def test_the_flags_name_several_servers_and_the_dry_run_needs_none_of_them(run, hollow, cache):
    urls = ["--endpoint", NO_SERVER_YET, "--endpoint", "http://127.0.0.1:2"]
    status, printed, _ = run("train", "--target", hollow, *urls, "--dry-run")
    assert (status, printed.count("vllm serve"), cache.exists()) == (0, 2, False)
    assert '"eagle_aux_hidden_state_layer_ids": [1, 2, 3]' in printed and "--port 2 " in printed


def test_deepseek_s_trainer_is_planned_apart_from_its_server(tmp_path):
    recipe = large.recipe(tmp_path, "deepseek-v3-served-8gpu")
    plan, footprint = describe_plan(recipe, "h200", 16, nodes=2), Plan.of(recipe, "h200", 16).footprint
    assert footprint.fits()
    assert footprint.target == 2 * 7168 * (2 * 129280 + 1)
    assert "Each server needs 8 × H200" in plan["Teacher"] and "on 2 machines" in plan["Hardware"]
    # Each GPU holds a token's whole latent cache and its four hidden states, beside an eighth of the weights.
    free, token = 0.9 * footprint.hardware.gpu.memory - 673e9 / 8, 2 * (61 * 576 + 4 * 7168)
    assert footprint.server.sequences(32768, 2 * 4 * 7168) == pytest.approx(free / 32768 / token, rel=0.05)
    assert "of each machine's RAM" in plan["  in transit"]
    assert "--tensor-parallel-size 8" in plan["  start"] and "[2, 30, 58, 61]" in plan["  start"]


def test_a_local_plan_for_deepseek_points_to_a_server(tmp_path):
    recipe = large.recipe(tmp_path, large.DEEPSEEK)
    assert "--endpoint" in describe_plan(recipe, "h200", 16)["Or"]
    for key, value, problem in ("tensor_parallel_size", 16, "a quantized target"), ("device_map", "auto", "are on 2"):
        with pytest.raises(DraftsmithError, match=f"{problem}.*--endpoint"):
            describe_plan(recipe.with_keys({f"loading.{key}": value}), "h200", 16)
