"""Pushing and pulling through the real client, against a stand-in for the Hub on loopback."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import yaml

from draftsmith import DraftsmithError, export_drafter, train_drafter
from draftsmith.hub import refusals
from draftsmith.hub.upload import claim_repo, upload
from draftsmith.progress import with_interval
from tests import tiny
from tests.formats.drafts import drafted_logits
from tests.hub.stand_in import READER

PUSH = {"push": "me/drafter", "base_model": "them/model"}


@pytest.mark.parametrize("method", ["eagle3", "draft-model"])
def test_a_run_pushes_one_private_commit_with_a_card_and_nothing_local(method, hub, llama, target, tmp_path):
    data = tiny.write_rows(
        tmp_path / "secret.jsonl", [{"prompt": f"secret {at}", "category": "secret"} for at in range(9)]
    )
    push = {"repo": "me/drafter", "base_model": "them/model"}
    settings = {"data__sources": data, "chat__system_prompt": "secret", "data__cache_dir": str(tmp_path / "cache")}
    settings |= {"chat__template_args": {"instructions": "secret"}}
    found = train_drafter(tiny.recipe(llama, tmp_path / "run", method=method, push=push, **settings))

    (_, (_, files)), allowed = (
        hub.commits["me/drafter"],
        (
            "config.json",
            "model.safetensors",
            "draftsmith.json",
            "expected.json",
            "README.md",
            "tokenizer",
            "chat_template",
        ),
    )
    assert hub.private["me/drafter"] and all(any(part in name for part in allowed) for name in files)
    assert not [
        name for name, content in files.items() if b"secret" in content or tmp_path.parent.name.encode() in content
    ]
    _, header, card = files["README.md"].decode().split("---\n", 2)
    assert yaml.safe_load(header) == {
        "base_model": "them/model",
        "license": "unknown",
        "tags": ["speculative-decoding", "draftsmith", method],
    }
    first_result = next(line for line in card.splitlines() if line.startswith("| ") and "Chain" in line)
    chain = found.headline["chain"]
    length = with_interval(chain["mean_accepted_length"], chain["intervals"]["mean_accepted_length"])
    assert first_result.startswith(f"| Chain of 4, as serving engines draft | {chain['prompts']} | {length} |")
    assert found.environment["hardware"] in card and "steps: 6" in card
    assert torch.equal(drafted_logits("me/drafter", target), drafted_logits(tmp_path / "run", target))


def test_a_revision_names_an_earlier_push_and_a_later_one_leaves_no_stale_weights(
    hub, medusa, target, run, llama, tmp_path
):
    first = export_drafter(medusa, format="medusa", **PUSH)
    other = tiny.random_head(target, tmp_path / "other", "eagle3")
    export_drafter(other, format="vllm", **PUSH)

    assert [name for name in hub.files("me/drafter")[1] if name.endswith("safetensors")] == ["model.safetensors"]
    for name, source in ("me/drafter", other), (f"me/drafter@{first.commit}", medusa):
        torch.testing.assert_close(drafted_logits(name, target), drafted_logits(source, target))
    found = json.loads(run("eval", "me/drafter", "--target", llama, "--limit", 2, "--acceptance-only", "--json")[1])
    assert found["drafted"] > 0
    with pytest.raises(DraftsmithError, match="has no revision nothing"):
        drafted_logits("me/drafter@nothing", target)


@pytest.mark.parametrize(("token", "message"), [("", "needs a token"), ("hf_bad", "refuses"), (READER, "refuses")])
def test_a_missing_or_refused_token_is_reported_before_training(token, message, hub, llama, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", token)
    with pytest.raises(DraftsmithError, match=message):
        train_drafter(tiny.recipe(llama, tmp_path / "run", push={"repo": "me/drafter", "base_model": "them/model"}))
    assert not (tmp_path / "run").exists() and not hub.commits


@pytest.fixture
def push(hub, llama, tmp_path):
    """Pushes two small files, and returns the seconds of each wait."""
    (folder := tmp_path / "export").mkdir()
    (folder / "README.md").write_text("---\nlicense: mit\n---\n")
    (folder / "model.safetensors").write_bytes(b"weights")

    def both_steps():
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(refusals, "sleep", (waits := []).append)
            upload(folder, claim_repo("me/drafter", False, llama, "them/model"))
        return waits

    return both_steps


@pytest.mark.parametrize(
    ("route", "status", "reason"),
    [
        ("batch", 403, "Private repository storage limit reached"),
        ("large", 403, "The upload has expired"),
        ("create", 403, "You have reached your limit of repositories"),
        ("commit", 400, "Your push was rejected because it contains binary files"),
        ("commit", 500, "Internal error"),
    ],
)
def test_a_refused_push_keeps_the_hubs_reason_and_does_not_blame_the_token(route, status, reason, hub, push):
    hub.failures[route] = [(status, {"error": reason})]
    with pytest.raises(DraftsmithError, match=rf"status {status} \({reason}\)") as raised:
        push()
    assert "token" not in str(raised.value)


@pytest.mark.parametrize(
    ("route", "headers", "waits"),
    [
        ("commit", {"Retry-After": 7}, [8, 8]),
        ("auth-check", {"RateLimit": '"api";r=0;t=55'}, [56, 56]),
        ("validate-yaml", {"RateLimit": '"api";r=9;t=55'}, [30, 60]),  # another limit than this one was reached
    ],
)
def test_a_rate_limit_is_waited_out(route, headers, waits, hub, push):
    hub.failures[route] = [(429, {"error": "Slow down"}, headers)] * 2
    assert push() == waits and len(hub.commits["me/drafter"]) == 2


@pytest.mark.parametrize(("seconds", "times"), [(0, 8), (86_400, 1)])
def test_a_rate_limit_that_does_not_end_soon_is_reported(seconds, times, hub, push):
    hub.failures["commit"] = [(429, {"error": "Slow down"}, {"Retry-After": seconds})] * times
    with pytest.raises(DraftsmithError, match=r"status 429 \(Slow down\)"):
        push()
    assert not hub.failures["commit"]


def licensed(llama, folder, **header):
    shutil.copytree(llama, folder)
    (folder / "README.md").write_text(f"---\n{yaml.safe_dump(header)}---\n")
    return str(folder)


def test_a_card_that_the_hub_would_refuse_is_reported_before_training(hub, llama, tmp_path):
    target = licensed(llama, tmp_path / "target", license="Apache 2")
    with pytest.raises(DraftsmithError, match=r'"license" is not valid.*README'):
        train_drafter(tiny.recipe(target, tmp_path / "run", push={"repo": "me/drafter", "base_model": "them/model"}))
    assert not (tmp_path / "run").exists() and not hub.commits


@pytest.mark.parametrize(
    ("link", "on_the_hub", "published"),
    [
        ("LICENSE.md", True, "LICENSE"),
        ("./LICENSE.md#terms", False, "LICENSE"),
        ("https://example.com/terms", False, "https://example.com/terms"),
        ("MISSING", False, None),
        ("../target/LICENSE.md", False, None),
    ],
)
def test_a_link_to_the_licence_leads_to_it(link, on_the_hub, published, hub, llama, medusa, tmp_path):
    folder = Path(licensed(llama, tmp_path / "target", license="other", license_name="ours", license_link=link))
    (folder / "LICENSE.md").write_text("The terms")
    hub.private["them/model"] = False
    hub.commits["them/model"] = [("1" * 40, {file.name: file.read_bytes() for file in folder.iterdir()})]
    export_drafter(medusa, target="them/model" if on_the_hub else folder, **PUSH)

    files = hub.files("me/drafter")[1]
    header = yaml.safe_load(files["README.md"].decode().split("---\n")[1])
    assert (header["license_name"], header.get("license_link")) == ("ours", published)
    assert files.get("LICENSE") == (b"The terms" if published == "LICENSE" else None)


def test_an_interrupted_upload_commits_nothing_keeps_the_folder_and_can_be_repeated(hub, medusa, tmp_path):
    hub.drops_uploads = True
    with pytest.raises(DraftsmithError, match="Could not push"):
        export_drafter(medusa, out=tmp_path / "out", **PUSH)
    assert len(hub.commits["me/drafter"]) == 1

    hub.drops_uploads = False
    export_drafter(medusa, **PUSH)
    assert hub.files("me/drafter")[1]["model.safetensors"] == (tmp_path / "out" / "model.safetensors").read_bytes()


def test_a_repository_that_holds_another_model_is_left_alone(hub, medusa):
    hub.private["me/drafter"], hub.commits["me/drafter"] = True, [("1" * 40, {"model.safetensors": b"weights"})]
    with pytest.raises(DraftsmithError, match="files that no export wrote"):
        export_drafter(medusa, **PUSH)
    assert len(hub.commits["me/drafter"]) == 1


def test_a_public_repository_takes_a_push_only_when_that_is_asked_for(hub, medusa):
    export_drafter(medusa, public=True, **PUSH)
    with pytest.raises(DraftsmithError, match="exists and is public"):
        export_drafter(medusa, **PUSH)
    assert (hub.private["me/drafter"], len(hub.commits["me/drafter"])) == (False, 2)
