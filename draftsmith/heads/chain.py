"""A drafter's incremental pass along given tokens, without a decoder. It is how two drafters are compared."""

from collections.abc import Sequence

import torch
from torch import Tensor

from draftsmith.heads.base import Drafter
from draftsmith.models.attention.interface import KVCache
from draftsmith.models.attention.metadata import Context
from draftsmith.models.attention.packing import Packing
from draftsmith.models.attention.pool import pages_for
from draftsmith.models.model import Features


@torch.inference_mode()
def chain_logits(drafter: Drafter, tokens: Sequence[int], features: Features, forced: Sequence[int]) -> Tensor:
    """[1 + forced, draft vocabulary]: its guess after `tokens`, and then after each of `forced` as if drafted.

    `features` are the target's, at all of `tokens` but the last.
    """
    device, pool = drafter.vocabulary.device, drafter.new_pool()
    pool.grow(1 + pages_for(len(tokens) + len(forced) + drafter.block_size))
    table, accepted = [range(1, pool.pages)], torch.tensor(tokens[1 - drafter.cache_offset :], device=device)

    empty = KVCache(pool, Context.of(table, [0], device))
    states = drafter.prefill(accepted, drafter.inputs(features), empty.chain(Packing([len(accepted)], device)))
    cache = empty.at(Context.of(table, [len(accepted)], device))
    logits, states = drafter.first(states[-1:], accepted[-1:], cache)
    chain = [logits]
    for depth, token in enumerate(forced, start=1):
        depths = torch.arange(depth, device=device)[None]
        attention = cache.tree(torch.ones_like(depths, dtype=torch.bool)[None], depths)
        logits, states = drafter.extend(states, torch.tensor([[token]], device=device), depth, attention)
        chain.append(logits)
    return torch.cat(chain)[:, 0]
