"""The cost model's inputs from a replayed chain."""

from itertools import takewhile

import pytest
import torch

from draftsmith import evaluate_drafter
from draftsmith.decode.model_pair import load_pair
from draftsmith.decode.sequence import Request
from draftsmith.distill.teacher import LocalTeacher
from draftsmith.evaluate.prediction.cost_model import CostModel
from draftsmith.evaluate.prediction.stopping import by_min_probability
from draftsmith.evaluate.replay import Replayer, greedy_chain, record
from draftsmith.options.decoding import PRESETS, Preset, Sampling
from draftsmith.options.loading import Loading
from tests import tiny


@pytest.mark.parametrize("execution", ["eager", "graph"])
@torch.no_grad()
def test_each_threshold_is_counted_as_llama_cpp_would_stop(execution, llama, near_copy):
    """Counted with transformers alone, at the rounds of the whole chain."""
    student, length, prompts, rounds = tiny.stock(near_copy), 3, [tiny.random_tokens(n, n) for n in (9, 1, 20)], []
    for prompt in prompts:
        answer, done = tiny.greedy(tiny.stock(llama), prompt, 14), 1
        while done < len(answer):
            draft, sure = [], []
            for _ in answer[done:-1][:length]:
                best = (
                    student(torch.tensor([prompt + answer[:done] + draft], device=student.device))
                    .logits[0, -1]
                    .topk(10)
                )
                draft, sure = [*draft, best.indices[0].item()], [*sure, best.values.softmax(0)[0].item()]
            rounds.append((sure, right := sum(takewhile(bool, map(int.__eq__, draft, answer[done:])))))
            done += right + 1

    pair = load_pair(llama, str(near_copy), greedy_chain(length), Loading(execution=execution))
    replayer = Replayer(pair.target, pair.drafter, pair.speculation, 3)
    replayer.replay(
        record(LocalTeacher(pair.target), [Request(each, Sampling(max_new_tokens=14)) for each in prompts], (), 3)
    )
    found = by_min_probability(list(replayer.drafts.values()))
    for row in found:
        kept = [(sum(takewhile(bool, (p >= row["min_probability"] for p in sure))), right) for sure, right in rounds]
        assert row["drafted_by_position"] == [sum(drafted > at for drafted, _ in kept) for at in range(length)]
        assert row["accepted_by_position"] == [sum(min(each) > at for each in kept) for at in range(length)]
    assert found[0]["accepted_by_position"][0] > found[-1]["accepted_by_position"][0]


def test_the_reported_chain_is_a_chain_whatever_the_presets_are(llama, near_copy, prompts, monkeypatch):
    for name in PRESETS:
        monkeypatch.setitem(PRESETS, name, Preset(branches=8))
    found = evaluate_drafter(
        near_copy, target=llama, data=prompts, limit=2, max_new_tokens=12, temperature=1.0, acceptance_only=True
    )
    assert len(found.chain["drafted_by_position"]) == 4
    assert found.chain["drafted"] == sum(found.chain["drafted_by_position"])


def test_a_shorter_chain_is_never_predicted_more_tokens_than_the_longer_one_made(llama, near_copy, prompts):
    """Answers so short that their ends cut many rounds."""
    found = evaluate_drafter(near_copy, target=llama, data=prompts, limit=8, max_new_tokens=4, acceptance_only=True)
    chain = found.credited["chain"]
    model = CostModel.of(chain, {"verify": [1], "first_draft_step": 0, "further_draft_step": 0})
    assert 1 < model.tokens(2) <= model.tokens(4) == pytest.approx(chain["mean_accepted_length"])
