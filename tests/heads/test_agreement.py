import math

import pytest
import torch

from draftsmith import Decoder, train_drafter
from draftsmith.data.rows import Example
from draftsmith.heads.base import frequent_tokens
from draftsmith.heads.batch import Batch
from draftsmith.heads.chain import chain_logits
from draftsmith.heads.parts import masks
from draftsmith.models.loading.target import load_target
from draftsmith.models.model import Features
from draftsmith.options.loading import Loading
from draftsmith.train.batches.corpus import Corpus
from draftsmith.train.trainee import Trainee
from tests import tiny
from tests.tiny import HEADS

OPTIONS = {name: {"anchor_share": 1.0} for name in ("dflash", "dspark", "dflash2")}
OPTIONS |= {name: {"unroll": 4} for name in ("redrafter", "eagle", "eagle3", "mtp")}
VARIANTS = [
    *((method, {}) for method in (*HEADS, "draft-model")),
    ("eagle", {"num_layers": 2}),
    ("eagle3", {"fc_norm": False, "norm_output": False, "taps": [0, 2]}),
    ("eagle3", {"num_layers": 3}),
    ("mtp", {"shared": False}),
    ("eagle3", {"sliding_window": 6}),
    ("dflash", {"sliding_window": 7}),
    ("dflash", {"num_layers": 2, "previous_token_rank": 4}),
    ("dflash", {"num_layers": 3, "sliding_window": 7, "window_layers": [0, 1], "causal_layers": [1, 2]}),
    ("dspark", {"factored": False, "sample_from_anchor": False, "block_size": 5, "rank": 40}),
    ("dflash2", {"factored": False, "num_layers": 2, "conv_kernel_size": 3, "selector_top_k": 5}),
]


@pytest.mark.parametrize(("method", "options"), VARIANTS)
@torch.no_grad()
def test_the_teacher_forced_and_incremental_passes_agree(method, options, llama, target, tmp_path, monkeypatch):
    monkeypatch.setattr(masks, "_CPU_QUERIES", 10)
    recipe = tiny.recipe(llama, tmp_path, method=method, drafter=OPTIONS.get(method, {}) | options)
    drafter = Trainee(recipe, target).drafter
    for weight in drafter.parameters():
        weight += 0.1 * torch.randn_like(weight)
    tokens, root = tiny.random_tokens(14), 8
    # Another sequence is packed in front, which the one under test must not see.
    examples = [Example(tuple(each), (True,) * len(each)) for each in (tiny.random_tokens(7, seed=1), tokens)]
    features = target.lm.forward_full([example.tokens[:-1] for example in examples], drafter.taps)
    prediction, features = drafter(Batch.pack(examples, features)), features[6:]

    drafted = chain_logits(drafter, tokens[: root + 1], features[:root], tokens[root + 1 : root + 4])

    # A head's guesses are those of one anchor. A draft model makes one guess at each.
    states = prediction.states[:4, 6 + root - 1] if prediction.first else prediction.states[0, 6 + root :][:4]
    forced = list(map(drafter.logits, states))
    torch.testing.assert_close(drafted, torch.stack(forced), atol=1e-4, rtol=1e-4)
    drafter.requires_grad_(False).tune("exact")
    tuned = chain_logits(drafter, tokens[: root + 1], features[:root], tokens[root + 1 : root + 4])
    torch.testing.assert_close(tuned, drafted, atol=1e-4, rtol=1e-4)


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
        [(states[anchor, 0], batch.labels[row]) for row, anchor in enumerate(anchors) if anchor >= 0]
        for states, anchors in zip(prediction.states, batch.host.guesses(2, prediction.first), strict=True)
    ]
    assert table == [[(11, 13), (12, 14), (13, 15), (20, 22), (21, 23)], [(11, 14), (12, 15), (20, 23)]]


