"""Contrastive decoding, against its formula on transformers' own logits."""

import json

import pytest
import torch

from draftsmith import Decoder, DraftsmithError
from tests import tiny

PROMPTS = [tiny.random_tokens(9, 1) * 2, tiny.random_tokens(9, 1) * 2 + [4]]
ALPHA, BETA = 0.2, 2.0
CONTRAST = {"contrastive_alpha": ALPHA, "contrastive_beta": BETA}


@torch.no_grad()
def by_the_formula(expert, amateur, prompt, length):
    tokens = list(prompt)
    while len(tokens) < len(prompt) + length and tokens[-1] != tiny.END:
        p, q = (model(torch.tensor([tokens])).logits[0, -1].softmax(-1) for model in (expert, amateur))
        tokens.append(int(torch.where(p >= ALPHA * p.max(), p ** (1 + BETA) / q**BETA, 0).argmax()))
    return tokens[len(prompt) :]


@pytest.mark.parametrize("speculation", [{}, {"tree_size": 7}, {"num_speculative_tokens": 3}])
def test_speculative_contrastive_decoding_equals_the_plain_formula(llama, near_copy, speculation, capsys):
    decoder = Decoder.from_pretrained(llama, near_copy, **CONTRAST, **speculation)
    assert "changes the output distribution" in capsys.readouterr().err
    results = decoder.generate_batch(PROMPTS, max_new_tokens=24)

    expert, amateur = tiny.stock(llama), tiny.stock(near_copy)
    expected = [by_the_formula(expert, amateur, prompt, 24) for prompt in PROMPTS]
    assert [result.token_ids for result in results] == expected
    assert expected != [tiny.greedy(expert, prompt, 24) for prompt in PROMPTS]
    assert not speculation or sum(result.stats.accepted for result in results)


def test_an_evaluation_compares_with_plain_contrastive_decoding_and_says_so(run, llama, near_copy, prompts):
    flags = "--target", llama, "--data", prompts, "--limit", 2, "--max-new-tokens", 12, "--contrastive-beta", 2
    results = json.loads(run("eval", near_copy, *flags, "--json")[1])
    assert (results["identical"], results["settings"]["contrastive_beta"]) == (2, 2)
    assert "changes the output distribution" in run("eval", near_copy, *flags)[1]


def test_only_a_draft_model_can_be_the_amateur(llama, medusa):
    for drafter in "ngram", medusa:
        with pytest.raises(DraftsmithError, match="needs a draft model"):
            Decoder.from_pretrained(llama, drafter, **CONTRAST)
