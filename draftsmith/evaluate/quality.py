"""Whether the output is still the target's: where greedy answers part, and how far an adapted target has drifted."""

import math
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from draftsmith.decode.engine import Engine
from draftsmith.decode.sequence import Generation, Request
from draftsmith.models.loading import Target

_CHUNK = 256


@torch.inference_mode()
def first_divergence(target: Target, plain: Generation, speculative: Generation) -> dict[str, Any] | None:
    """Where two greedy answers part, and how close the two tokens' logits are there. A near-tie is rounding."""
    pairs = enumerate(zip(plain.new_tokens, speculative.new_tokens, strict=False))
    position = next((at for at, (one, other) in pairs if one != other), None)
    if position is None:
        return None
    hidden = target.lm.forward_full([plain.tokens[: len(plain.request.prompt) + position]]).hidden[-1:]
    logits = target.lm.output(hidden)[0]
    gap = logits[plain.new_tokens[position]] - logits[speculative.new_tokens[position]]
    return {"position": position, "logit_gap": abs(float(gap))}


@torch.inference_mode()
def perplexity(target: Target, answers: Sequence[Generation]) -> float:
    """The target's own, at temperature 1, per token of the answers."""
    loss = 0.0
    for answer in answers:
        for log_p, labels in _log_probabilities(target, answer):
            loss -= float(log_p.gather(1, labels[:, None]).sum())
    return math.exp(loss / sum(len(answer.new_tokens) for answer in answers))


def _log_probabilities(target: Target, answer: Generation) -> Iterator[tuple[Tensor, Tensor]]:
    """The target's distributions along an answer [tokens, vocabulary] and the answer's tokens, a chunk at a time."""
    hidden = target.lm.forward_full([answer.tokens[:-1]]).hidden[len(answer.request.prompt) - 1 :]
    for states, labels in zip(hidden.split(_CHUNK), torch.tensor(answer.new_tokens).split(_CHUNK), strict=True):
        log_p = target.lm.output(states).log_softmax(dim=-1)
        yield log_p, labels.to(log_p.device)


def coloured(answer: Generation) -> list[list[str]]:
    """The answer's text in pieces, each with who proposed it."""
    text, pieces = answer.transcript.text, []
    ends = [0, *answer.transcript.ends[:-1], len(text)]
    for source, tokens in groupby(range(len(answer.sources)), key=answer.sources.__getitem__):
        run = list(tokens)
        pieces.append([text[ends[run[0]] : ends[run[-1] + 1]], source])
    return [piece for piece in pieces if piece[0]]


@torch.inference_mode()
def drift(original: Target, adapted: Target, requests: Sequence[Request], batch_size: int) -> dict[str, float]:
    """Per token of the original's own answers: KL(original‖adapted), and each model's perplexity."""
    sums, tokens = torch.zeros(3), 0
    for answer in Engine(original, slots=batch_size).run(requests):
        chunks = (_log_probabilities(each, answer) for each in (original, adapted))
        for (log_p, labels), (log_q, _) in zip(*chunks, strict=True):
            rows = torch.arange(len(labels))
            parts = (log_p.exp() * (log_p - log_q)).sum(), -log_p[rows, labels].sum(), -log_q[rows, labels].sum()
            sums += torch.stack(parts).cpu()
            tokens += len(labels)
    kl, original_loss, adapted_loss = (sums / tokens).tolist()
    return {"kl": kl, "original_perplexity": math.exp(original_loss), "adapted_perplexity": math.exp(adapted_loss)}
