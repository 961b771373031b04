"""The loss of a batch, computed in chunks so that the whole [tokens, vocabulary] tensor never exists."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from draftsmith.heads.base import Prediction
from draftsmith.heads.batch import Batch
from draftsmith.models.attention.packing import upload
from draftsmith.train.compiling import compiled
from draftsmith.train.losses import Loss, TeacherDistribution, d_pace, label_columns, overlap

FIGURES = "loss", "acceptance", "overlap"


@dataclass(frozen=True, slots=True)
class _Chunk:
    """Some rows whose teacher distribution is built once, and the guesses of every depth that predict those rows."""

    rows: Tensor  # [rows]
    anchors: Tensor  # [depths, guesses]: the anchor whose draft each guess belongs to
    counted: Tensor  # [depths, guesses]: false for the guesses that are padding
    slots: Tensor | None  # [depths, guesses]: the row that each guess predicts, or None if guess i predicts row i


@dataclass(frozen=True)
class Objective:
    """Scores a student's hidden states against the target's."""

    teacher_logits: Callable[[Tensor], Tensor]
    student_logits: Callable[[Tensor, int], Tensor]  # This takes the states and their depth, counted from 0.
    output_parameters: Sequence[nn.Parameter]  # These are the weights that `student_logits` uses.
    vocabulary: Tensor
    loss: Loss
    depth_decay: float
    chunk: int
    # If training needs only the draft vocabulary's logits from the teacher, this computes them.
    narrow_teacher: Callable[[Tensor], Tensor] | None = None
    # This is set if drafting uses other logits than `student_logits`.
    drafted_logits: Callable[[Tensor, int], Tensor] | None = None
    side_loss: Callable[[Tensor, Tensor, Tensor], Tensor | None] | None = None  # See `Drafter.side_loss`.
    d_pace: bool = False  # If set, the `d_pace` weights replace `depth_decay`.

    def total(self, prediction: Prediction, batch: Batch, teacher_hidden: Tensor) -> Tensor:
        """Return the summed loss. Each chunk is backpropagated at once, so its logits are freed before the next."""
        trained = [weight for weight in self.output_parameters if weight.requires_grad]
        inputs = [prediction.states, *trained]
        gradients = [torch.zeros_like(tensor) for tensor in inputs]
        value, penalties = torch.zeros((), device=batch.labels.device), []
        describe, score = TeacherDistribution.narrow if self.narrow_teacher else TeacherDistribution.of, _summed_loss
        if batch.is_padded:
            describe, score = compiled(describe), compiled(score)

        chunks = list(self._chunks(prediction, batch))
        paced = self._d_pace_weights(prediction, batch, chunks) if self.d_pace else None
        for chunk in chunks:
            logits = _teacher(self.narrow_teacher or self.teacher_logits, teacher_hidden[chunk.rows])
            teacher = describe(logits, batch.labels[chunk.rows], self.vocabulary)
            for depth, anchors in enumerate(chunk.anchors):
                states = prediction.states[depth].detach()[anchors].requires_grad_()
                weights = chunk.counted[depth] * (self.depth_decay**depth if paced is None else paced[depth, anchors])
                slots = None if chunk.slots is None else chunk.slots[depth]
                loss = score(self.loss, guessed := self.student_logits(states, depth), teacher, slots, weights)
                if self.side_loss:
                    side = self.side_loss(states, guessed, teacher.p if slots is None else teacher.p[slots])
                    loss = loss if side is None else loss + (side * weights).sum()
                own, *parts = torch.autograd.grad(loss, [states, *trained], materialize_grads=True)
                gradients[0][depth].index_add_(0, anchors, own)
                for gradient, part in zip(gradients[1:], parts, strict=True):
                    gradient += part
                value += loss.detach()
                if prediction.penalty is not None:
                    penalties.append(prediction.penalty[depth][anchors].mul(weights).sum())
        return sum(penalties, _Differentiated.apply(value, gradients, *inputs))

    @torch.no_grad()
    def sums(self, prediction: Prediction, batch: Batch, teacher_hidden: Tensor) -> Tensor:
        """Return [depths, 4]: for each depth, the number of guesses and the sum of each of the `FIGURES`."""
        sums = torch.zeros(len(prediction.states), 1 + len(FIGURES), device=batch.labels.device)
        for chunk in self._chunks(prediction, batch):
            logits = _teacher(self.teacher_logits, teacher_hidden[chunk.rows])
            teacher = TeacherDistribution.of(logits, batch.labels[chunk.rows], self.vocabulary)
            likeliest = logits.argmax(dim=-1)
            for depth, (anchors, counted) in enumerate(zip(chunk.anchors, chunk.counted, strict=True)):
                slots = slice(None) if chunk.slots is None else chunk.slots[depth]
                states = prediction.states[depth, anchors]
                trained = log_q = self.student_logits(states, depth).log_softmax(dim=-1)
                if self.drafted_logits:
                    log_q = self.drafted_logits(states, depth).log_softmax(dim=-1)
                matches, guessed = self.vocabulary[log_q.argmax(dim=-1)] == likeliest[slots], teacher.at(slots)
                figures = torch.stack([counted, self.loss(trained, guessed), matches, overlap(log_q, guessed)])
                sums[depth] += (figures * counted).sum(dim=1)
        return sums

    @torch.no_grad()
    def _d_pace_weights(self, prediction: Prediction, batch: Batch, chunks: Sequence[_Chunk]) -> Tensor:
        """Return the weights [depths, anchors].

        This costs an extra pass of the output layer, since the depths of one draft are spread over several chunks.
        """
        found = torch.zeros(2, *prediction.states.shape[:2], device=batch.labels.device)
        for chunk in chunks:
            columns = label_columns(batch.labels[chunk.rows], self.vocabulary)
            for depth, (anchors, counted) in enumerate(zip(chunk.anchors, chunk.counted, strict=True)):
                right = columns if chunk.slots is None else columns[chunk.slots[depth]]
                q = self.student_logits(prediction.states[depth, anchors], depth).softmax(dim=-1)
                probability = q.gather(1, right.clamp_min(0)[:, None])[:, 0] * (right >= 0)
                found[:, depth].index_add_(1, anchors, torch.stack([probability * counted, counted.float()]))
        return d_pace(*found)

    def _chunks(self, prediction: Prediction, batch: Batch) -> Iterator[_Chunk]:
        """Split the rows into chunks.

        A chunk has at most `chunk` rows, and at each depth at most the batch's `anchor_share` of that many guesses.
        """
        table, device = batch.host.guesses(len(prediction.states), prediction.first), batch.labels.device
        rows = np.flatnonzero((table >= 0).any(axis=0))
        most_rows = min(self.chunk, table.shape[1])
        if len(rows) and not batch.is_padded:
            # Make the chunks even, so that the last one is not tiny.
            most_rows = math.ceil(len(rows) / math.ceil(len(rows) / most_rows))
        most_guesses = math.ceil(most_rows * batch.anchor_share)
        while len(rows):
            fitting = ((table[:, rows[:most_rows]] >= 0).cumsum(axis=1) <= most_guesses).all(axis=0).sum()
            some, rows = rows[:fitting], rows[fitting:]
            spare = most_rows - len(some) if batch.is_padded else 0
            anchors, slots = np.pad(table[:, some], [(0, 0), (0, spare)], constant_values=-1), None
            if most_guesses < anchors.shape[1]:
                slots = np.argsort(anchors < 0, axis=1, kind="stable")[:, :most_guesses]
                anchors = np.take_along_axis(anchors, slots, axis=1)
            found = upload(anchors, device)
            slots_there = None if slots is None else upload(slots, device)
            yield _Chunk(upload(np.pad(some, (0, spare)), device), found.clamp_min(0), found >= 0, slots_there)


@torch.no_grad()
def _teacher(logits_of: Callable[[Tensor], Tensor], hidden: Tensor) -> Tensor:
    """Compute the teacher's logits in the target's own precision, whatever precision the student trains in."""
    with torch.autocast(hidden.device.type, enabled=False):
        return logits_of(hidden).to(hidden.device)


def _summed_loss(
    loss: Loss,
    logits: Tensor,  # [guesses, draft vocabulary]
    teacher: TeacherDistribution,
    slots: Tensor | None,
    weights: Tensor,  # [guesses]
) -> Tensor:
    return (loss(logits.log_softmax(dim=-1), teacher if slots is None else teacher.at(slots)) * weights).sum()


class _Differentiated(torch.autograd.Function):
    """Attaches gradients that are already known to a value.

    The value depends on every input even if nothing is supervised, so every rank runs the same backward pass.
    """

    @staticmethod
    def forward(context: Any, value: Tensor, gradients: Sequence[Tensor], *inputs: Tensor) -> Tensor:
        context.save_for_backward(*gradients)
        return value.clone()

    @staticmethod
    def backward(context: Any, *outer: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *(gradient * outer[0] for gradient in context.saved_tensors)
