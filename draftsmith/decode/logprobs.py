"""Log-probabilities of emitted tokens. They are taken after a round, so they add nothing to one that needs none."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from draftsmith.models.model import CausalLM


@dataclass(frozen=True, slots=True)
class Logprob:
    """Under the target's own distribution, before penalties, temperature and any cut, as in vLLM."""

    token_id: int
    logprob: float
    top: dict[int, float]  # of the likeliest tokens at its place, in descending order


def logprobs_of(lm: CausalLM, hidden: Tensor, tokens: Sequence[int], listed: Sequence[int]) -> list[Logprob]:
    """Of `tokens`, from the `hidden` state [tokens, width] before each, with so many of the likeliest `listed`."""
    scores = lm.output(hidden).log_softmax(dim=1)
    own = scores.gather(1, torch.tensor(tokens, device=scores.device)[:, None])[:, 0].tolist()
    values, ids = (each.tolist() for each in scores.topk(min(max(listed), scores.shape[1])))
    return [
        Logprob(token, own[at], dict(zip(ids[at][:count], values[at][:count], strict=True)))
        for at, (token, count) in enumerate(zip(tokens, listed, strict=True))
    ]
