"""Costs that are measured in an engine, against a stand-in for llama-server whose clock follows known costs."""

import json
import shlex
from dataclasses import replace
from itertools import cycle, takewhile
from operator import eq

import pytest

from draftsmith import DraftsmithError, Evaluation, estimate_speedup, evaluate_drafter, export_drafter, train_drafter
from draftsmith.evaluate.prediction.engine_costs import EngineCosts
from draftsmith.formats.engines.llama_cpp import LLAMA_CPP
from draftsmith.models.loading.target import load_target
from tests import tiny
from tests.loopback import serving

PASSES = {"BF16": [1, 1.08, 1.28, 1.32, 1.33, 1.35, 1.6, 1.64, 1.7], "Q8_0": [1, 2, 2.5, 3, 4.2, 4.2, 4.2, 4.2, 4.6]}
PLAIN_MS, STEP, LENGTH = 120, 0.04, 3
HEAD = {"taps": [1, 2, 3], "fc_norm": False, "norm_output": False}


def true_cost(length, file_type="BF16"):
    return length * STEP + PASSES[file_type][length] * (1 + STEP)


def server(file_type="BF16", drafts=(LENGTH,), caches=True):
    """Its rounds draft each of `drafts` in turn, and accept nothing. With none it is a server without a drafter."""
    cached, counted, step = [], {"drafts": 0, "draft_tokens": 0, "accepted_tokens": 0}, STEP * bool(drafts)

    def answer(method, path, headers, body):
        if path == "/metrics":
            counters = counted | {f'accepted_tokens_per_pos_total{{position="{at}"}}': 0 for at in range(LENGTH)}
            return 200, "\n".join(f"llamacpp:spec_decode_num_{name} {n}" for name, n in counters.items()).encode()
        if method == "GET":
            return 200, {"data": [{"id": "target.gguf"}], "model_ftype": file_type}
        asked, passes = json.loads(body), [PLAIN_MS * (1 + step) * each for each in PASSES[file_type]]
        new = max(1, len(asked["prompt"]) - sum(takewhile(bool, map(eq, cached, asked["prompt"]))))
        cached[:] = asked["prompt"] if caches else []
        timings = [{"prompt_n": new, "prompt_ms": passes[min(new, 9) - 1], "predicted_n": 1, "predicted_ms": 0.001}]
        for done, drafted in zip(range(1, asked["max_tokens"]), cycle(drafts or [0]), strict=False):
            steps, drafted = min(drafted + 1, LENGTH), min(drafted, asked["max_tokens"] - done - 1)
            counted.update(drafts=counted["drafts"] + bool(drafted), draft_tokens=counted["draft_tokens"] + drafted)
            more = {"predicted_n": 1, "predicted_ms": passes[drafted] + steps * step * PLAIN_MS, "draft_n": drafted}
            timings.append(timings[-1] | {key: timings[-1].get(key, 0) + value for key, value in more.items()})
        if asked.get("stream"):
            events = [*(json.dumps({"timings": each}) for each in timings), "[DONE]"]
            return 200, "".join(f"data: {each}\n\n" for each in events).encode()
        return 200, {"usage": {"completion_tokens": len(timings)}, "timings": timings[-1]}

    return serving(answer)


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    return load_target(tiny.build(tmp_path_factory.mktemp("deep"), num_hidden_layers=4))


def train(target, prompts, folder, **keys):
    keys |= {"method": "eagle3", "engine": "llama.cpp", "data__sources": prompts}
    return train_drafter(tiny.recipe(target.identity.id, folder / "run", data__cache_dir=str(folder / "cache"), **keys))


@pytest.fixture(scope="module")
def untrained(deep, prompts, tmp_path_factory):
    train(deep, prompts, folder := tmp_path_factory.mktemp("untrained"), train__steps=0)
    return folder / "run"


@pytest.fixture(scope="module")
def trained(deep, prompts, tmp_path_factory):
    """A run whose results are made to say that 60% of its tokens were accepted."""
    found = train(deep, prompts, folder := tmp_path_factory.mktemp("trained"), data__test_prompts=6)
    chain = {"prompts": 6, "conditional_acceptance": [0.6], "room_by_position": [], "by_min_probability": []}
    replace(found, headline=found.headline | {"chain": found.headline["chain"] | chain}).save(folder / "run")
    return folder / "run"


