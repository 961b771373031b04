"""The output layer, which turns the last hidden state into logits as the model's own forward pass does."""

from typing import Any, Self

import torch
from torch import Tensor, nn


class OutputLayer(nn.Module):
    """The differentiable output projection, with the scale and the soft cap that some families apply after it."""

    def __init__(self, projection: Any, scale: float = 1.0, softcap: float | None = None) -> None:
        super().__init__()
        self.projection, self.scale, self.softcap = projection, scale, softcap

    @classmethod
    def of(cls, model: Any) -> Self:
        config = model.config.get_text_config()
        scale = (getattr(config, "logit_scale", None) or 1.0) / (getattr(config, "logits_scaling", None) or 1.0)
        scale *= getattr(config, "output_multiplier", None) or 1.0
        if model.config.model_type == "cohere2_vision":  # This family ignores its language model's logit scale.
            scale = 1.0
        return cls(model.get_output_embeddings(), scale, getattr(config, "final_logit_softcapping", None))

    def forward(self, hidden: Tensor) -> Tensor:
        """Map hidden states [..., width] to fp32 logits [..., vocabulary]."""
        logits = self._project(hidden).float()
        if self.scale != 1.0:
            logits = logits * self.scale
        return logits if self.softcap is None else torch.tanh(logits / self.softcap) * self.softcap

    def _project(self, hidden: Tensor) -> Tensor:
        """Apply the projection, keeping a bfloat16 copy of a frozen matrix.

        Autocast caches its cast of a trained matrix, but would cast a frozen one again for each chunk and depth.
        """
        projection, weight = self.projection, self.projection.weight
        is_frozen = type(projection) is nn.Linear and weight.dtype == torch.float32 and not weight.requires_grad
        if not (is_frozen and _trains_in_bfloat16(weight.device)):
            return projection(hidden.to(weight))
        if "rounded" not in vars(projection):
            vars(projection)["rounded"] = weight.bfloat16()
        return nn.functional.linear(hidden.to(weight.device), projection.rounded, projection.bias)

    def restricted(self, token_ids: Tensor, trained: bool = False) -> Self:
        """Return a copy that scores only these tokens."""
        weight, bias = self.projection.weight, self.projection.bias
        projection = nn.Linear(weight.shape[1], len(token_ids), bias=bias is not None, device="meta")
        rows = token_ids.to(weight.device)
        projection.weight = nn.Parameter(weight[rows], requires_grad=trained)
        if bias is not None:
            projection.bias = nn.Parameter(bias[rows], requires_grad=False)
        return type(self)(projection, self.scale, self.softcap)


def _trains_in_bfloat16(device: torch.device) -> bool:
    if not torch.amp.is_autocast_available(device.type) or torch.is_inference_mode_enabled():
        return False
    return torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type) == torch.bfloat16
