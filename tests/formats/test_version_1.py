"""Folders of format version 1, for a tiny random target. They are never written again: every release must open them."""

import json
from pathlib import Path

import pytest
import torch

from draftsmith import Decoder, Evaluation
from draftsmith.models.loading.target import load_target
from tests.formats.drafts import TOKENS, drafted_logits

FOLDER = Path(__file__).with_name("version-1")
RECORDED = json.loads((FOLDER / "recorded.json").read_text())


@pytest.mark.parametrize("method", ["medusa", "redrafter", "eagle", "eagle3", "mtp", "dflash", "draft-model"])
def test_a_stored_drafter_loads_and_drafts_as_recorded(method, capsys):
    logits, recorded = drafted_logits(FOLDER / method, load_target(str(FOLDER / "target"))), RECORDED[method]
    torch.testing.assert_close(logits[:, :8], torch.tensor(recorded["logits"]), atol=1e-3, rtol=0)
    decoder = Decoder.from_pretrained(FOLDER / "target", FOLDER / method, num_speculative_tokens=3)
    assert list(decoder.generate(TOKENS, max_new_tokens=24).stats.accepted_by_position) == recorded["accepted"]
    assert "Warning" not in capsys.readouterr().err


def test_stored_results_open_whole():
    assert (
        Evaluation.load(FOLDER / "results.json").to_dict().items()
        >= json.loads((FOLDER / "results.json").read_text()).items()
    )
