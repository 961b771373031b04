"""DSpark: DFlash's block, a low-rank bias of each slot's logits from the token before it, and a confidence output."""

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

from draftsmith.heads.base import GpuSize
from draftsmith.heads.methods.dflash import BLOCK_SIZE, SAMPLE_FROM_ANCHOR, BlockHead
from draftsmith.heads.parts.codebooks import CodebookOptions, Codebooks
from draftsmith.heads.priming.positional import prime_blocks
from draftsmith.heads.priming.sample import Sample
from draftsmith.models.loading.target import Target


class DSparkOptions(CodebookOptions):
    block_size: int = Field(default=4, ge=2, description=BLOCK_SIZE)
    sample_from_anchor: bool = Field(default=True, description=SAMPLE_FROM_ANCHOR)
    confidence: bool = Field(default=True, description="Train the head's estimate of its own acceptance.")


class DSpark(BlockHead):
    name = "dspark"
    summary = (
        "It is `dflash` with each prediction biased by the previous draft token. It also estimates its own "
        "acceptance, which the controller uses."
    )
    Options = DSparkOptions
    auto_rank = 3
    gpu_sizes = (
        GpuSize({"num_layers": 5, "block_size": 7, "factored": False}, least_tokens=100e6),
        GpuSize({"num_layers": 2, "block_size": 7}, least_tokens=20e6),
        GpuSize({"num_layers": 1, "block_size": 7}),
    )

    def __init__(self, target: Target, options: DSparkOptions, vocabulary: Tensor) -> None:
        super().__init__(target, options, vocabulary)
        self.codebooks = Codebooks(self)
        self.confidence_head = nn.Linear(self.width + self.codebooks.rank, 1) if options.confidence else None
        if self.confidence_head:
            nn.init.zeros_(self.confidence_head.weight)

    @property
    def widest_fit(self) -> int:
        return max(super().widest_fit, self.sizes.heads * self.sizes.head_size + self.width)

    def prime(self, sample: Sample) -> None:
        self.codebooks.prime(self, prime_blocks(self, sample, with_previous=True)[0])

    def after(self, states: Tensor, previous: Tensor) -> Tensor:
        return torch.cat([states, self.codebooks.code(previous).to(states.dtype)], dim=-1)

    def logits(self, states: Tensor, index: int = 0) -> Tensor:
        return self._biased(states[..., : self.width], states[..., self.width :])

    def output_parameters(self) -> list[nn.Parameter]:
        parts = self.output, self.codebooks.next, self.confidence_head
        return [weight for part in parts if part for weight in part.parameters()]

    def side_loss(self, states: Tensor, logits: Tensor, p: Tensor) -> Tensor | None:
        """The confidence learns Σ min(p, q). It only reads the states, so that it costs the guesses nothing."""
        if not self.confidence_head:
            return None
        overlap = torch.minimum(p, logits.detach().softmax(dim=-1)).sum(dim=-1).clamp_max(1)
        estimate = self.confidence_head(states.detach())[:, 0].float()
        return binary_cross_entropy_with_logits(estimate, overlap, reduction="none")

    def guess(self, kept: Tensor, previous: Tensor) -> Tensor:
        return self._biased(kept, self.codebooks.code(previous))

    def confidence(self, states: Tensor, tokens: Tensor, depth: int) -> Tensor | None:
        if not self.confidence_head:
            return None
        slot = states[:, :, depth].expand(*tokens.shape, -1)
        return self.confidence_head(self.after(slot, tokens))[..., 0].float().sigmoid()

    def _biased(self, states: Tensor, codes: Tensor) -> Tensor:
        bias = self.codebooks.next(codes)
        return self.output(states + bias) if self.codebooks.factored else self.output(states) + self.output.scale * bias
