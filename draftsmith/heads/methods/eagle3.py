"""EAGLE-3 (Li et al., arXiv 2503.01840): fuses low, middle and high layers of the target, and keeps its own state."""

from dataclasses import replace
from typing import Any

import torch
from pydantic import Field, NonNegativeInt, PositiveInt
from torch import Tensor, nn
from torch.nn.functional import pad

from draftsmith.heads.base import IMAGE_EMBEDDINGS, TAPS, choose_taps
from draftsmith.heads.parts.layers import Attend, Layer, Rotation, rms_norm
from draftsmith.heads.parts.unrolled import UnrolledHead, UnrolledOptions
from draftsmith.heads.priming.codes import SharedCode, token_code, unit
from draftsmith.heads.priming.induction import InductionHead, Readout, match_size, silence_mlp
from draftsmith.heads.priming.moments import Moments
from draftsmith.heads.priming.sample import Sample, Transitions
from draftsmith.models.loading.target import Target
from draftsmith.models.sizes import Sizes, final_gain

# A primed stream is this much larger than the normalised state that the next step inherits, which would otherwise
# propose the same token again.
_STREAM = 12.0
_BOOST = 40.0  # of a copied token's logit, before the last norm
# The last norm blows a vague guess up to a whole state. The first steps would go to undoing that, and undo the fit too.
_CAUTION = 0.3
_COPIED_CODE = 512  # the dimensions that the attention values need, to carry a copied token
_SLOW_ROPE = 1e7  # a base at which enough frequencies turn slowly for a token to be matched at any distance
_WIDE = 1024  # the hidden size from which a head for a CPU is made lean


class Eagle3Options(UnrolledOptions):
    taps: list[NonNegativeInt] | None = Field(default=None, min_length=1, description=TAPS)
    fc_norm: bool = Field(
        default=True,
        description="Normalise each tap, since the layers' scales can differ a hundredfold. It is off by default for "
        "an engine that lacks it.",
    )
    norm_output: bool = Field(
        default=True,
        description="Pass the normalised output to the next step. It is off by default for an engine that lacks it.",
    )
    norm_before_fc: bool = Field(
        default=False,
        description="Normalise the taps together, as some published heads do. It is on by default for an engine that "
        "lacks `fc_norm`, because it too gives the taps one size.",
    )
    norm_before_residual: bool = Field(
        default=False,
        description="Start the residual stream from the normalised state, as some published heads do. It is on by "
        "default for an engine that lacks `norm_output`, because it too helps the later positions of a draft.",
    )
    qk_norm: bool = Field(default=False, description="Normalise queries and keys, as some published heads do.")
    num_layers: PositiveInt = Field(default=1, description="The number of transformer layers.")
    image_embeddings: bool = Field(default=False, description=IMAGE_EMBEDDINGS)


