"""The token whose embedding stands for the positions that a block drafter has yet to fill."""

import re

import torch

from draftsmith.models.loading.target import Target

_LAST_ROWS = 4096  # of the embedding, which hold its padding and some real tokens
_BLANK = 0.05  # of the largest norm among them
_RESERVED = re.compile(r"reserved|unused|placeholder|dummy|special_\d", re.IGNORECASE)  # in an added token's name


def named_mask_token(target: Target) -> int:
    """Return the mask token of a drafter whose options name none. Stored drafters rely on this order of choice."""
    named = target.tokenizer.mask_token_id, target.tokenizer.pad_token_id
    return next((token for token in named if token is not None and token < target.lm.vocab_size), 0)


@torch.no_grad()
def choose_mask_token(target: Target) -> int:
    """For a new drafter: a spare or reserved row, unless the tokenizer names a token that ends no answer.

    The search starts from the last row, since fine-tunes give the first spare ones to new tokens. It passes over rows
    that are all but zero, as padding often is, because a slot's first query is made from its embedding alone.
    """
    lm, tokenizer, named = target.lm, target.tokenizer, named_mask_token(target)
    stops = {*target.eos_ids, tokenizer.eos_token_id}
    spare = set(range(max(tokenizer.get_vocab().values()) + 1, lm.vocab_size))
    added = tokenizer.get_added_vocab()
    reserved = {row for token, row in added.items() if row < lm.vocab_size and _RESERVED.search(token)}
    if named in {tokenizer.mask_token_id, tokenizer.pad_token_id} - stops or not (spare or reserved):
        return named
    rows = torch.tensor([*reserved.union(range(lm.vocab_size)[-_LAST_ROWS:])], device=lm.device)
    norms = lm.embed(rows).float().norm(dim=-1)
    usable = {*rows[norms > _BLANK * norms.max()].tolist()} - stops
    return max(usable & (spare | reserved) or usable, default=named)