@pytest.mark.parametrize("method", HEADS)
@pytest.mark.exhaustive
def test_a_head_that_knows_its_answers_by_heart_drafts_them_in_the_real_decoder(method, llama, prompts, tmp_path):
    settings = {"train__steps": 120, "train__learning_rate": 0.01, "train__loss": "ce", "data__rows": 2}
    options = OPTIONS.get(method, {"num_layers": 2})
    train_drafter(
        tiny.recipe(llama, tmp_path / "run", method=method, drafter=options, data__sources=prompts, **settings)
    )
    learnt = [list(each.tokens[: each.mask.index(True)]) for each in Corpus(tmp_path / "run" / "corpus").training]

    chain = Decoder.from_pretrained(drafter=tmp_path / "run", num_speculative_tokens=4)
    for result in chain.generate_batch(learnt, max_new_tokens=11):
        assert result.stats.rounds == math.ceil(result.stats.tokens / 5)

    # On any prompt, as a tree with lookup and in a ragged batch, it changes neither greedy nor sampled output.
    mixed, plain = [*learnt, tiny.random_tokens(3), tiny.random_tokens(6) * 3], Decoder.from_pretrained(llama)
    tree = Decoder.from_pretrained(drafter=tmp_path / "run", tree_size=10)
    for sampling in {}, {"temperature": 0.5, "seed": 0}:
        ours, theirs = (
            each.generate_batch(mixed, batch_size=3, max_new_tokens=16, **sampling) for each in (tree, plain)
        )
        assert [result.token_ids for result in ours] == [result.token_ids for result in theirs]


@pytest.mark.parametrize("family", ["gpt2", "gemma3_text", "gpt_neox", "gpt_oss"])
def test_every_head_sizes_itself_to_the_target_and_trains_under_bf16(family, tmp_path):
    name = tiny.build(tmp_path, family)
    target, example = load_target(name, Loading(dtype="bfloat16")), Example(tuple(range(2, 14)), (True,) * 12)
    for method in HEADS:
        trainee = Trainee(tiny.recipe(name, tmp_path, method=method, train__precision="bf16"), target)
        with trainee.autocast():
            loss = trainee(
                Batch.pack([example], target.lm.forward_full([example.tokens[:-1]], trainee.drafter.taps)), step=0
            )
        loss.backward()
        assert all(weight.grad.isfinite().all() and weight.grad.any() for weight in trainee.trained().values()), method


@pytest.mark.parametrize("method", ["eagle3", "dflash"])
def test_what_training_keeps_for_backward_grows_linearly_with_the_context(method, llama, target, tmp_path):
    head = Trainee(tiny.recipe(llama, tmp_path, method=method), target).drafter

    def kept(length):
        storages = {}

        def note(tensor):
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        example = Example(tuple(tiny.random_tokens(length + 1)), (True,) * (length + 1))
        features = Features(torch.randn(length, 32), torch.randn(length, 32 * len(head.taps)))
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            head(Batch.pack([example], features))
        return sum(storages.values())

    assert kept(8000) < 8.5 * kept(1000)


def test_a_drafter_s_confidence_is_what_the_controller_is_told(llama, target, tmp_path):
    folder, drafted = tiny.random_head(target, tmp_path, "dspark"), []
    for bias in -9.0, 9.0:
        decoder = Decoder.from_pretrained(llama, folder, tree_size=4, preset="code", min_confidence=0.5, lookup=False)
        head = decoder._pair.drafter.confidence_head
        head.register_forward_hook(lambda _, __, output, bias=bias: output * 0 + bias)
        drafted.append(len(decoder.generate("x", max_new_tokens=20).stats.drafted_by_position))
    assert drafted == [1, 4]


def test_a_head_rotates_with_the_targets_own_base_and_scaling(tmp_path):
    rope = {"rope_type": "linear", "rope_theta": 50.0, "factor": 2.0}
    name, positions = tiny.build(tmp_path, rope_parameters=rope), torch.arange(200)
    head = Trainee(tiny.recipe(name, tmp_path, method="eagle3"), load_target(name)).drafter.bfloat16()
    cos, sin = tiny.stock(name).model.rotary_emb(torch.zeros(1), positions[None])
    rotation = head.rope.at(positions)
    torch.testing.assert_close(
        (rotation.cos[:, 0], rotation.sin[:, 0]), (cos[0], sin[0] * torch.tensor([-1] * 4 + [1] * 4))
    )


def test_the_draft_vocabulary_is_the_commonest_answer_tokens_and_then_the_lowest_ids():
    assert frequent_tokens(torch.tensor([7, 5, 7]).bincount(minlength=10), size=4).tolist() == [0, 1, 5, 7]
