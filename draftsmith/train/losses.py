"""The losses that every method can train with. p is the target's distribution and q the drafter's.

With a reduced draft vocabulary, p is not renormalised over it: the mass outside is lost to acceptance.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor


@dataclass(frozen=True)
class Lesson:
    """What the target says at some rows, over the draft vocabulary."""

    log_p: Tensor  # [rows, draft vocabulary]
    p: Tensor  # [rows, draft vocabulary]
    label: Tensor  # [rows]: the column of the sequence's own token, or -1 if it cannot be drafted
    likeliest: Tensor  # [rows]: the target's id of its likeliest token

    @classmethod
    def of(cls, logits: Tensor, labels: Tensor, vocabulary: Tensor) -> "Lesson":
        """From the target's logits [rows, vocabulary] and the sequence's tokens [rows]."""
        log_p = logits.log_softmax(dim=-1)
        if len(vocabulary) < logits.shape[1]:
            log_p = log_p.index_select(1, vocabulary)
        return cls(log_p, log_p.exp(), _columns(labels, vocabulary), logits.argmax(dim=-1))

    @classmethod
    def narrow(cls, logits: Tensor, labels: Tensor, vocabulary: Tensor) -> "Lesson":
        """From the draft vocabulary's logits alone. p's mass there counts as 1 if the sequence's token is there."""
        log_p, columns = logits.log_softmax(dim=-1), _columns(labels, vocabulary)
        return cls(log_p, log_p.exp() * (columns >= 0)[:, None], columns, labels)


def _columns(labels: Tensor, vocabulary: Tensor) -> Tensor:
    column = torch.searchsorted(vocabulary, labels).clamp_max(len(vocabulary) - 1)
    return column.where(vocabulary[column] == labels, -1)


def overlap(log_q: Tensor, lesson: Lesson) -> Tensor:
    """a = Σ min(p, q): the chance that a token drawn from q is accepted."""
    return torch.minimum(lesson.p, log_q.exp()).sum(dim=-1)


def cross_entropy(log_q: Tensor, lesson: Lesson) -> Tensor:
    return -log_q.gather(-1, lesson.label.clamp_min(0)[:, None])[:, 0] * (lesson.label >= 0)


def forward_kl(log_q: Tensor, lesson: Lesson) -> Tensor:
    """KL(p‖q) within the draft vocabulary, weighted by the mass of p that lies in it."""
    mass = lesson.p.sum(dim=-1)
    return (lesson.p * (lesson.log_p - log_q)).sum(dim=-1) - torch.xlogy(mass, mass)


def reverse_kl(log_q: Tensor, lesson: Lesson) -> Tensor:
    return (log_q.exp() * (log_q - lesson.log_p)).sum(dim=-1)


def jensen_shannon(log_q: Tensor, lesson: Lesson) -> Tensor:
    log_mean = torch.logaddexp(lesson.log_p, log_q) - math.log(2)
    inside = (lesson.p * (lesson.log_p - log_mean) + log_q.exp() * (log_q - log_mean)).sum(dim=-1)
    return (inside + (1 - lesson.p.sum(dim=-1)) * math.log(2)) / 2


def total_variation(log_q: Tensor, lesson: Lesson) -> Tensor:
    return 1 - overlap(log_q, lesson)


def lk_log(log_q: Tensor, lesson: Lesson) -> Tensor:
    """−log a, summed in log space so that it stays finite where p and q barely meet."""
    return -torch.minimum(lesson.log_p, log_q).logsumexp(dim=-1)


def lk_hybrid(log_q: Tensor, lesson: Lesson) -> Tensor:
    """λ·KL(p‖q) + (1 − λ)(1 − a) with λ = exp(−3a): KL while the drafter is far off, and then acceptance itself."""
    a = overlap(log_q, lesson)
    blend = torch.exp(-3 * a.detach())
    return blend * forward_kl(log_q, lesson) + (1 - blend) * (1 - a)


Loss = Callable[[Tensor, Lesson], Tensor]  # log q [rows, draft vocabulary] -> [rows]
LossName = Literal["ce", "kl", "reverse_kl", "js", "tv", "lk_log", "lk_hybrid"]
LOSSES: dict[str, Loss] = {
    "ce": cross_entropy,
    "kl": forward_kl,
    "reverse_kl": reverse_kl,
    "js": jensen_shannon,
    "tv": total_variation,
    "lk_log": lk_log,
    "lk_hybrid": lk_hybrid,
}
