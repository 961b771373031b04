"""Whether the output is still the target's: where greedy answers part, and how far an adapted target has drifted."""

import math
from collections.abc import Iterator, Sequence
from itertools import groupby, zip_longest
from typing import Any

import torch
from torch import Tensor

from draftsmith.decode.engine import Engine
from draftsmith.decode.sequence import Generation, Request
from draftsmith.models.loading.target import Target
from draftsmith.models.model import Features
from draftsmith.options.decoding import Sampling

_CHUNK = 256
_NOISE_TOKENS = 32


@torch.inference_mode()
def first_divergence(target: Target, plain: Generation, speculative: Generation) -> dict[str, Any] | None:
    """Where two greedy answers part, and how close the two tokens' logits are there. Or where just one of them ends."""
    pairs = enumerate(zip_longest(plain.new_tokens, speculative.new_tokens))
    position, both = next(((at, pair) for at, pair in pairs if pair[0] != pair[1]), (None, (0, 0)))
    if position is None:
        return None
    if None in both:
        return {"position": position, "logit_gap": None, "noise": None}
    before = plain.tokens[: len(plain.request.prompt) + position]
    logits = target.lm.output(target.lm.forward_full([before]).hidden[-1:])[0]
    gap = abs(float(logits[both[0]] - logits[both[1]]))
    return {"position": position, "logit_gap": gap, "noise": _rounding_noise(target, plain, len(before))}


def _rounding_noise(target: Target, plain: Generation, end: int) -> float:
    """How far the gap between the two best logits moves, without any drafter, when the batch has another shape.

    The stretch before `end` is decoded plainly, a token in each pass, and then computed again in one pass.
    """
    start = max(len(plain.request.prompt), end - _NOISE_TOKENS // 2)
    request = Request(plain.tokens[:start], Sampling(max_new_tokens=_NOISE_TOKENS, ignore_eos=True), keep_features=True)
    (again,) = Engine(target).run([request])
    stepwise, at_once = (
        target.lm.output(features.hidden[start - 1 :])
        for features in (Features.join(again.features), target.lm.forward_full([again.tokens[:-1]]))
    )
    best, tokens = stepwise.topk(2)
    moved = (best.diff() - at_once.gather(1, tokens).diff()).abs().max()
    return max(float(moved), torch.finfo(target.lm.dtype).eps * float(best.abs().max()))  # a logit's last bit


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
        chunks = (_log_probabilities(model, answer) for model in (original, adapted))
        for (log_p, labels), (log_q, _) in zip(*chunks, strict=True):
            rows = torch.arange(len(labels))
            parts = (log_p.exp() * (log_p - log_q)).sum(), -log_p[rows, labels].sum(), -log_q[rows, labels].sum()
            sums += torch.stack(parts).cpu()
            tokens += len(labels)
    kl, original_loss, adapted_loss = (sums / tokens).tolist()
    return {"kl": kl, "original_perplexity": math.exp(original_loss), "adapted_perplexity": math.exp(adapted_loss)}