@pytest.fixture
def measure(run, untrained, prompts):
    def command(*flags, **settings):
        with server(**settings) as url:
            return run(
                "eval", untrained, "--data", prompts, "--limit", 2, "--max-new-tokens", 6, "--endpoint", url, *flags
            )

    return command


def flag(export, name, line=-1):
    words = shlex.split(export.command.splitlines()[line])
    return words[words.index(name) + 1]


@pytest.mark.parametrize("drafts", [(LENGTH,), (0, 1, 3, 2)])
@pytest.mark.parametrize("has_baseline", [False, True])
def test_each_length_s_cost_is_found_from_a_server_with_one(drafts, has_baseline, measure):
    with server(drafts=()) as plain:
        flags = ["--baseline-endpoint", plain, "--concurrency", 1] * has_baseline
        served = json.loads(measure("--json", *flags, drafts=drafts)[1])["served"]
    costs = EngineCosts.from_dict(served["costs"][0])
    assert [costs.round_cost(k) for k in range(1, 9)] == pytest.approx([true_cost(k) for k in range(1, 9)])
    assert (costs.engine, costs.file_type, served["stops_early"]) == ("llama.cpp", "BF16", len(drafts) > 1)


def test_an_untrained_head_s_costs_predict_for_a_trained_one(measure, run, trained, tmp_path):
    assert "in Draftsmith's decoder, not in the engine" in run("estimate", trained)[1]
    assert f"{true_cost(2):.2f} for 2" in measure()[1]

    found, expected = estimate_speedup(trained), {k: (1 - 0.6 ** (k + 1)) / 0.4 / true_cost(k) for k in range(1, 9)}
    assert found.speedups == pytest.approx(expected) and found.best_length == 4
    assert "costs measured in llama.cpp with a BF16 target on" in run("estimate", trained)[1]
    export = export_drafter(trained, format="llama.cpp", out=tmp_path / "out")
    assert (flag(export, "--spec-draft-n-max"), flag(export, "--spec-draft-p-min")) == ("4", "0")
    assert f"{expected[4]:.2f}× the speed" in (export.folder / "README.md").read_text()
    assert [flag(export, "--outtype", line) for line in (0, 1)] == ["bf16", "q8_0"]


def test_costs_are_kept_to_their_target_engine_hardware_and_shape(measure, trained, deep, prompts, tmp_path):
    measure()
    assert "roofline of L4" in estimate_speedup(trained, hardware="l4").deployment["basis"]
    assert "roofline of H100" in estimate_speedup(trained, engine="vllm").deployment["basis"]
    stranger = replace(Evaluation.load(trained), target_fingerprint="another")
    assert "not in the engine" in estimate_speedup(stranger).deployment["basis"]

    larger = tiny.random_head(deep, tmp_path / "larger", "eagle3", intermediate_size=512, **HEAD)
    other = estimate_speedup(replace(Evaluation.load(trained), drafter=str(larger)))
    assert "the cost of verifying measured in llama.cpp" in other.deployment["basis"]
    measure("--hardware", "1xL4")
    assert (
        "BF16 target on l4, with a drafter of this shape"
        in estimate_speedup(trained, hardware="l4").deployment["basis"]
    )


def test_where_verifying_is_dear_the_user_is_told_that_no_drafter_can_help(measure, run, trained, tmp_path):
    told = "No drafter can help in llama.cpp with a Q8_0 target"
    assert "No drafter" not in measure()[1] and told in measure(file_type="Q8_0")[1]
    assert told in run("estimate", trained)[1]
    assert "No drafter" not in run("estimate", trained, "--file-type", "bf16")[1]
    _, command, log = run("export", trained, "--format", "llama.cpp", "--out", tmp_path / "out")
    assert told in " ".join(log.split()) and "q8_0 --outfile target.gguf" in command
    assert "No costs were measured with a F16 file" in run("estimate", trained, "--file-type", "f16")[2]


