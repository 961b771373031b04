"""From logits to a token. The order of penalty, temperature, top-k and top-p is transformers'."""

import hashlib
from collections.abc import Collection, Sequence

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


def likeliest(logits: Tensor) -> list[int]:
    """Of each row. On a CPU torch's argmax takes twenty times as long as numpy's."""
    return (logits.numpy() if logits.is_cpu else logits).argmax(1).tolist()


def distribution(logits: Tensor, sampling: Sampling) -> Tensor:
    """[rows, vocabulary] -> the probabilities that sampling draws from."""
    logits = logits / sampling.temperature
    if 0 < sampling.top_k < logits.shape[1]:
        logits = logits.masked_fill(logits < logits.topk(sampling.top_k).values[:, -1:], -torch.inf)
    probabilities = logits.softmax(dim=1)
    return _nucleus(probabilities, max(sampling.top_p, 1e-9)) if sampling.top_p < 1 else probabilities


def _nucleus(probabilities: Tensor, top_p: float) -> Tensor:
    top, ids = probabilities.topk(min(_LIKELY_NUCLEUS, probabilities.shape[1]))
    kept = top * (top.cumsum(dim=1) - top < top_p)
    nucleus = torch.zeros_like(probabilities).scatter_(1, ids, kept / kept.sum(dim=1, keepdim=True))
    # Sorting everything is slow, and seldom needed. Tokens below this cannot together fill what the nucleus leaves.
    least = (1 - top_p) / probabilities.shape[1]
    for row in (top.sum(dim=1) < top_p).nonzero()[:, 0].tolist():
        (likely,) = (probabilities[row] >= least).nonzero(as_tuple=True)
        top, order = probabilities[row, likely].sort(descending=True)
        kept = top * (top.cumsum(dim=0) - top < top_p)
        nucleus[row, likely[order]] = kept / kept.sum()
    return nucleus


def draw(weights: Tensor, chances: Sequence[float]) -> list[int]:
    """Invert the cumulative distribution of each row of `weights`, which need not sum to 1, at its chance."""
    cumulative = weights.cumsum(dim=1)
    # The first entry that reaches a positive threshold has positive weight, even where rounding hits the total.
    thresholds = cumulative[:, -1:] * cumulative.new_tensor([[1 - chance] for chance in chances])
    return torch.searchsorted(cumulative, thresholds)[:, 0].tolist()