class Eagle3(UnrolledHead):
    name = "eagle3"
    summary = (
        "It reads three layers' hidden states, of all tokens. A transformer layer takes one step for each depth, with "
        "a state of its own. If it is primed and the target's key heads total under 512 dimensions, it gets more "
        "heads and a RoPE base of at least 10⁷, so that it can copy from the context. On a CPU, a head for a hidden "
        "size of 1,024 or more gets a smaller MLP and fewer key heads, since every draft token reads all its weights."
    )
    Options = Eagle3Options
    layout = "eagle3"
    auto_rank = 2
    learning_rate = 2e-3

    def __init__(self, target: Target, options: Eagle3Options, vocabulary: Tensor) -> None:
        super().__init__(target, options, vocabulary)
        sizes, self.fused_taps = self.sizes, choose_taps(target, options.taps)
        self.taps += self.fused_taps
        self.fc_norm = nn.ModuleList(rms_norm(sizes) if options.fc_norm else nn.Identity() for _ in self.fused_taps)
        self.input_norm = (
            nn.RMSNorm(len(self.fused_taps) * sizes.width, sizes.epsilon) if options.norm_before_fc else nn.Identity()
        )
        self.fc = nn.Linear(len(self.fused_taps) * sizes.width, sizes.width, bias=False)
        self.midlayer = Layer(sizes, inputs=2 * sizes.width, qk_norm=options.qk_norm)
        self.midlayer.add_module("hidden_norm", rms_norm(sizes))
        further = {str(index): Layer(sizes, qk_norm=options.qk_norm) for index in range(1, options.num_layers)}
        self.layers, self.layers_per_step = nn.ModuleDict(further), options.num_layers
        self.norm = rms_norm(sizes, final_gain(target.lm))

    @classmethod
    def default_sizes(cls, options: Eagle3Options, sizes: Sizes, on_gpu: bool) -> Sizes:
        return _with_room_to_copy(sizes if on_gpu else _lean(sizes)) if options.prime else sizes

    @property
    def widest_fit(self) -> int:
        return self.fc.in_features + self.midlayer.self_attn.v_proj.out_features

    def prime(self, sample: Sample) -> None:
        """The stream holds the guess from the taps and a code of x[t]. The token reaches it only through attention."""
        width, layer, entry = self.width, self.midlayer, self.fc.weight
        for name, weight in self.layers.named_parameters():  # the further layers add nothing yet
            if name.endswith(("o_proj.weight", "down_proj.weight")):
                weight.zero_()
        self._balance_taps(sample)
        value = token_code(self, layer.self_attn.v_proj.out_features)
        readout = Readout.of(self, self.norm.weight, value)

        moments, shared = Moments.zeros(self.widest_fit, width, self.device), SharedCode(self, sample)
        for rows in sample.parts(Transitions.of):
            taps = self._normalised(rows.tapped[:, -self.fc.in_features :])
            moments.add(taps, unit(self.embed(rows.next_token)) @ value.T, rows.next_hidden / self.norm.weight)
            shared.add(rows.token, taps[:, :width])  # the lowest layer knows its token best
        moments.pool(sample.sum)
        on_token, on_tap = shared.solve(match_size(self.sizes.head_size, width), sample.sum)

        fit = moments.ridge().mul_(_STREAM)
        from_taps, from_token = fit.split([self.fc.in_features, len(value)], dim=1)
        stored = readout.store_code(entry.copy_(from_taps), pad(_STREAM / 2 * on_tap, (0, entry.shape[1] - width)))
        norm = moments.mapped(entry).mean_square().sqrt().float()  # what the stream is divided by, before attention
        if self.options.norm_before_residual:  # the gain gives the stream its size back
            layer.get_parameter("hidden_norm.weight").fill_(norm)
        InductionHead(
            query=pad(on_token, (0, width)),
            key=pad(stored * norm / (_STREAM / 2), (width, 0)),
            value=pad(value, (0, width)),
            output=_STREAM * _BOOST * readout.unembedding,
            own_output=from_token,
        ).write_into(layer)
        if self.options.norm_before_residual:
            for projection in layer.self_attn.q_proj, layer.self_attn.k_proj, layer.self_attn.v_proj:
                projection.weight[:, width:] /= norm
        silence_mlp(layer, _STREAM)
        self.norm.weight.mul_(_CAUTION)

    def _balance_taps(self, sample: Sample) -> None:
        """Under one norm for them all, the largest tap would decide every step. Its gain gives each the same size."""
        if not isinstance(self.input_norm, nn.RMSNorm) or self.options.fc_norm:
            return
        squares = torch.zeros(len(self.fused_taps), device=self.device)
        for rows in sample.parts(Transitions.of):
            squares += (
                self._normalised(rows.tapped[:, -self.fc.in_features :])
                .unflatten(1, (-1, self.width))
                .square()
                .sum(dim=(0, 2))
            )
        shares = sample.sum(squares) / squares.sum()
        self.input_norm.weight.copy_((len(self.fused_taps) * shares + 1e-12).rsqrt().repeat_interleave(self.width))

    def enter(self, inputs: Tensor) -> Tensor:
        return self.cast(self.fc(self._normalised(inputs)))

    def _normalised(self, tapped: Tensor) -> Tensor:
        taps = self.input_norm(self.cast(tapped)).split(self.sizes.width, dim=-1)
        return torch.cat([norm(tap) for norm, tap in zip(self.fc_norm, taps, strict=True)], dim=-1)

    def step(self, index: int, embedded: Tensor, state: Tensor, at: Rotation, attend: Attend) -> tuple[Tensor, Tensor]:
        layer = self.midlayer
        normed = layer.get_submodule("hidden_norm")(state)
        attention_input = torch.cat([layer.input_layernorm(embedded), normed], dim=-1)
        state = layer(normed if self.options.norm_before_residual else state, at, attend, attention_input)
        for further in self.layers.values():
            state = further(state, at, attend)
        output = self.norm(state)
        return output, output if self.options.norm_output else state


def _lean(sizes: Sizes) -> Sizes:
    """Shrink a wide target's head for a CPU, where no budget can teach a whole layer and each token reads all of it."""
    if sizes.width < _WIDE:
        return sizes
    divisors = (count for count in range(sizes.kv_heads, 0, -1) if sizes.kv_heads % count == 0)
    kv_heads = next((count for count in divisors if count * sizes.head_size <= sizes.width // 2), 1)
    return replace(
        sizes, intermediate=min(sizes.intermediate, sizes.width), kv_heads=kv_heads, rope=_slower_rope(sizes)
    )


def _with_room_to_copy(sizes: Sizes) -> Sizes:
    """Widen a small target's head. A copied token must fit through the values, and be matched on slow frequencies."""
    if sizes.kv_heads * sizes.head_size >= _COPIED_CODE or sizes.width < _COPIED_CODE:
        return sizes
    divisors = (count for count in range(1, sizes.heads + 1) if sizes.heads % count == 0)
    kv_heads = next((count for count in divisors if count * sizes.head_size >= _COPIED_CODE), sizes.heads)
    # Each key head serves one query head that copies, and one that brings in the newest token.
    doubles = kv_heads == sizes.heads and sizes.width % (2 * kv_heads) == 0
    return replace(sizes, heads=sizes.heads * (1 + doubles), kv_heads=kv_heads, rope=_slower_rope(sizes))


def _slower_rope(sizes: Sizes) -> dict[str, Any]:
    is_plain = sizes.rope["rope_type"] == "default"
    return sizes.rope | ({"rope_theta": max(_SLOW_ROPE, sizes.rope["rope_theta"])} if is_plain else {})
