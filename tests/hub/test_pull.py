"""Targets from a stand-in for the Hub."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest
from huggingface_hub import constants, file_download

from draftsmith import Decoder, DraftsmithError
from draftsmith.formats.folder import DrafterFolder
from draftsmith.models.loading.checkpoint import fetching
from draftsmith.models.loading.identity import digest, files_digest
from draftsmith.models.loading.target import load_target
from tests import tiny
from tests.models.test_fine_tunes import PROMPT, WHOLE, answer, lora
from tests.models.test_weights import rewrite

REPO, FIRST, SECOND = "them/model", "1" * 40, "2" * 40


def publish(hub, commit, folder):
    hub.private[REPO] = False
    hub.commits.setdefault(REPO, []).append((commit, {file.name: file.read_bytes() for file in Path(folder).iterdir()}))


def test_a_drafter_loads_its_target_at_the_revision_that_it_recorded(hub, llama, tmp_path, monkeypatch, capsys):
    publish(hub, FIRST, llama)
    head = tiny.random_head(load_target(REPO), tmp_path / "head", "medusa")
    publish(hub, SECOND, newer := tiny.build(tmp_path / "newer", seed=1))
    prompt = tiny.random_tokens(6)

    def answer_from(cache, **target):
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / cache))
        return Decoder.from_pretrained(drafter=head, **target).generate(prompt, max_new_tokens=8).token_ids

    first, second = (tiny.greedy(tiny.stock(each), prompt, 8) for each in (llama, newer))
    assert (answer_from("a"), answer_from("b", target=REPO)) == (first, second)
    assert answer_from("c", target=f"{REPO}@{FIRST}") == first
    del hub.commits[REPO][0]
    capsys.readouterr()
    assert answer_from("d") == second != first
    assert "no longer has the revision" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("refusal", "message"),
    [
        ((403, {"X-Error-Code": "GatedRepo"}), "is gated.*hf auth login"),
        ((403, {}), "status 403"),
        ((404, {"X-Error-Code": "RepoNotFound"}), "neither a folder nor a model"),
    ],
)
def test_a_model_that_the_hub_withholds_is_reported_as_that(refusal, message, hub, llama):
    publish(hub, FIRST, llama)
    hub.refusals[REPO] = refusal
    with pytest.raises(DraftsmithError, match=message):
        load_target(REPO)


@pytest.mark.parametrize(
    "name", ["config.json", "tokenizer.json", "chat_template.jinja", "generation_config.json", "model.safetensors"]
)
def test_a_download_that_breaks_off_is_reported_as_that_and_can_be_repeated(name, hub, llama, monkeypatch):
    monkeypatch.setattr(file_download, "time", SimpleNamespace(sleep=lambda _: None))
    publish(hub, FIRST, llama)
    hub.cut_off = name
    with pytest.raises(DraftsmithError, match="its download broke off"):
        load_target(REPO)
    hub.cut_off = None
    assert load_target(REPO).identity.revision == FIRST


def test_a_failure_in_xet_is_a_broken_download_and_one_elsewhere_is_not(hub, target, tmp_path, monkeypatch):
    def fail(*_, **__):
        raise RuntimeError("CAS service error")

    publish(hub, FIRST, tiny.random_head(target, tmp_path / "head", "medusa"))
    monkeypatch.setattr(file_download, "http_get", fail)
    with pytest.raises(DraftsmithError, match=r"broke off \(CAS service error"):
        DrafterFolder.open(REPO)
    with pytest.raises(RuntimeError), fetching(REPO):
        fail()


@pytest.mark.parametrize("adapts", [False, True])
def test_of_a_drafters_subfolders_only_its_own_adapter_is_fetched(adapts, hub, target, tmp_path):
    publish(hub, FIRST, tiny.random_head(target, tmp_path / "head", "medusa"))
    files, adapter = hub.files(REPO)[1], ["adapter/adapter_config.json", "adapter/adapter_model.safetensors"]
    files["config.json"] = json.dumps(json.loads(files["config.json"]) | {"adapts_target": adapts}).encode()
    others = ["checkpoints/step-1/optimizer.safetensors", "earlier/5-minutes/model.safetensors", "logs/rows.json"]
    files |= {name: name.encode() for name in adapter + others}
    DrafterFolder.open(REPO)
    assert sorted(hub.fetched) == adapter * adapts + ["config.json", "model.safetensors"]


def test_an_unreachable_hub_is_reported_as_that(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(DraftsmithError, match="cannot be reached"):
        load_target(REPO)


@pytest.mark.parametrize("with_weights", [False, True])
def test_an_adapter_with_a_models_files_keeps_its_fingerprint_and_hides_no_fault(with_weights, hub, tmp_path):
    tuned = lora(base := tiny.build(tmp_path / "base"), folder := tmp_path / "lora", 260, **WHOLE)
    if with_weights:
        tiny.build(tmp_path / "other", seed=1)
        (tmp_path / "other" / "model.safetensors").rename(folder / "model.safetensors")
    tuned.config.save_pretrained(folder)
    publish(hub, FIRST, folder)
    assert answer(REPO) == tiny.greedy(tuned, PROMPT, 8)
    (folder / "model.safetensors").unlink(missing_ok=True)  # which is never fetched
    identity = load_target(REPO).identity
    assert (identity.pinned, identity.fingerprint) == (
        f"{REPO}@{FIRST}",
        digest(files_digest([folder]), identity.tokenizer),
    )
    rewrite(base, intermediate_size=40)
    with pytest.raises(DraftsmithError, match="do not fit its config"):
        load_target(REPO)


def test_an_adapter_that_names_its_own_repository_applies_to_the_weights_there(hub, tmp_path):
    tuned = lora(tiny.build(folder := tmp_path / "model"), folder, 260, **WHOLE)
    file = folder / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"base_model_name_or_path": REPO}))
    publish(hub, FIRST, folder)
    assert answer(REPO) == tiny.greedy(tuned, PROMPT, 8)
