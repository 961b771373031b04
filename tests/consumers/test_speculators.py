import json
import os
import subprocess
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from draftsmith import export_drafter
from tests import tiny
from tests.formats.drafts import TOKENS, drafted_logits

PYTHON = os.environ.get("SPECULATORS_PYTHON")


@pytest.mark.skipif(not PYTHON, reason="run `make test-speculators`")
@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("eagle3", {}),
        ("eagle3", {"fc_norm": False, "norm_output": False, "norm_before_residual": True, "qk_norm": True}),
        ("dflash", {"num_layers": 2}),
    ],
)
def test_speculators_loads_exactly_our_tensors_and_gives_our_logits(method, options, llama, target, tmp_path):
    source = tiny.random_head(target, tmp_path / "source", method, draft_vocab_size=50, **options)
    folder = export_drafter(source, format="speculators", out=tmp_path / "out").folder
    arguments = [
        Path(__file__).with_name("run_speculators.py"),
        folder,
        llama,
        json.dumps(TOKENS + [9] * 6),
        tmp_path / "theirs",
    ]
    subprocess.run([PYTHON, *arguments], check=True, env=os.environ | {"TORCH_COMPILE_DISABLE": "1"})

    theirs = torch.load(tmp_path / "theirs", weights_only=True)
    assert sorted(theirs["names"]) == sorted(load_file(folder / "model.safetensors"))
    torch.testing.assert_close(theirs["logits"], drafted_logits(source, target), atol=1e-4, rtol=1e-4)
