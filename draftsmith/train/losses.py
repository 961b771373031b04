"""The losses that every method can train with. p is the target's distribution and q the drafter's.

With a reduced draft vocabulary, p is not renormalised, because the mass outside it can never be accepted.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor


@dataclass(frozen=True)
class TeacherDistribution:
    """The target's distribution at some rows, over the draft vocabulary."""

    log_p: Tensor  # [rows, draft vocabulary]
    p: Tensor  # [rows, draft vocabulary]
    label: Tensor  # [rows]: the column of the sequence's own token, or -1 if it cannot be drafted
    entropy: Tensor  # [rows]: the entropy of p within the draft vocabulary, weighted by p's mass there

    @staticmethod
    def of(logits: Tensor, labels: Tensor, vocabulary: Tensor) -> "TeacherDistribution":
        """Build it from the target's logits [rows, vocabulary] and the sequence's tokens [rows]."""
        log_p = logits.log_softmax(dim=-1)
        if len(vocabulary) < logits.shape[1]:
            log_p = log_p.index_select(1, vocabulary)
        return _distribution(log_p, log_p.exp(), label_columns(labels, vocabulary))

    @staticmethod
    def narrow(logits: Tensor, labels: Tensor, vocabulary: Tensor) -> "TeacherDistribution":
        """Build it from the draft vocabulary's logits alone.

        The mass of p within the draft vocabulary counts as 1 if the sequence's token is in it, and as 0 otherwise.
        """
        log_p, columns = logits.log_softmax(dim=-1), label_columns(labels, vocabulary)
        return _distribution(log_p, log_p.exp().mul_((columns >= 0).to(log_p.dtype)[:, None]), columns)

    def at(self, rows: Tensor | slice) -> "TeacherDistribution":
        return TeacherDistribution(self.log_p[rows], self.p[rows], self.label[rows], self.entropy[rows])


def _distribution(log_p: Tensor, p: Tensor, label: Tensor) -> TeacherDistribution:
    mass = p.sum(dim=-1)
    return TeacherDistribution(log_p, p, label, torch.xlogy(mass, mass) - (p * log_p).sum(dim=-1))


def label_columns(labels: Tensor, vocabulary: Tensor) -> Tensor:
    column = torch.searchsorted(vocabulary, labels).clamp_max(len(vocabulary) - 1)
    return column.where(vocabulary[column] == labels, -1)


def overlap(log_q: Tensor, teacher: TeacherDistribution) -> Tensor:
    """Return a = Σ min(p, q), which is the probability that a token drawn from q is accepted."""
    return torch.minimum(teacher.p, log_q.exp()).sum(dim=-1)


def cross_entropy(log_q: Tensor, teacher: TeacherDistribution) -> Tensor:
    return -log_q.gather(-1, teacher.label.clamp_min(0)[:, None])[:, 0] * (teacher.label >= 0)


def forward_kl(log_q: Tensor, teacher: TeacherDistribution) -> Tensor:
    """Return KL(p‖q) within the draft vocabulary, weighted by the mass of p that lies in it."""
    return -(teacher.p * log_q).sum(dim=-1) - teacher.entropy


def reverse_kl(log_q: Tensor, teacher: TeacherDistribution) -> Tensor:
    return (log_q.exp() * (log_q - teacher.log_p)).sum(dim=-1)


def jensen_shannon(log_q: Tensor, teacher: TeacherDistribution) -> Tensor:
    log_mean = torch.logaddexp(teacher.log_p, log_q) - math.log(2)
    inside = (teacher.p * (teacher.log_p - log_mean) + log_q.exp() * (log_q - log_mean)).sum(dim=-1)
    return (inside + (1 - teacher.p.sum(dim=-1)) * math.log(2)) / 2


def total_variation(log_q: Tensor, teacher: TeacherDistribution) -> Tensor:
    return 1 - overlap(log_q, teacher)


def lk_log(log_q: Tensor, teacher: TeacherDistribution) -> Tensor:
    """Return −log a. It is summed in log space, so that it stays finite where p and q barely overlap."""
    return -torch.minimum(teacher.log_p, log_q).logsumexp(dim=-1)


def lk_hybrid(log_q: Tensor, teacher: TeacherDistribution) -> Tensor:
    """Return λ·KL(p‖q) + (1 − λ)(1 − a) with λ = exp(−3a).

    The loss is mostly KL while the drafter is far from the target, and later optimises acceptance directly.
    """
    a = overlap(log_q, teacher)
    blend = torch.exp(-3 * a.detach())
    return blend * forward_kl(log_q, teacher) + (1 - blend) * (1 - a)


def d_pace(probabilities: Tensor, counted: Tensor) -> Tensor:
    """Weight each guess by the accepted length that depends on it. All tensors are [depths, drafts].

    With s = (1 + the drafter's probability of the right token) / 2, depth j gets the sum over m ≥ j of s₁·…·sₘ.
    """
    reached = torch.where(counted > 0, (1 + probabilities) / 2, 1).cumprod(dim=0) * counted
    return reached.flip(0).cumsum(dim=0).flip(0)


Loss = Callable[[Tensor, TeacherDistribution], Tensor]  # log q [rows, draft vocabulary] -> [rows]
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
