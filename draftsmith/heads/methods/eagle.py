"""EAGLE (Li et al., arXiv 2401.15077): the head continues the target's last hidden state, and learns to match it."""

from collections.abc import Sequence

import torch
from pydantic import Field, NonNegativeFloat, PositiveInt
from torch import Tensor, nn

from draftsmith.heads.base import Prediction
from draftsmith.heads.batch import Batch
from draftsmith.heads.parts.layers import Attend, Layer, Rotation
from draftsmith.heads.parts.masks import Mask
from draftsmith.heads.parts.unrolled import UnrolledHead, UnrolledOptions
from draftsmith.heads.priming.joined import JoinedLayer
from draftsmith.heads.priming.sample import Sample
from draftsmith.models.loading.target import Target

_BOOST = 10.0  # of a copied token's logit


class EagleOptions(UnrolledOptions):
    num_layers: PositiveInt = Field(default=1, description="The number of transformer layers.")
    feature_weight: NonNegativeFloat = Field(
        default=1.0, description="The weight of the smooth L1 loss on the target's next hidden state."
    )
    fc_bias: bool = Field(default=False, description="A bias in the input projection, as in some published heads.")


class Eagle(UnrolledHead):
    name = "eagle"
    summary = (
        "It reads the final hidden states of all tokens. A transformer layer takes one step for each depth, and also "
        "learns to predict the target's next hidden state."
    )
    Options = EagleOptions
    layout = "eagle"
    auto_rank = 5

    def __init__(self, target: Target, options: EagleOptions, vocabulary: Tensor) -> None:
        super().__init__(target, options, vocabulary)
        self.layers_per_step = options.num_layers
        self.fc = nn.Linear(2 * self.sizes.width, self.sizes.width, bias=options.fc_bias)
        self.layers = nn.ModuleList(Layer(self.sizes, input_norm=index > 0) for index in range(options.num_layers))

    @property
    def widest_fit(self) -> int:
        return max(2 * self.width, self.sizes.intermediate)

    def prime(self, sample: Sample) -> None:
        first, *others = (layer for layer in self.layers if isinstance(layer, Layer))
        gain = torch.ones(self.width, device=self.device)
        JoinedLayer(self, lambda *parts: torch.cat(parts, dim=-1), self.fc, first, gain).prime(sample, _BOOST)
        for layer in others:
            layer.self_attn.o_proj.weight.zero_()
            layer.mlp.down_proj.weight.zero_()

    def step(self, index: int, embedded: Tensor, state: Tensor, at: Rotation, attend: Attend) -> tuple[Tensor, Tensor]:
        state = self.fc(torch.cat([embedded, state], dim=-1))
        for layer in self.layers:
            state = layer(state, at, attend)
        return state, state

    def predict(self, batch: Batch, masks: Sequence[Mask]) -> Prediction:
        states, hidden = super().predict(batch, masks).states, batch.features.hidden.detach()
        true = torch.stack([batch.at_anchors(hidden, ahead) for ahead in range(1, 1 + len(states))])
        errors = nn.functional.smooth_l1_loss(states.float(), true.float(), reduction="none").mean(dim=-1)
        return Prediction(states, self.options.feature_weight * errors)
