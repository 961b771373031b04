"""The token whose embedding stands for the positions that a block drafter has yet to fill."""

import torch

from draftsmith.models.loading import Target

_LAST_ROWS = 4096  # of the embedding, which hold its padding and some real tokens
_BLANK = 0.05  # of the largest norm among them


def named_mask_token(target: Target) -> int:
    """That of a drafter whose options name none. Stored drafters rely on this order."""
    named = target.tokenizer.mask_token_id, target.tokenizer.pad_token_id
    return next((token for token in named if token is not None and token < target.lm.vocab_size), 0)


@torch.no_grad()
def choose_mask_token(target: Target) -> int:
    """For a new drafter: a spare row of the embedding, unless the tokenizer names a token that ends no answer.

    The search starts from the last row, since fine-tunes give the first spare ones to new tokens. It passes over rows
    that are all but zero, as padding often is, because a slot's first query is made from its embedding alone.
    """
    lm, tokenizer, named = target.lm, target.tokenizer, named_mask_token(target)
    stops = {*target.eos_ids, tokenizer.eos_token_id}
    is_suitable = named in {tokenizer.mask_token_id, tokenizer.pad_token_id} - stops
    if is_suitable or max(tokenizer.get_vocab().values()) + 1 >= lm.vocab_size:
        return named
    rows = torch.arange(lm.vocab_size, device=lm.device)[-_LAST_ROWS:]
    norms = lm.embed(rows).float().norm(dim=-1)
    return max({*rows[norms > _BLANK * norms.max()].tolist()} - stops, default=named)
