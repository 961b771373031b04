"""Multi-token prediction, with the module of DeepSeek-V3 (arXiv 2412.19437).

With a module for each depth, the later ones attend to the keys that the first wrote for the accepted text, so that a
draft needs one cache. DeepSeek-V3 itself gives every module keys of its own.
"""

import torch
from pydantic import Field
from torch import Tensor, nn

from draftsmith.heads.parts.layers import Attend, Layer, Rotation, rms_norm
from draftsmith.heads.parts.unrolled import UnrolledHead, UnrolledOptions
from draftsmith.heads.priming.joined import JoinedLayer
from draftsmith.heads.priming.sample import Sample
from draftsmith.models.loading.target import Target
from draftsmith.models.sizes import Sizes, final_gain

_BOOST = 15.0  # of a copied token's logit, before the last norm


class MtpOptions(UnrolledOptions):
    shared: bool = Field(
        default=True,
        description="Use one module at every depth. Otherwise each of the `unroll` depths has its own, and unlike in "
        "DeepSeek-V3 they all attend to the first one's keys for the accepted text.",
    )


class MtpModule(nn.Module):
    def __init__(self, sizes: Sizes, gain: Tensor) -> None:
        super().__init__()
        self.enorm, self.hnorm = rms_norm(sizes), rms_norm(sizes)
        self.eh_proj = nn.Linear(2 * sizes.width, sizes.width, bias=False)
        self.layer = Layer(sizes)
        self.norm = rms_norm(sizes, gain)

    def join(self, embedded: Tensor, state: Tensor) -> Tensor:
        return torch.cat([self.enorm(embedded), self.hnorm(state)], dim=-1)

    def forward(self, embedded: Tensor, state: Tensor, at: Rotation, attend: Attend) -> Tensor:
        return self.norm(self.layer(self.eh_proj(self.join(embedded, state)), at, attend))


class Mtp(UnrolledHead):
    name = "mtp"
    summary = (
        "It reads the final hidden states of all tokens. A new module like DeepSeek-V3's for multi-token prediction "
        "takes one step for each depth."
    )
    Options = MtpOptions

    def __init__(self, target: Target, options: MtpOptions, vocabulary: Tensor) -> None:
        super().__init__(target, options, vocabulary)
        self.max_depth = None if options.shared else options.unroll
        self.layers = nn.ModuleList(MtpModule(self.sizes, final_gain(target.lm)) for _ in range(self.max_depth or 1))

    @property
    def widest_fit(self) -> int:
        return max(2 * self.width, self.sizes.intermediate)

    def prime(self, sample: Sample) -> None:
        first = self.layers[0]
        assert isinstance(first, MtpModule)
        JoinedLayer(self, first.join, first.eh_proj, first.layer, first.norm.weight).prime(sample, _BOOST)
        for module in self.layers[1:]:
            module.load_state_dict(first.state_dict())

    def step(self, index: int, embedded: Tensor, state: Tensor, at: Rotation, attend: Attend) -> tuple[Tensor, Tensor]:
        state = self.layers[index % len(self.layers)](embedded, state, at, attend)
        return state, state
