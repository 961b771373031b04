"""Targets from a stand-in for the Hub."""

from pathlib import Path

import pytest
from huggingface_hub import constants

from draftsmith import Decoder, DraftsmithError
from draftsmith.models.loading import load_target
from tests import tiny

REPO, FIRST, SECOND = "them/model", "1" * 40, "2" * 40


def publish(hub, commit, folder):
    hub.private[REPO] = False
    hub.commits.setdefault(REPO, []).append((commit, {file.name: file.read_bytes() for file in Path(folder).iterdir()}))


def test_a_drafter_loads_its_target_at_the_revision_that_it_recorded(hub, llama, tmp_path, monkeypatch, capsys):
    publish(hub, FIRST, llama)
    head = tiny.random_head(load_target(REPO), tmp_path / "head", "medusa")
    publish(hub, SECOND, newer := tiny.build(tmp_path / "newer", seed=1))
    prompt = tiny.random_tokens(6)

    def answer(cache, **target):
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / cache))
        return Decoder.from_pretrained(drafter=head, **target).generate(prompt, max_new_tokens=8).token_ids

    first, second = (tiny.greedy(tiny.stock(each), prompt, 8) for each in (llama, newer))
    assert (answer("a"), answer("b", target=REPO), answer("c", target=f"{REPO}@{FIRST}")) == (first, second, first)
    del hub.commits[REPO][0]
    capsys.readouterr()
    assert answer("d") == second != first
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


def test_an_unreachable_hub_is_reported_as_that(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(DraftsmithError, match="cannot be reached"):
        load_target(REPO)
