import json
import os
import shlex
import subprocess
from pathlib import Path

import pytest
import torch

from draftsmith import export_drafter
from draftsmith.data.rows import Example
from draftsmith.formats.folder import DrafterFolder
from draftsmith.heads.batch import Batch
from draftsmith.models.loading.target import load_target
from tests import tiny
from tests.formats.drafts import TOKENS, drafted_logits

PYTHON = os.environ.get("VLLM_PYTHON")
QUIET = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "HF_HUB_OFFLINE": "1"}
LOOPBACK = {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}


@pytest.mark.skipif(not PYTHON, reason="set VLLM_PYTHON to the python of an environment with vLLM")
@pytest.mark.parametrize(
    ("method", "name", "options"),
    [
        ("dspark", "vllm", {"draft_vocab_size": 64}),
        ("dspark", "speculators", {}),
        ("dflash", "vllm", {"previous_token_rank": 8}),
        ("dflash2", "vllm", {}),
        ("dflash2", "speculators", {"factored": False}),
    ],
)
@torch.no_grad()
def test_vllm_s_model_class_gives_our_logits(method, name, options, tmp_path):
    target = load_target(tiny.build(tmp_path / "target", hidden_size=128, num_hidden_layers=4))
    source = tiny.random_head(target, tmp_path / "source", method, num_layers=2, taps=[1, 2], **options)
    *_, speculation = shlex.split(export_drafter(source, format=name, out=tmp_path / "out").command)
    arguments = [speculation, target.identity.id, json.dumps(TOKENS), tmp_path / "theirs"]
    subprocess.run(
        [PYTHON, Path(__file__).with_name("run_vllm.py"), *arguments], check=True, env=os.environ | QUIET | LOOPBACK
    )

    theirs, ours = torch.load(tmp_path / "theirs", weights_only=True), drafted_logits(source, target)
    if "candidates" in theirs:
        assert torch.equal(theirs["candidates"].sort().values, ours.topk(16).indices.sort().values)
        ours = ours.gather(1, theirs["candidates"])
    torch.testing.assert_close(theirs["logits"], ours, atol=1e-3, rtol=1e-3)
    if method == "dspark":
        head, example = (
            DrafterFolder.open(str(source)).load(target, torch.float32),
            Example(tuple(TOKENS), (True,) * len(TOKENS)),
        )
        states = head(Batch.pack([example], target.lm.forward_full([TOKENS[:-1]], head.taps))).states[:3, 9]
        torch.testing.assert_close(
            theirs["confidence"], head.confidence_head(states)[:, 0].sigmoid(), atol=1e-3, rtol=0
        )
