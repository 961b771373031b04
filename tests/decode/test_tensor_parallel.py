"""Two gloo ranks that share one target, started by torchrun."""

import json
import os
import subprocess
import sys

import pytest

from draftsmith import Decoder, DraftsmithError, evaluate_drafter
from draftsmith.models.loading import load_target
from tests import tiny


def torchrun(*arguments):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", "--local-addr", "127.0.0.1"]
    rendezvous = ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    command = [*launcher, *rendezvous, "-m", "draftsmith", *map(str, arguments)]
    return subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE, timeout=300).stdout


@pytest.mark.slow
def test_two_ranks_give_the_single_processs_greedy_output(prompts, tmp_path):
    name = tiny.build(tmp_path / "target", tie_word_embeddings=True)
    head = tiny.random_head(load_target(name), tmp_path / "head", "eagle3")
    flags = "--data", prompts, "--limit", 3, "--max-new-tokens", 24, "--speculative-draft-tensor-parallel-size", 1
    split = json.loads(torchrun("eval", head, *flags, "--json", "--out", tmp_path / "out"))
    single = evaluate_drafter(head, data=prompts, limit=3, max_new_tokens=24).to_dict()

    def texts(results):
        return ["".join(text for text, _ in sample["answer"]) for sample in results["samples"]]

    assert (split["environment"]["tensor_parallel_size"], split["identical"]) == (2, 3)
    assert texts(split) == texts(single)
    assert all(texts(single))
    assert (tmp_path / "out" / "results.json").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [({"speculative_draft_tensor_parallel_size": 2}, "must be 1"), ({"tensor_parallel_size": 2}, "torchrun")],
)
def test_other_sizes_are_refused(llama, options, message):
    with pytest.raises(DraftsmithError, match=message):
        Decoder.from_pretrained(llama, "ngram", **options)