def test_that_is_said_before_training_begins(measure, deep, prompts, tmp_path, capsys, monkeypatch):
    measure(file_type="Q8_0")
    monkeypatch.setattr("draftsmith.pipeline.run.phases.survey_data", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        train(deep, prompts, tmp_path)
    assert "No drafter can help" in capsys.readouterr().err


def test_a_threshold_is_printed_where_it_pays_unless_a_length_is_given(measure, trained, tmp_path):
    """Half of the drafts are sure and right, and the others neither."""
    measure()
    found, copy = Evaluation.load(trained), export_drafter(trained, out=tmp_path / "copy").folder
    sure = {"min_probability": 0.5, "drafted_by_position": [50] * 4, "accepted_by_position": [50] * 4}
    chain = {"rounds": 100, "conditional_acceptance": [0.5, 1], "longest": 4, "by_min_probability": [sure]}
    replace(found, headline=found.headline | {"chain": found.headline["chain"] | chain}).save(copy)

    assert estimate_speedup(copy).speedup() == pytest.approx(3 / ((true_cost(4) + true_cost(0) + STEP) / 2))
    assert estimate_speedup(copy, engine="vllm").min_probability == 0
    for length, threshold in (None, "0.5"), (4, "0"):
        export = export_drafter(copy, format="llama.cpp", out=tmp_path / threshold, num_speculative_tokens=length)
        assert (flag(export, "--spec-draft-n-max"), flag(export, "--spec-draft-p-min")) == ("4", threshold)


def test_a_type_that_the_converter_lacks_is_quantized(untrained, tmp_path):
    types = {"file_type": "q4_k_m", "drafter_file_type": "Q4_0"}
    lines = export_drafter(untrained, format="llama.cpp", out=tmp_path / "out", **types).command.splitlines()
    assert lines[0].endswith("--outtype bf16 --outfile target-bf16.gguf")
    assert lines[1::2] == [
        "llama-quantize target-bf16.gguf target.gguf Q4_K_M",
        "llama-quantize drafter-bf16.gguf drafter.gguf Q4_0",
    ]
    for wrong, cause in ({"format": "vllm", "file_type": "q8_0"}, "only with"), ({"file_type": "int8"}, "no GGUF"):
        with pytest.raises(DraftsmithError, match=cause):
            export_drafter(untrained, out=tmp_path / "wrong", **{"format": "llama.cpp"} | wrong)


@pytest.mark.parametrize(
    ("said", "name"),
    [
        ("all F32", "F32"),
        ("(guessed) BF16", "BF16"),
        ("Q4_K - Medium", "Q4_K_M"),
        ("Q2_K - Medium", "Q2_K"),
        (None, None),
    ],
)
def test_the_server_s_name_for_a_file_type_becomes_the_quantizer_s(said, name):
    assert LLAMA_CPP.served_file_type(type("Server", (), {"properties": lambda _: {"model_ftype": said}})) == name


def test_a_server_that_cannot_be_timed_and_a_damaged_record_cost_only_a_warning(measure, run, trained, cache):
    status, printed, log = measure(caches=False)
    assert status == 0 and "llama.cpp makes" in printed and "leave its prompt cache on" in " ".join(log.split())
    measure()
    (file,) = cache.glob("engine-costs/*/*.json")
    file.write_text(file.read_text()[:50])
    status, printed, log = run("estimate", trained)
    assert status == 0 and "not in the engine" in printed and log.count("are left out") == 1


def test_other_engines_costs_come_from_the_race_at_each_concurrency(trained, deep, prompts, monkeypatch):
    served = {"engine": "vllm", "num_speculative_tokens": 3, "mean_accepted_length": 1.2, "rounds": 9}
    speedups = {1: 1.2 / 1.3, 4: 1.2 / 1.9}
    monkeypatch.setattr("draftsmith.evaluate.served._acceptance", lambda *_: served)
    monkeypatch.setattr(
        "draftsmith.evaluate.served._race", lambda *given: {"batch_size": given[2], "speedup": speedups[given[2]]}
    )
    with server() as url:
        evaluate_drafter(trained, limit=1, endpoint=url, baseline_endpoint=url, concurrency=[1, 4])
    for size, cost in (1, 1.3), (4, 1.9):
        found = estimate_speedup(trained, engine="vllm", batch_size=size)
        assert found.speedup(3) == pytest.approx((1 + 0.6 + 0.36 + 0.216) / cost)
        assert "measured in vLLM" in found.deployment["basis"]
