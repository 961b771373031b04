"""From the last hidden state to logits, as the model's own forward pass does it."""

from typing import Any, Self

import torch
from torch import Tensor, nn


class OutputLayer(nn.Module):
    """The output projection with the scaling and the soft cap that some families apply after it. Differentiable."""

    def __init__(self, projection: Any, scale: float = 1.0, softcap: float | None = None) -> None:
        super().__init__()
        self.projection, self.scale, self.softcap = projection, scale, softcap

    @classmethod
    def of(cls, model: Any) -> Self:
        config = model.config.get_text_config()
        scale = (getattr(config, "logit_scale", None) or 1.0) / (getattr(config, "logits_scaling", None) or 1.0)
        scale *= getattr(config, "output_multiplier", None) or 1.0
        if model.config.model_type == "cohere2_vision":  # which ignores its language model's
            scale = 1.0
        return cls(model.get_output_embeddings(), scale, getattr(config, "final_logit_softcapping", None))

    def forward(self, hidden: Tensor) -> Tensor:
        """[..., width] -> fp32 [..., vocabulary]."""
        logits = self.projection(hidden.to(self.projection.weight)).float()
        if self.scale != 1.0:
            logits = logits * self.scale
        return logits if self.softcap is None else torch.tanh(logits / self.softcap) * self.softcap

    def restricted(self, token_ids: Tensor, trained: bool = False) -> Self:
        """A copy that scores only these tokens."""
        weight, bias = self.projection.weight, self.projection.bias
        projection = nn.Linear(weight.shape[1], len(token_ids), bias=bias is not None, device="meta")
        rows = token_ids.to(weight.device)
        projection.weight = nn.Parameter(weight[rows], requires_grad=trained)
        if bias is not None:
            projection.bias = nn.Parameter(bias[rows], requires_grad=False)
        return type(self)(projection, self.scale, self.softcap)
