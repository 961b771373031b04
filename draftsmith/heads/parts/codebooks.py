"""The two tables with which a block's guess depends on the token drafted before it.

One gives a code for each previous token, and the other a vector for each next one. Tables of their own need far more
data than a short run has, so they can be `factored`: the first is then a map of the target's embedding, and the second
one of its output layer. Either way an export holds plain tables.
"""

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from draftsmith.heads.base import Head
from draftsmith.heads.methods.dflash import BlockOptions
from draftsmith.heads.priming.codes import low_rank, unit

_USUAL_RANK = 256


class CodebookOptions(BlockOptions):
    rank: PositiveInt | None = Field(
        default=None,
        description="The rank of the two tables that link a token to the one before it. By default it is 256, or the "
        "hidden size if that is smaller.",
    )
    factored: bool = Field(
        default=True,
        description="Derive those tables from the target's embedding and output layer, which needs far less data. "
        "An export always holds plain tables.",
    )

    @property
    def has_weights_per_token(self) -> bool:
        return self.train_output or not self.factored


class Codebooks(nn.Module):
    def __init__(self, head: Head) -> None:
        super().__init__()
        self.factored, self._embed = head.options.factored, head.embed
        self.rank = rank = head.options.rank or min(_USUAL_RANK, head.width)
        self.previous = nn.Linear(head.width, rank, False) if self.factored else nn.Embedding(head.vocab_size, rank)
        # Factored, it maps a code to a change of the state, before the output layer.
        self.next = nn.Linear(rank, head.width if self.factored else len(head.vocabulary), False)
        self.next.weight.data *= 0.01

    def code(self, tokens: Tensor) -> Tensor:
        """[..., rank]."""
        return self.previous(unit(self._embed(tokens)) if self.factored else tokens)

    def tables(self, head: Head) -> tuple[Tensor, Tensor]:
        """[vocabulary, rank] and [draft vocabulary, rank]."""
        codes = self.code(torch.arange(head.vocab_size, device=head.device))
        return codes, head.output.projection.weight @ self.next.weight if self.factored else self.next.weight

    def prime(self, head: Head, change: Tensor) -> None:
        """Start near `change` [width, width], which maps the previous token's unit embedding to one of the state."""
        basis = low_rank(change, self.rank)
        previous, following = basis, change @ basis.T
        if not self.factored:
            tokens = torch.arange(head.vocab_size, device=head.device)
            previous = torch.cat([unit(self._embed(part)) @ basis.T for part in tokens.split(8192)])
            following = head.output.projection.weight @ following
        self.previous.weight[: len(previous), : previous.shape[1]] = previous
        self.next.weight[:, : len(basis)] = following
