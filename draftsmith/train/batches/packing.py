"""Packing a step's examples into rows, the same number for each rank.

Every rank computes the same packing, from the examples' counts of tokens and anchors.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count
from typing import Self

from draftsmith.heads.batch import RowShape, anchor_count
from draftsmith.heads.parts.masks import TILE

_SPARE_ANCHORS = 1.25  # A padded row has room for this many times the anchors of an average full row.


@dataclass(frozen=True)
class Packer:
    lengths: Sequence[int]  # This and `anchors` have one entry for each example.
    anchors: Sequence[int]
    shape: RowShape

    @classmethod
    def of(
        cls, lengths: Sequence[int], supervised: Sequence[int], row_tokens: int, anchor_share: float, padded: bool
    ) -> Self:
        """Choose the row shape.

        A padded row computes all its anchor slots, so it gets fewer of them if most tokens are in prompts.
        """
        lengths, anchors = list(map(int, lengths)), [anchor_count(tokens, anchor_share) for tokens in supervised]
        tokens = max([row_tokens, *lengths])
        if not padded:
            return cls(lengths, anchors, RowShape(tokens, tokens))
        usual = tokens * min(anchor_share, _SPARE_ANCHORS * sum(anchors) / sum(lengths))
        return cls(
            lengths, anchors, RowShape(*(TILE * math.ceil(size / TILE) for size in (tokens, max(usual, *anchors))))
        )

    def rows(self, indices: Sequence[int], ranks: int) -> list[list[int]]:
        """Pack the examples into rows. Rank r takes every `ranks`-th row, starting at row r.

        A row is empty only if there are fewer examples than rows.
        """
        order = sorted(indices, key=lambda index: -self.lengths[index])
        fewest = math.ceil(sum(self.lengths[index] for index in order) / self.shape.tokens / ranks)
        return next(rows for passes in count(fewest) if (rows := self._fitted(order, passes * ranks)))

    def _fitted(self, order: Sequence[int], size: int) -> list[list[int]] | None:
        """Put each example, longest first, into the emptiest row that has room. Return None if one does not fit."""
        rows: list[list[int]] = [[] for _ in range(size)]
        tokens, anchors = [0] * size, [0] * size
        for index in order:
            most_tokens, most_anchors = (
                self.shape.tokens - self.lengths[index],
                self.shape.anchors - self.anchors[index],
            )
            roomy = (row for row in range(size) if tokens[row] <= most_tokens and anchors[row] <= most_anchors)
            if (row := min(roomy, key=tokens.__getitem__, default=None)) is None:
                return None
            rows[row].append(index)
            tokens[row] += self.lengths[index]
            anchors[row] += self.anchors[index]
        return rows
