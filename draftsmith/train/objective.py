"""The loss of a batch, computed in chunks so that no [tokens, vocabulary] tensor for all of it ever exists."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from draftsmith.heads.base import Prediction
from draftsmith.train.losses import Lesson, Loss, overlap


@dataclass(frozen=True)
class Tally:
    """Sums by depth, which add up over chunks and batches."""

    sums: Tensor  # [depths, 4]: guesses, loss, greedy matches, overlap

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(self.sums + other.sums)

    def means(self) -> dict[str, list[float]]:
        means = self.sums[:, 1:] / self.sums[:, :1].clamp_min(1)
        return dict(zip(("loss", "acceptance", "overlap"), means.T.tolist(), strict=True))


@dataclass(frozen=True)
class Objective:
    """How a student's states are scored against the target's."""

    teacher_logits: Callable[[Tensor], Tensor]
    student_logits: Callable[[Tensor, int], Tensor]  # from the states, and their depth from 0
    output_parameters: Sequence[nn.Parameter]  # the weights inside `student_logits`
    vocabulary: Tensor
    loss: Loss
    depth_decay: float
    chunk: int
    narrow_teacher: Callable[[Tensor], Tensor] | None = (
        None  # the draft vocabulary's logits, where training needs no more
    )

    def total(self, prediction: Prediction, teacher_hidden: Tensor, labels: Tensor) -> Tensor:
        """The summed loss. Each chunk's gradient is taken at once, and its logits are freed before the next."""
        trained = [weight for weight in self.output_parameters if weight.requires_grad]
        inputs = [prediction.states, *trained]
        gradients = [torch.zeros_like(tensor) for tensor in inputs]
        value = torch.zeros((), device=labels.device)
        if prediction.penalty is not None:
            weights = self.depth_decay ** torch.arange(len(prediction.mask), device=labels.device)
            value = (prediction.penalty * prediction.mask).sum(dim=1).mul(weights).sum()
        for rows in self._chunks(prediction):
            lesson = self._lesson(teacher_hidden[rows], labels[rows], narrow=True)
            for depth, mask in enumerate(prediction.mask[:, rows]):
                states = prediction.states[depth, rows].detach().requires_grad_()
                losses = self.loss(self.student_logits(states, depth).log_softmax(dim=-1), lesson)
                loss = (losses * mask).sum() * self.depth_decay**depth
                gradients[0][depth, rows], *parts = torch.autograd.grad(
                    loss, [states, *trained], materialize_grads=True
                )
                for gradient, part in zip(gradients[1:], parts, strict=True):
                    gradient += part
                value = value + loss.detach()
        # Worth `value`, with those gradients. It depends on every input even where nothing is supervised, so each
        # rank runs the same backward pass.
        return value + sum(
            ((tensor - tensor.detach()) * grad).sum() for tensor, grad in zip(inputs, gradients, strict=True)
        )

    @torch.no_grad()
    def tally(self, prediction: Prediction, teacher_hidden: Tensor, labels: Tensor) -> Tally:
        sums = torch.zeros(len(prediction.states), 4, device=labels.device)
        for rows in self._chunks(prediction):
            lesson = self._lesson(teacher_hidden[rows], labels[rows])
            for depth, mask in enumerate(prediction.mask[:, rows]):
                log_q = self.student_logits(prediction.states[depth, rows], depth).log_softmax(dim=-1)
                matches = self.vocabulary[log_q.argmax(dim=-1)] == lesson.likeliest
                figures = torch.stack([mask, self.loss(log_q, lesson), matches, overlap(log_q, lesson)])
                sums[depth] += (figures * mask).sum(dim=1)
        return Tally(sums)

    def _chunks(self, prediction: Prediction) -> Sequence[Tensor]:
        rows = prediction.mask.any(dim=0).nonzero()[:, 0]
        return rows.tensor_split(-(-len(rows) // self.chunk)) if len(rows) else ()

    @torch.no_grad()
    def _lesson(self, hidden: Tensor, labels: Tensor, narrow: bool = False) -> Lesson:
        with torch.autocast(hidden.device.type, enabled=False):
            if narrow and self.narrow_teacher:
                return Lesson.narrow(self.narrow_teacher(hidden), labels, self.vocabulary)
            return Lesson.of(self.teacher_logits(hidden).to(labels.device), labels, self.vocabulary)
