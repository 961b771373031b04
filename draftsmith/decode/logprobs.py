"""Log-probabilities of emitted tokens. They are computed after a round, and only for requests that ask for them."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from draftsmith.models.model import CausalLM


@dataclass(frozen=True, slots=True)
class Logprob:
    """A token's log-probability before penalties, temperature and truncation, as in vLLM."""

    token_id: int
    logprob: float
    top: dict[int, float]  # the likeliest tokens at its position, in descending order


def logprobs_of(
    lm: CausalLM,
    hidden: Tensor,  # [tokens, width]: the hidden state from which each token was chosen
    tokens: Sequence[int],
    listed: Sequence[int],  # how many alternatives to list for each token
) -> list[Logprob]:
    scores = lm.output(hidden).log_softmax(dim=1)
    own = scores.gather(1, torch.tensor(tokens, device=scores.device)[:, None])[:, 0].tolist()
    values, ids = (part.tolist() for part in scores.topk(min(max(listed), scores.shape[1])))
    return [
        Logprob(token, own[at], dict(zip(ids[at][:count], values[at][:count], strict=True)))
        for at, (token, count) in enumerate(zip(tokens, listed, strict=True))
    ]
