"""Writing an induction head into one attention layer.

An induction head finds an earlier occurrence of the newest token, and predicts the token that followed it. A language
model needs two layers for that, the first to tell each position its previous token. A drafter needs one, since its
position t already holds two tokens: x[t+1] as an embedding, and x[t] within the target's features.

- The query is a code of x[t+1], and the key is the same code of x[t]. So position t attends to those s where
  x[s] = x[t+1]. Both lie on the frequencies that RoPE turns slowly, where a match scores alike at any distance.
- The value is a fuller code of x[s+1], the token that followed.
- The output projection turns that code into a direction which raises the token's logit.

The codes reach attention through the residual stream, in the directions that the output layer reads least.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import normalize

from draftsmith.heads.base import Head
from draftsmith.heads.parts.layers import Layer
from draftsmith.heads.priming.codes import mixed, spectrum, unit
from draftsmith.heads.priming.moments import Moments
from draftsmith.heads.priming.sample import ROWS_AT_ONCE

_COPY_SHARPNESS, _SELF_SHARPNESS = 25.0, 9.0  # the attention score of a perfect match
_NOISE = 0.1  # of the random weights, which stays so that idle heads can learn


def match_size(head_size: int, width: int) -> int:
    """Of the code that queries and keys compare."""
    return min(3 * head_size // 4, width // 4)


@dataclass(frozen=True)
class Readout:
    """How the output layer reads the residual stream."""

    unread: Tensor  # [width, width]: directions as rows, from the one that moves the logits least
    unembedding: Tensor  # [width, value size]: from a token's value code to a state that raises its logit by about 1

    @classmethod
    def of(cls, head: Head, gain: Tensor, value_code: Tensor) -> "Readout":
        """`gain` [width] stands between the stream and the output layer."""
        moments, weight = Moments.zeros(head.width, len(value_code), head.device), head.output.projection.weight
        for rows, tokens in zip(weight.split(ROWS_AT_ONCE), head.vocabulary.split(ROWS_AT_ONCE), strict=True):
            moments.add(rows * gain, unit(head.embed(tokens)) @ value_code.T)
        moments.mean[: head.width] = 0  # a softmax ignores what all logits share
        unread = spectrum(moments.products()[:, : head.width])[1].float()
        return cls(unread, moments.ridge().T / len(value_code))

    def store_code(self, entry: Tensor, code: Tensor) -> Tensor:
        """Make `entry` [width, inputs] write `code` [size, inputs] into the least read directions, and return those."""
        directions = self.unread[: len(code)]
        entry.addmm_(directions.T, code - directions @ entry)
        return directions


@dataclass(frozen=True)
class InductionHead:
    query: Tensor  # [match size, inputs]: a code of x[t+1]
    key: Tensor  # [match size, inputs]: the same code of x[t]
    value: Tensor  # [value size, inputs]: a fuller code of x[t+1], as long as all the layer's values together
    output: Tensor  # [width, value size]: what a head that found an earlier occurrence adds to the stream
    # What a second head adds, which attends to its own position. It brings x[t+1] into a stream that lacks it.
    own_output: Tensor | None = None

    def write_into(self, layer: Layer) -> None:
        """Each key head carries a slice of the value, and serves one query head of either kind if it has two."""
        attention = layer.self_attn
        size, inputs = attention.head_size, attention.q_proj.in_features
        fast = size // 4  # of a head's size / 2 frequencies, the first ones
        queries, keys = (
            linear.weight.mul_(_NOISE).view(-1, 2, size // 2, inputs) for linear in (attention.q_proj, attention.k_proj)
        )
        attention.v_proj.weight.mul_(_NOISE).add_(self.value)
        outputs, group = attention.o_proj.weight.zero_().unflatten(1, (-1, size)), len(queries) // len(keys)

        for index, key in enumerate(keys):
            values, first = slice(index * size, (index + 1) * size), index * group
            looks_at_itself = self.own_output is not None and (group > 1 or index % 2 == 0)
            if self.own_output is not None and looks_at_itself:  # on fast frequencies, equal codes match only nearby
                same = mixed(self.value, 2 * fast, index).view(2, fast, inputs)
                same *= (_SELF_SHARPNESS * size**0.5 / (2 * fast)) ** 0.5
                key[:, :fast] += same
                queries[first, :, :fast] += same
                outputs[:, first] = self.own_output[:, values]
            if group > 1 or not looks_at_itself:
                slow = size - 2 * fast
                pair = mixed(torch.cat([self.query, self.key], dim=1), slow, index).view(2, -1, 2 * inputs)
                pair *= (_COPY_SHARPNESS * size**0.5 / slow) ** 0.5
                queries[first + looks_at_itself, :, fast:] += pair[..., :inputs]
                key[:, fast:] += pair[..., inputs:]
                outputs[:, first + looks_at_itself] = self.output[:, values]


def silence_mlp(layer: Layer, stream: float) -> None:
    """Zero the MLP's output, and scale its activations so that small updates can move a stream of this size."""
    layer.mlp.down_proj.weight.zero_()
    for projection in layer.mlp.gate_proj, layer.mlp.up_proj:
        normalize(projection.weight, dim=1, out=projection.weight).mul_(stream**0.5)
