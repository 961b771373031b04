"""EAGLE-3 (Li et al., arXiv 2503.01840): fuses low, middle and high layers of the target, and keeps its own state."""

import torch
from pydantic import Field, NonNegativeInt
from torch import Tensor, nn

from draftsmith.heads.base import choose_taps
from draftsmith.heads.layers import Attend, Layer, Rotation, rms_norm
from draftsmith.heads.unrolled import UnrolledHead, UnrolledOptions
from draftsmith.target.loading import Target
from draftsmith.target.model import Features
from draftsmith.target.sizes import final_gain


class Eagle3Options(UnrolledOptions):
    taps: list[NonNegativeInt] | None = Field(default=None, min_length=1)
    fc_norm: bool = True  # normalise each tap, since the layers' scales can differ a hundredfold
    norm_output: bool = True  # the next step takes the normalised output
    # Published heads have these.
    norm_before_fc: bool = False
    norm_before_residual: bool = False
    qk_norm: bool = False


class Eagle3(UnrolledHead):
    Options = Eagle3Options

    def __init__(self, target: Target, options: Eagle3Options, vocabulary: Tensor) -> None:
        super().__init__(target, options, vocabulary)
        sizes, self.taps = self.sizes, choose_taps(target, options.taps)
        self.fc_norm = nn.ModuleList(rms_norm(sizes) if options.fc_norm else nn.Identity() for _ in self.taps)
        self.input_norm = (
            nn.RMSNorm(len(self.taps) * sizes.width, sizes.epsilon) if options.norm_before_fc else nn.Identity()
        )
        self.fc = nn.Linear(len(self.taps) * sizes.width, sizes.width, bias=False)
        self.midlayer = Layer(sizes, inputs=2 * sizes.width, qk_norm=options.qk_norm)
        self.midlayer.add_module("hidden_norm", rms_norm(sizes))
        self.norm = rms_norm(sizes, final_gain(target.lm))

    def enter(self, features: Features) -> Tensor:
        taps = self.input_norm(self.cast(features.tapped)).split(self.sizes.width, dim=-1)
        return self.cast(self.fc(torch.cat([norm(tap) for norm, tap in zip(self.fc_norm, taps, strict=True)], dim=-1)))

    def step(self, index: int, embedded: Tensor, state: Tensor, at: Rotation, attend: Attend) -> tuple[Tensor, Tensor]:
        layer = self.midlayer
        normed = layer.get_submodule("hidden_norm")(state)
        read = torch.cat([layer.input_layernorm(embedded), normed], dim=-1)
        state = layer(normed if self.options.norm_before_residual else state, at, attend, read)
        output = self.norm(state)
        return output, output if self.options.norm_output else state
