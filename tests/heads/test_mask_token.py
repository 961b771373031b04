"""Which token a block drafter masks with."""

import pytest
import torch

from draftsmith import train_drafter
from draftsmith.formats.folder import DrafterFolder
from draftsmith.heads.parts.mask_token import choose_mask_token
from draftsmith.models.loading.target import load_target
from draftsmith.pipeline.planning.defaults import choose_defaults
from tests import tiny

PADDED = tiny.VOCABULARY + 6


def padding_with(folder, pad, **settings):
    tokenizer = tiny.byte_tokenizer()
    tokenizer.add_special_tokens({"pad_token": pad})
    return load_target(tiny.build(folder, tokenizer=tokenizer, **settings))


@pytest.mark.parametrize(
    ("pad", "settings", "mask"),
    [
        ("<|im_end|>", {"vocab_size": PADDED}, PADDED - 1),
        ("<|im_start|>", {"vocab_size": PADDED, "eos_token_id": [0, 1]}, PADDED - 1),  # as in Qwen
        ("[PAD]", {"vocab_size": PADDED}, tiny.VOCABULARY),
        ("<|im_end|>", {}, tiny.END),
        ("[PAD]", {}, 0),  # which lies beyond the embedding
    ],
)
def test_the_mask_is_in_the_embedding_and_ends_no_answer_if_a_row_is_spare(tmp_path, pad, settings, mask):
    assert choose_mask_token(padding_with(tmp_path, pad, **settings)) == mask


def test_a_row_of_zeros_is_no_mask(tmp_path):
    target = padding_with(tmp_path, "<|im_end|>", vocab_size=PADDED)
    target.lm.model.get_input_embeddings().weight[-2:] = 0
    assert choose_mask_token(target) == PADDED - 3


def test_a_new_drafter_records_its_mask_and_earlier_ones_keep_the_padding_token(tmp_path, prompts):
    target = padding_with(tmp_path / "target", "<|im_end|>", vocab_size=PADDED)
    recipe = tiny.recipe(target.identity.id, tmp_path / "new", method="dflash", data__sources=prompts, train__steps=1)
    train_drafter(recipe)
    unrecorded = tiny.random_head(target, tmp_path / "old", "dflash")
    masks = [DrafterFolder.open(str(each)).load(target, torch.float32).mask_token for each in (recipe.out, unrecorded)]
    assert masks == [PADDED - 1, tiny.END]
    assert "drafter.mask_token_id" not in choose_defaults(recipe, target, 1, stored={"data.self_written": 0})


def test_a_reserved_token_is_the_mask_where_no_row_is_spare(tmp_path):
    tokenizer = tiny.byte_tokenizer()
    tokenizer.add_special_tokens({"pad_token": "<|im_end|>"})
    tokenizer.add_tokens(["<|reserved_special_token_0|>", "<|python_tag|>"], special_tokens=True)
    target = load_target(tiny.build(tmp_path, tokenizer=tokenizer, vocab_size=len(tokenizer)))
    assert choose_mask_token(target) == tiny.VOCABULARY
