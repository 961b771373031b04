import json
from dataclasses import replace

import pytest
import torch

from benchmarks.gpu.sizes import SIZES
from draftsmith import DraftsmithError, diagnose
from draftsmith.decode.verifier import Verifier
from draftsmith.doctor import sizes
from draftsmith.doctor.rounds import CAPTURED_ROUNDS, ROUNDS
from draftsmith.models.attention import sdpa
from draftsmith.models.attention.interface import KVCache
from draftsmith.models.checks.support import CAPTURED, FUSED, TREES
from draftsmith.models.fast_paths import fused
from draftsmith.train import compiling
from draftsmith.train.trial import COMPILED

TINY = SIZES["tiny"]


@pytest.fixture(autouse=True)
def little_work(monkeypatch):
    monkeypatch.setattr(sizes, "ELSEWHERE", TINY)


def outcomes(printed, name):
    return {check["status"] for check in json.loads(printed)["checks"] if check["name"] == name}


@pytest.mark.gpu
def test_it_passes_with_no_model_at_hand_and_prints_the_rates_beside_their_limits(run):
    status, printed, _ = run("doctor", "--execution", "graph", "--dtype", "bfloat16")
    assert status == 0 and "WRONG" not in printed and "fell back" not in printed
    assert f"torch {torch.__version__.partition('+')[0]}" in printed
    rows = [[cell.strip() for cell in line.split("  ") if cell.strip()] for line in printed.splitlines()]
    assert all(rows.count([name, "passed"]) == 2 for name in (TREES, FUSED, CAPTURED, ROUNDS, CAPTURED_ROUNDS))
    rates = [row for row in rows if row and row[0].startswith(("Plain step", "Round with", "EAGLE-3"))]
    assert len(rates) == 3 and all(float(cell.replace(",", "")) > 0 for row in rates for cell in row[1:3])


def test_a_path_that_raises_falls_back_and_the_json_names_nothing_of_the_users(run, llama, monkeypatch):
    def raising(*_):
        raise OSError(f"cannot write {llama}")

    monkeypatch.setattr(fused._Layer, "__call__", raising)
    status, printed, _ = run("doctor", "--target", llama, "--json")
    assert status == 0 and outcomes(printed, FUSED) == {"failed"} and outcomes(printed, ROUNDS) == {"passed"}
    assert "OSError" in printed and llama not in printed and "cannot write" not in printed
    assert len(json.loads(printed)["rates"]) == 3


def verifying_as_a_chain(self, slots, tokens, metadata, *rest, verify=Verifier.__call__):
    if metadata.visible is not None:
        metadata = replace(metadata, visible=torch.ones_like(metadata.visible).tril())
    return verify(self, slots, tokens, metadata, *rest)


@pytest.mark.parametrize(
    ("name", "fault"),
    [
        (TREES, (KVCache, "commit", lambda *_: None)),
        (TREES, (sdpa, "grouped_sdpa", lambda queries, *_, **__: queries)),
        (ROUNDS, (Verifier, "__call__", verifying_as_a_chain)),
    ],
)
def test_a_planted_fault_ends_it_with_status_1(name, fault, run, monkeypatch):
    monkeypatch.setattr(*fault)
    status, printed, _ = run("doctor", "--json", "--dtype", "bfloat16")
    assert (
        status == 1 and "wrong" in outcomes(printed, name) and "Error" not in printed and not json.loads(printed)["ok"]
    )


@pytest.mark.exhaustive
@pytest.mark.parametrize(("factor", "status"), [(1, "passed"), (2, "wrong")])
def test_it_compares_the_compiled_step_with_the_plain_one(factor, status, monkeypatch):
    def backend(graph, _):
        return lambda *given: [each * factor if each.is_floating_point() else each for each in graph(*given)]

    monkeypatch.setattr(sizes, "ELSEWHERE", replace(TINY, compiles=True))
    monkeypatch.setattr(compiling, "BACKEND", backend)
    try:
        found = diagnose(device="cpu")
    finally:
        compiling.compiled.cache_clear()
        torch._dynamo.reset()
    assert [check.status for check in found.checks["a random model in float32"] if check.name == COMPILED] == [status]
    assert found.ok == found.rates["EAGLE-3 training, tokens/s"].path.startswith("compiled") == (factor == 1)


def test_a_target_that_cannot_be_used_is_the_users_mistake(run, tmp_path):
    assert run("doctor", "--target", tmp_path)[0] == 2
    with pytest.raises(DraftsmithError, match="Did you mean 'dtype'"):
        diagnose(dtyp="bfloat16")
