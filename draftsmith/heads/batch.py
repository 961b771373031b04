"""What a drafter trains on: sequences packed into one row, and the anchors in it at which drafts begin."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Self

import numpy as np
import torch
from torch import Tensor

from draftsmith.data.images.tokens import with_placeholders
from draftsmith.data.rows import Example
from draftsmith.models.attention.packing import upload
from draftsmith.models.model import Features


@dataclass(frozen=True, slots=True)
class RowShape:
    """What a row holds at most. Padded to it, every row of a run has the same tensor shapes."""

    tokens: int
    anchors: int


@dataclass(frozen=True, slots=True)
class HostRow:
    """What the host knows of a batch, so that no mask or chunk has to be read back from the device."""

    positions: np.ndarray  # [rows]
    supervised: np.ndarray  # [rows]: whether the label is part of an answer
    anchors: np.ndarray  # [anchors]
    real_anchors: int  # the others are padding, and repeat the last

    def guesses(self, depths: int, first: int) -> np.ndarray:
        """[depths, rows]: which anchor's draft guesses each row's label at each depth, or −1 if none that counts."""
        table, anchors = np.full((depths, len(self.positions)), -1), np.arange(self.real_anchors)
        for ahead, line in enumerate(table, start=first):
            within = anchors[self.anchors[anchors] + ahead < len(line)]
            line[self.anchors[within] + ahead] = within
            line[~self.supervised | (self.positions < ahead)] = -1
        return table


@dataclass(frozen=True)
class Batch:
    """Row j holds token x[j], and the target's features there predict x[j+1].

    A draft begins at an anchor: a supervised row t, after which the target has chosen x[t+1].
    """

    sequences: Sequence[Sequence[int]]  # each example without its last token
    labels: Tensor  # [rows]: x[j+1], or the placeholder token if that is part of an image
    in_image: Tensor  # [rows]: whether it is
    positions: Tensor  # [rows]: j, within its own sequence. Each row of padding is a sequence of its own
    anchors: Tensor  # [anchors], ascending. There is always one, so that every weight takes part
    features: Features
    host: HostRow
    anchor_share: float
    is_padded: bool

    @classmethod
    def pack(
        cls,
        examples: Sequence[Example],
        features: Features,
        anchor_share: float = 1.0,
        seed: int = 0,
        shape: RowShape | None = None,
    ) -> Self:
        lengths, device = [len(example.tokens) - 1 for example in examples], features.hidden.device
        starts, rows = np.cumsum([0, *lengths]), shape.tokens if shape else sum(lengths)

        def joined(parts: Sequence[Sequence[int] | np.ndarray]) -> np.ndarray:
            return np.pad(np.concatenate(parts), (0, rows - sum(lengths)))

        real = np.concatenate(
            [at + _anchors(example, anchor_share, seed) for at, example in zip(starts, examples, strict=False)]
        )
        anchors = np.full(shape.anchors if shape else max(1, len(real)), real[-1] if len(real) else 0)
        anchors[: len(real)] = real
        positions = joined([np.arange(length) for length in lengths])
        return cls(
            sequences=[example.tokens[:-1] for example in examples],
            labels=upload(joined([with_placeholders(example.tokens[1:]) for example in examples]), device),
            in_image=upload(joined([example.tokens[1:] for example in examples]), device) < 0,
            positions=upload(positions, device),
            anchors=upload(anchors, device),
            features=padded(features, rows) if shape else features,
            host=HostRow(
                positions, joined([example.mask[1:] for example in examples]).astype(bool), anchors, len(real)
            ),
            anchor_share=anchor_share,
            is_padded=shape is not None,
        )

    def at_anchors(self, values: Tensor, ahead: int = 0) -> Tensor:
        """Of `values` [rows, ...], those `ahead` of each anchor. Past a sequence's end they are never scored."""
        return values[(self.anchors + ahead) % len(values) if ahead else self.anchors]


def padded(features: Features, rows: int) -> Features:
    """A drafter without taps has features of no width, which `pad` refuses in torch 2.9."""
    parts = features.hidden, features.tapped
    return Features(*(torch.cat([part, part.new_zeros(rows - len(part), part.shape[1])]) for part in parts))


def anchor_count(supervised: int, share: float) -> int:
    return math.ceil(supervised * share)


def _anchors(example: Example, share: float, seed: int) -> np.ndarray:
    """Space the anchors evenly among the supervised rows.

    The first is drawn from the answers alone, so it does not move when the example is packed with others, or when a
    window lets part of its prompt be left out.
    """
    rows = np.flatnonzero(example.mask[1:])
    if (count := anchor_count(len(rows), share)) == len(rows):
        return rows
    start = random.Random(hash((seed, *compress(example.tokens, example.mask)))).randrange(len(rows))
    return rows[(start + np.arange(count) * len(rows)) // count]
