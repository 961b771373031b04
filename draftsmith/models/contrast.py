"""Contrastive decoding: prefer the tokens that the target likes more than a small amateur model does.

Among the tokens with p ≥ α·max p, the score is (1 + β)·log p − β·log q (Li et al., arXiv 2210.15097, in the form of
O'Brien and Lewis, arXiv 2309.09117). These scores stand in for the target's logits, so the output is not the target's.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from draftsmith.models.model import CausalLM


@dataclass(frozen=True)
class Contrast:
    amateur: CausalLM
    alpha: float
    beta: float

    def __call__(
        self,
        logits: Tensor,  # [rows, vocabulary], the target's
        hidden: Tensor,  # [rows, width], the amateur's
    ) -> Tensor:
        theirs = self.amateur.output(hidden)[:, : logits.shape[1]].to(logits.device)
        ours = logits[:, : theirs.shape[1]]  # what only one of them has is padding
        implausible = ours < ours.amax(dim=1, keepdim=True) + math.log(self.alpha)
        scores = ((1 + self.beta) * ours - self.beta * theirs).masked_fill(implausible, -torch.inf)
        return torch.nn.functional.pad(scores, (0, logits.shape[1] - scores.shape[1]), value=-torch.inf)
