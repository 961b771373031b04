"""A draft model's starting point, which is an existing model, a cut of the target, or random weights."""

from collections.abc import Sequence
from typing import Any, Self

import torch
from pydantic import Field, PositiveInt, model_validator

from draftsmith.data.rows import Example
from draftsmith.errors import DraftsmithError
from draftsmith.models.induction import copying_layers
from draftsmith.models.loading.adapters import Lora
from draftsmith.models.loading.target import Target
from draftsmith.models.surgery import check_derivable, copy_weights, layer_influence, with_attention
from draftsmith.models.trainable import copy_embeddings, layer_count, layers_are_alike, new_student
from draftsmith.schema import Schema

CUT, FRESH = "cut", "fresh"
_CALIBRATION_TOKENS = 256  # Only this many tokens of each example are used.
# A student with at least the first number of layers keeps up to the second number of the target's copying layers.
_FEWEST_TO_COPY, _MOST_TO_COPY = 5, 4


class StudentOptions(Schema):
    student: str = Field(
        default=CUT,
        description="`cut` for a pruned copy of the target, `fresh` for random layers, or the id or folder of a "
        "model with the target's tokenizer. A small model of the family starts far ahead of the other two.",
    )
    layers: PositiveInt | None = Field(
        default=None, description="The layers of a cut or fresh student. By default it has a fifth of the target's."
    )
    intermediate_size: PositiveInt | None = Field(
        default=None, description="The MLP's size in a cut or fresh student. By default it is the target's."
    )
    prime: bool = Field(
        default=True,
        description="Before training, fit a cut student's layers to make up for the dropped layers between them.",
    )
    train_embeddings: bool = Field(
        default=False,
        description="Also train the embedding and the output layer. They are much of a small model's training cost, "
        "and a short run sees few of their rows.",
    )
    lora: Lora | None = Field(
        default=None,
        description="Train LoRA adapters, which are merged on saving. That takes less of the optimiser's memory.",
    )

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.student not in (CUT, FRESH) and (self.layers or self.intermediate_size):
            raise ValueError("layers and intermediate_size apply only to the students cut and fresh")
        if self.lora and (self.student == FRESH or self.train_embeddings):
            raise ValueError("lora trains nothing else, so it goes with neither a fresh student nor train_embeddings")
        return self


def derive_student(target: Target, options: StudentOptions, calibration: Sequence[Example]) -> tuple[Any, list[int]]:
    """Return a smaller fp32 model of the target's architecture, and the target's layers that it corresponds to."""
    lm = target.lm
    check_derivable(target, target.loading, options.student == CUT)
    total = layer_count(lm)
    count = options.layers or max(1, total // 5)
    if count > total:
        raise DraftsmithError(f"drafter.layers is {count}, and the target has only {total}. Ask for fewer.")
    sequences = [example.tokens[:_CALIBRATION_TOKENS] for example in calibration] if options.student == CUT else []
    influence = layer_influence(lm, sequences)
    if sequences and options.prime and not options.lora and count >= _FEWEST_TO_COPY and layers_are_alike(lm):
        # The copying layers have little influence on ordinary text, but without them the student cannot copy from its
        # prompt.
        influence[copying_layers(lm)[: min(_MOST_TO_COPY, count - 2)]] = torch.inf
    kept = sorted(influence.topk(count).indices.tolist()) if sequences else [i * total // count for i in range(count)]
    kept = with_attention(lm, kept, influence)

    student = new_student(lm, kept, options.intermediate_size)
    if options.student == CUT:
        copy_weights(lm, student, kept, sequences)
    else:
        copy_embeddings(lm, student)
    return student.to(lm.device), kept
