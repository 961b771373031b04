"""Counts, rates and times against worked examples."""

import json
from types import SimpleNamespace

import pytest
import torch

from draftsmith import Decoder, evaluate_drafter
from draftsmith.data.chat.format import ChatFormat
from draftsmith.decode import engine
from draftsmith.evaluate.figures import bootstrap, interval, latency, loops, ratio, repetition
from draftsmith.heads.methods.draft_model import DraftModel
from tests import tiny


def script_the_drafts(monkeypatch, text, wrong):
    """A draft model drafts the target's own `text`, except at the `wrong` positions."""
    tokens = torch.tensor([(token + (at in wrong)) % tiny.VOCABULARY for at, token in enumerate(text)] + [0] * 8)
    logits = 50.0 * torch.nn.functional.one_hot(tokens, tiny.VOCABULARY)
    monkeypatch.setattr(
        DraftModel, "first", lambda _, states, roots, cache: (logits[None, cache.context.lengths], states[:, None])
    )
    monkeypatch.setattr(DraftModel, "extend", lambda _, states, *given: (logits[None, given[-1].positions + 1], states))


@pytest.mark.parametrize("acceptance_only", [False, True])
def test_counts_and_rates_are_those_of_a_worked_example(acceptance_only, llama, target, tmp_path, monkeypatch):
    prompt = ChatFormat(target.tokenizer).prompt([{"role": "user", "content": "x"}])
    text = prompt + tiny.greedy(tiny.stock(llama), prompt, 14)
    script_the_drafts(monkeypatch, text, wrong={len(prompt) + at for at in (5, 7, 10)})
    data = tiny.write_rows(tmp_path / "rows.jsonl", [{"prompt": "x"}])

    found = evaluate_drafter(
        llama, target=llama, data=data, max_new_tokens=14, num_speculative_tokens=3, acceptance_only=acceptance_only
    )

    # Token 0 comes with the prompt. The rounds draft 1 2 3 | 5 6 7 | 6 7 8 | 8 9 10 | 11 12, and accept 3, 0, 1, 2, 2.
    assert (found.rounds, found.drafted, found.accepted, found.tokens) == (5, 14, 8, 13)
    assert (found.mean_accepted_length, found.acceptance_rate, found.rejection_share) == (13 / 5, 8 / 14, 3 / 5)
    assert (found.drafted_by_position, found.accepted_by_position) == ([5, 5, 4], [4, 3, 1])
    assert found.conditional_acceptance == [4 / 5, 3 / 4, 1 / 2]
    assert found.cumulative_acceptance == [4 / 5, 3 / 5, 1 / 5]
    assert (found.speedup is None, found.identical) == ((True, None) if acceptance_only else (False, 1))
    # The chain of 4 accepts 1 2 3 4 | 6 | 8 9 | 11 12.
    assert json.loads(json.dumps(found.to_dict(), allow_nan=False))["chain"]["accepted_by_position"] == [4, 3, 1, 1]


def test_latencies_are_percentiles_over_requests():
    answers = [SimpleNamespace(arrived=10.0, times=[10.0 + wait, 10.0 + wait, 12.0 + wait]) for wait in range(1, 102)]
    found = latency(answers)
    assert found["time_to_first_token"] == {"p50": 51, "p95": 96, "p99": 100}
    assert found["time_per_output_token"] == {"p50": 1, "p95": 1, "p99": 1}
    assert found["throughput"]["p50"] == 3 / 53


def test_repetition_is_the_share_of_4_grams_seen_before_in_the_same_answer():
    answers = [SimpleNamespace(new_tokens=tokens) for tokens in ([1, 2] * 5, [1, 2, 1, 2, 3, 4], [9])]
    assert repetition(answers) == pytest.approx(5 / 10)
    assert list(map(loops, answers)) == [True, False, False]


def test_an_interval_has_the_width_that_theory_gives_and_keeps_a_conversation_together():
    values = [(index % 2, 1) for index in range(400)]
    assert interval(ratio(*bootstrap(range(400), values))) == pytest.approx([0.451, 0.549], abs=0.006)
    assert interval(ratio(*bootstrap([index // 2 for index in range(400)], values))) is None


def test_a_later_turn_follows_the_targets_own_answer_and_is_grouped_by_its_length(llama, target, tmp_path, monkeypatch):
    asked, add = [], engine.Engine.add
    monkeypatch.setattr(engine.Engine, "add", lambda self, request: asked.append(request.prompt) or add(self, request))
    data = tiny.write_rows(tmp_path / "rows.jsonl", [{"turns": ["a", "b" * 100]}, {"turns": ["c"]}])

    found = evaluate_drafter("ngram", target=llama, data=data, max_new_tokens=5, batch_size=2)

    chat, question = ChatFormat(target.tokenizer), {"role": "user", "content": "a"}
    answer = target.tokenizer.decode(
        tiny.greedy(tiny.stock(llama), chat.prompt([question]), 5), skip_special_tokens=True
    )
    later = [question, {"role": "assistant", "content": answer}, {"role": "user", "content": "b" * 100}]
    assert chat.prompt(later) in asked
    assert (found.prompts, found.turns, found.identical) == (2, 3, 2)
    assert {name: each["turns"] for name, each in found.by_context_length.items()} == {"up to 128": 2, "up to 512": 1}
    assert evaluate_drafter("ngram", target=llama, data=data, max_new_tokens=5, turns=1).turns == 2


def test_prompts_from_the_training_data_are_warned_of(medusa, prompts, capsys):
    assert evaluate_drafter(medusa, acceptance_only=True).seen_in_training == 0
    assert "training data" not in capsys.readouterr().err
    assert evaluate_drafter(medusa, data=prompts, acceptance_only=True).seen_in_training == 3
    assert "3 of these 30 prompts were in the drafter's training data" in capsys.readouterr().err


def test_under_sampling_the_perplexity_is_the_targets_own(llama, near_copy, target, tmp_path):
    data = tiny.write_rows(tmp_path / "rows.jsonl", [{"prompt": "x"}])
    settings = {"max_new_tokens": 12, "temperature": 1.0, "seed": 3}
    found = evaluate_drafter(near_copy, target=llama, data=data, num_speculative_tokens=2, **settings)

    prompt = ChatFormat(target.tokenizer).prompt([{"role": "user", "content": "x"}])
    for name, options in {"plain": {}, "speculative": {"drafter": near_copy, "num_speculative_tokens": 2}}.items():
        answer = Decoder.from_pretrained(llama, **options).generate(prompt, **settings).token_ids
        loss = tiny.stock(llama)(
            torch.tensor([prompt + answer]), labels=torch.tensor([[-100] * len(prompt) + answer])
        ).loss
        assert found.perplexity[name] == pytest.approx(loss.exp().item(), rel=1e-3)
