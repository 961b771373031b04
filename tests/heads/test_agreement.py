import math

import pytest
import torch

from draftsmith import Decoder
from draftsmith.data.rows import Example
from draftsmith.heads.base import Accepted, Batch, Node, frequent_tokens
from draftsmith.target.model import Features
from draftsmith.train.recipe import METHODS
from draftsmith.train.trainee import Trainee
from tests import tiny


@pytest.mark.parametrize("method", METHODS)
@torch.no_grad()
def test_the_teacher_forced_and_incremental_passes_agree(method, llama, target, tmp_path):
    drafter = Trainee(tiny.recipe(llama, tmp_path, method=method), target).drafter
    for weight in drafter.parameters():
        weight += 0.1 * torch.randn_like(weight)
    tokens, root = tiny.random_tokens(14), 8
    features = target.lm.whole([tokens[:-1]], drafter.taps)
    states = drafter(Batch.pack([Example(tuple(tokens), (True,) * 14)], features)).states

    session = drafter.session(slots=2)
    session.observe([Accepted(1, 0, tokens[:6], features[:5])])
    session.first([1])
    session.extend([Node(1, 99, -1, 1)])  # a draft that is rejected
    session.observe([Accepted(1, 5, tokens[5 : root + 1], features[5:root])])
    drafted = [session.first([1])[0]]
    for depth in range(1, 4):
        # A decoy comes before the true token at every depth.
        parent = 2 * depth - 3
        drafted.append(session.extend([Node(1, 99, parent, depth), Node(1, tokens[root + depth], parent, depth)])[1])

    # A draft model is the same at every depth, so it has only one.
    forced = [drafter.logits(states[min(depth, len(states) - 1), root + depth]) for depth in range(4)]
    torch.testing.assert_close(torch.stack(drafted), torch.stack(forced), atol=1e-4, rtol=1e-4)


def test_a_worked_table_of_features_labels_and_masks_at_every_depth(llama, target, tmp_path):
    medusa = Trainee(tiny.recipe(llama, tmp_path, drafter__num_heads=2), target).drafter
    examples = [
        Example((10, 11, 12, 13, 14, 15), (False, False, True, True, True, True)),
        Example((20, 21, 22, 23), (False, True, True, True)),
    ]
    # Each feature is its token's id, and an untrained head passes it through.
    hidden = torch.tensor([10, 11, 12, 13, 14, 20, 21, 22.0])[:, None].expand(-1, 32)
    batch = Batch.pack(examples, Features(hidden, hidden[:, :0]))

    prediction = medusa(batch)

    table = [
        list(zip(states[mask, 0].tolist(), batch.labels[mask].tolist(), strict=True))
        for states, mask in zip(prediction.states, prediction.mask, strict=True)
    ]
    assert table == [[(11, 13), (12, 14), (13, 15), (20, 22), (21, 23)], [(11, 14), (12, 15), (20, 23)]]


def test_heads_that_know_their_answers_by_heart_draft_them_in_the_real_decoder(medusa):
    decoder = Decoder.from_pretrained(drafter=medusa, num_speculative_tokens=4)
    results = decoder.generate_batch([row["prompt"] for row in tiny.questions(30)], max_new_tokens=11)
    assert sum(result.stats.rounds == math.ceil(result.stats.tokens / 5) for result in results) >= 3


def test_the_draft_vocabulary_is_the_commonest_answer_tokens_and_then_the_lowest_ids():
    example = Example((9, 9, 9, 7, 5, 7), (False, False, False, True, True, True))
    assert frequent_tokens([example], vocab_size=10, size=4).tolist() == [0, 1, 5, 7]
