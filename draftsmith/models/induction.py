"""Finding the layers with which a model copies from its context.

Random tokens are shown twice. An induction head then attends from each token of the repeat to the one that followed
it the first time (Olsson et al., 2022). It can match them only because a layer below it has told each position
which token came before.
"""

from collections.abc import Hashable

import torch
from torch import Tensor

from draftsmith.models.attention.interface import Attention
from draftsmith.models.attention.metadata import AttentionMetadata, AttentionOptions
from draftsmith.models.attention.packing import Packing
from draftsmith.models.model import CausalLM

_PERIOD = 40
_CLEAR = 0.5  # the share of a head's attention that makes it an induction head
_USUAL = AttentionOptions()


class _Probe(Attention):
    def __init__(self, metadata: AttentionMetadata) -> None:
        super().__init__(metadata)
        self.scores: list[float] = []

    def __call__(
        self, layer: Hashable, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions = _USUAL
    ) -> Tensor:
        keys = key[0].repeat_interleave(query.shape[1] // key.shape[1], dim=0)
        logits = query[0].float() @ keys.float().mT * (options.scale or query.shape[3] ** -0.5)
        weights = (logits + torch.full_like(logits[0], -torch.inf).triu(1)).softmax(dim=-1)
        self.scores.append(float(weights.diagonal(1 - _PERIOD, 1, 2)[:, 2 - _PERIOD :].mean(dim=1).max()))
        return super().__call__(layer, query, key, value, options)


@torch.no_grad()
def induction_scores(lm: CausalLM) -> list[float]:
    """Of the best head in each attention layer."""
    once = torch.randint(lm.vocab_size // 2, (_PERIOD + 1,), generator=torch.Generator().manual_seed(0))
    tokens = torch.cat([once, once[1:]]).to(lm.device)  # the first is an attention sink, and is not repeated
    lm(tokens, probe := _Probe(AttentionMetadata(Packing([len(tokens)], lm.device))))
    return probe.scores


def copying_layers(lm: CausalLM) -> list[int]:
    """The layer below the first induction head, and then each layer that has one."""
    if (lm.context_length or 2**31) <= 2 * _PERIOD or len(scores := induction_scores(lm)) != len(lm.layers):
        return []
    found = [layer for layer in range(1, len(scores)) if scores[layer] > _CLEAR]
    return [found[0] - 1, *found] if found else []
