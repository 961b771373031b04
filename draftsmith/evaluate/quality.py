"""Whether the output is still the target's: where greedy answers part, and how far an adapted target has drifted."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from draftsmith.decode.engine import Engine
from draftsmith.decode.sequence import Generation, Request
from draftsmith.target.loading import Target

_CHUNK = 256


@torch.inference_mode()
def first_divergence(target: Target, plain: Generation, speculative: Generation) -> dict[str, Any] | None:
    """Where two greedy answers part, and how close the two tokens' logits are there. A near-tie is rounding."""
    pairs = enumerate(zip(plain.new_tokens, speculative.new_tokens, strict=False))
    position = next((at for at, (one, other) in pairs if one != other), None)
    if position is None:
        return None
    hidden = target.lm.whole([plain.tokens[: len(plain.request.prompt) + position]]).hidden[-1:]
    logits = target.lm.output(hidden)[0]
    gap = logits[plain.new_tokens[position]] - logits[speculative.new_tokens[position]]
    return {"position": position, "logit_gap": abs(float(gap))}


@torch.inference_mode()
def drift(original: Target, adapted: Target, requests: Sequence[Request], batch_size: int) -> dict[str, float]:
    """Per token of the original's own answers: KL(original‖adapted), and each model's perplexity."""
    sums, tokens = torch.zeros(3), 0
    for answer in Engine(original, slots=batch_size).run(requests):
        start = len(answer.request.prompt) - 1
        states = [each.lm.whole([answer.tokens[:-1]]).hidden[start:].split(_CHUNK) for each in (original, adapted)]
        for before, after, labels in zip(*states, torch.tensor(answer.new_tokens).split(_CHUNK), strict=True):
            log_p, log_q = original.lm.output(before).log_softmax(-1), adapted.lm.output(after).log_softmax(-1)
            rows = torch.arange(len(labels))
            parts = (log_p.exp() * (log_p - log_q)).sum(), -log_p[rows, labels].sum(), -log_q[rows, labels].sum()
            sums += torch.stack(parts).cpu()
            tokens += len(labels)
    kl, original_loss, adapted_loss = (sums / tokens).tolist()
    return {"kl": kl, "original_perplexity": math.exp(original_loss), "adapted_perplexity": math.exp(adapted_loss)}
