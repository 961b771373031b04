"""From logits to a token. The order of penalty, temperature, top-k and top-p is transformers'."""

import hashlib
from collections.abc import Collection

import torch
from torch import Tensor

from draftsmith.decode.settings import Sampling

_LIKELY_NUCLEUS = 256


def uniform(seed: int, position: int, purpose: str) -> float:
    """A draw from [0, 1) that depends on nothing else, so neither batching nor rejected drafts can shift it."""
    bits = hashlib.blake2b(f"{seed} {position} {purpose}".encode(), digest_size=8).digest()
    return (int.from_bytes(bits) >> 11) / 2**53


def penalised(logits: Tensor, penalty: float, seen: Collection[int]) -> Tensor:
    if penalty == 1:
        return logits
    ids = torch.tensor(list(seen), device=logits.device)
    scores = logits[ids]
    return logits.index_put((ids,), torch.where(scores < 0, scores * penalty, scores / penalty))


def distribution(logits: Tensor, sampling: Sampling) -> Tensor:
    """[vocabulary] -> the probabilities that sampling draws from."""
    logits = logits / sampling.temperature
    if 0 < sampling.top_k < len(logits):
        logits = logits.masked_fill(logits < logits.topk(sampling.top_k).values[-1], -torch.inf)
    probabilities = logits.softmax(dim=0)
    return _nucleus(probabilities, sampling.top_p) if sampling.top_p < 1 else probabilities


def _nucleus(probabilities: Tensor, top_p: float) -> Tensor:
    top, ids = probabilities.topk(min(_LIKELY_NUCLEUS, len(probabilities)))
    if top.sum() < top_p:  # sorting everything is slow, and seldom needed
        top, ids = probabilities.sort(descending=True)
    kept = top * (top.cumsum(dim=0) - top < top_p)
    return torch.zeros_like(probabilities).index_put((ids,), kept / kept.sum())


def draw(weights: Tensor, chance: float) -> int:
    """Invert the cumulative distribution of `weights`, which need not sum to 1, at `chance`."""
    cumulative = weights.cumsum(dim=0)
    # The first entry that reaches a positive threshold has positive weight, even where rounding hits the total.
    return int(torch.searchsorted(cumulative, cumulative[-1] * (1 - chance)))
