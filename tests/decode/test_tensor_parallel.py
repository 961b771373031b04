"""Two gloo ranks that share one target, started by torchrun."""

import json
import os
import subprocess
import sys

import pytest

from draftsmith import Decoder, DraftsmithError, evaluate_drafter
from draftsmith.models.attention.pool import PAGE
from draftsmith.models.loading.target import load_target
from tests import tiny
from tests.decode.two_turns import PROMPT


def torchrun(*arguments):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", "--local-addr", "127.0.0.1"]
    rendezvous = ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    command = [*launcher, *rendezvous, "-m", *map(str, arguments)]
    return subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE, timeout=300).stdout


@pytest.mark.slow
def test_two_ranks_give_the_single_processs_greedy_output(prompts, tmp_path):
    name = tiny.build(tmp_path / "target", tie_word_embeddings=True)
    head = tiny.random_head(load_target(name), tmp_path / "head", "eagle3")
    flags = "--data", prompts, "--limit", 3, "--max-new-tokens", 24, "--speculative-draft-tensor-parallel-size", 1
    split = json.loads(torchrun("draftsmith", "eval", head, *flags, "--json", "--out", tmp_path / "out"))
    single = evaluate_drafter(head, data=prompts, limit=3, max_new_tokens=24).to_dict()

    def texts(results):
        return ["".join(text for text, _ in sample["answer"]) for sample in results["samples"]]

    assert (split["environment"]["tensor_parallel_size"], split["identical"]) == (2, 3)
    assert texts(split) == texts(single)
    assert all(texts(single))
    assert (tmp_path / "out" / "results.json").exists()


@pytest.mark.slow
def test_a_second_turn_reuses_its_prefix_though_the_ranks_have_other_clocks_and_seeds(llama, near_copy, tmp_path):
    torchrun("tests.decode.two_turns", llama, near_copy, tmp_path)
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2))
    assert first["answers"] == second["answers"]
    opening, reply, _ = first["answers"]
    assert opening == tiny.greedy(tiny.stock(llama), PROMPT, 12)
    assert reply == tiny.greedy(tiny.stock(llama), [*PROMPT, *opening, 9], 12)
    assert first["prefilled"] == [len(PROMPT), len(PROMPT) + 13 - 3 * PAGE, len(PROMPT) - 2 * PAGE]
    assert second["prefilled"] == []


@pytest.mark.slow
def test_the_followers_of_a_hybrid_commit_what_their_leader_does(tmp_path):
    name, drafter = (tiny.build(tmp_path / str(noise), "qwen3_5", noise=noise) for noise in (0, 0.005))
    torchrun("tests.decode.two_turns", name, drafter, tmp_path)
    opening, reply, _ = json.loads((tmp_path / "0.json").read_text())["answers"]
    assert opening == tiny.greedy(tiny.stock(name), PROMPT, 12)
    assert reply == tiny.greedy(tiny.stock(name), [*PROMPT, *opening, 9], 12)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"speculative_draft_tensor_parallel_size": 2}, "must be 1"), ({"tensor_parallel_size": 2}, "torchrun")],
)
def test_other_sizes_are_refused(llama, options, message):
    with pytest.raises(DraftsmithError, match=message):
        Decoder.from_pretrained(llama, "ngram", **options)
