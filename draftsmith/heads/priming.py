"""Starting a head from a closed-form fit instead of from noise.

A short run is too short for gradient descent to find two things that can be written down. One is the best linear
guess at the target's next hidden state. The other is an attention head that copies: it looks for an earlier
occurrence of the newest token, and proposes what followed there. Both are ordinary weights, which training refines
and every engine can run.
"""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import normalize, rms_norm

from draftsmith.heads.base import Batch, Head
from draftsmith.heads.layers import Layer, SelfAttention
from draftsmith.heads.unrolled import UnrolledHead

_SHRINKAGE = 0.4  # of a fit with as many rows as inputs
_COPY_SHARPNESS, _SELF_SHARPNESS = 25.0, 9.0  # the attention score of a perfect match
_NOISE = 0.1  # of the random weights, which stays so that idle heads can learn


@dataclass(frozen=True)
class Sample:
    """Rows of a batch that have a successor. In a row t, the head reads x[t+1] and guesses the state f[t+1]."""

    batch: Batch
    rows: Tensor

    @classmethod
    def of(cls, batch: Batch) -> Self:
        return cls(batch, ((batch.positions > 0) & (batch.positions.roll(-1) > 0)).nonzero()[:, 0])

    def tokens(self, ahead: int) -> Tensor:
        """x[t + ahead]."""
        return self.batch.labels.roll(1 - ahead)[self.rows]

    def hidden(self, ahead: int) -> Tensor:
        """f[t + ahead]."""
        return self.batch.features.hidden[(self.rows + ahead) % len(self.batch.labels)].float()


def unit(states: Tensor) -> Tensor:
    return rms_norm(states, states.shape[-1:], eps=1e-6)


def _in_double(matrix: Tensor) -> Tensor:
    return (matrix.cpu() if matrix.is_mps else matrix).double()  # MPS has neither doubles nor these solvers


def _spectrum(symmetric: Tensor) -> tuple[Tensor, Tensor]:
    """Its eigenvalues in ascending order, and their vectors as columns."""
    values, vectors = torch.linalg.eigh(_in_double(symmetric))
    return values.float().to(symmetric.device), vectors.float().to(symmetric.device)


def ridge(inputs: Tensor, outputs: Tensor) -> Tensor:
    """The weight [out, in] that maps the one to the other best, shrunk the more the fewer rows there are."""
    gram = _in_double(inputs.T @ inputs)
    shrinkage = min(1.0, _SHRINKAGE * (inputs.shape[1] / len(inputs)) ** 0.5)
    gram += torch.diag(
        _in_double(inputs.var(dim=0, correction=0)) * len(inputs) * shrinkage + 1e-6 * gram.diagonal().mean() + 1e-12
    )
    return torch.linalg.solve(gram, _in_double(inputs.T @ outputs)).T.float().to(inputs.device)


def _whitening(rows: Tensor, floor: float) -> Tensor:
    """[width, width]: principal directions scaled to unit variance, the widest last. The mean's is left out."""
    mean = normalize(rows.mean(dim=0), dim=0)
    centring = torch.eye(len(mean), device=rows.device) - torch.outer(mean, mean)
    variances, directions = _spectrum(centring @ (rows.T @ rows) @ centring / len(rows))
    return (directions * (variances.clamp_min(0) + floor * variances.mean() + 1e-12).rsqrt()).T @ centring


def _mixed(code: Tensor, count: int) -> Tensor:
    """`count` random combinations of the code's rows, orthonormal as far as there are enough rows."""
    return torch.nn.init.orthogonal_(torch.empty(count, len(code))).to(code) @ code


def principal(rows: Tensor, size: int) -> Tensor:
    """[size, width]: the directions in which the rows vary most, each with unit variance."""
    return _mixed(_whitening(rows, 1e-3)[-size:], size)


def token_code(head: Head, size: int) -> Tensor:
    """[size, width]: from a normalised embedding to numbers of unit variance that tell tokens apart."""
    return principal(unit(head.embed(head.vocabulary)), size)


def recoverable_code(head: Head, sample: Sample, features: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """The code of x[t] that its features give away best: as weights on its normalised embedding, and on those."""
    tokens = sample.tokens(0)
    weights = torch.bincount(tokens)[tokens, None] ** -0.25  # or the commonest tokens would take up the whole code
    weights = weights / weights.square().mean().sqrt()
    embedded, features = unit(head.embed(tokens)) * weights, features * weights
    white = _whitening(embedded, 0.1)
    fit = ridge(features, embedded @ white.T)
    best = _spectrum(white @ (embedded.T @ features) @ fit.T)[1][:, -size:].T
    scale = ((embedded @ (best @ white).T).square().mean(dim=0) + 1e-6).rsqrt()[:, None]
    return best @ white * scale, best @ fit * scale


def carry(entry: Tensor, code: Tensor, output: Tensor, strength: float) -> Tensor:
    """Make the weight `entry` write `code` into the directions that the output matrix reads least, and return them."""
    output = output - output.mean(dim=0)
    spare = _spectrum(output.T @ output)[1][:, : len(code)]
    entry += spare @ (strength * code - spare.T @ entry)
    return spare.T


def raising(head: Head, output: Tensor, code: Tensor) -> Tensor:
    """[width, code size]: from a token's code to a state that raises that token's logit by about 1."""
    output = output - output.mean(dim=0)
    return ridge(output, unit(head.embed(head.vocabulary)) @ code.T).T / len(code)


@dataclass(frozen=True)
class Circuit:
    """Weights on what attention reads [code size, inputs], and on what it returns [width, value size]."""

    newest: Tensor  # a code of x[t+1]
    previous: Tensor  # the same code of x[t]
    value: Tensor  # a fuller code of x[t+1], as long as all the values together
    copied: Tensor  # what a head that found an earlier occurrence adds to the stream
    own: Tensor | None = None  # what a head that looks at its own position adds, if the stream lacks the token


def silence_mlp(layer: Layer, stream: float) -> None:
    """It adds nothing yet, and its activations suit a stream of this size, so that small steps can move that."""
    layer.mlp.down_proj.weight.zero_()
    for each in layer.mlp.gate_proj, layer.mlp.up_proj:
        each.weight.copy_(normalize(each.weight, dim=1) * stream**0.5)


def wire(layer: Layer, circuit: Circuit, stream: float) -> None:
    """RoPE turns the second half of a head's frequencies slowly, so those can match tokens at any distance."""
    attention: SelfAttention = layer.self_attn
    size, inputs = attention.head_size, attention.q_proj.in_features
    fast = size // 4
    queries, keys = (
        each.weight.mul_(_NOISE).view(-1, 2, size // 2, inputs) for each in (attention.q_proj, attention.k_proj)
    )
    attention.v_proj.weight.mul_(_NOISE).add_(circuit.value)
    outputs, group = attention.o_proj.weight.zero_().unflatten(1, (-1, size)), len(queries) // len(keys)
    silence_mlp(layer, stream)

    for index, key in enumerate(keys):
        values, first = slice(index * size, (index + 1) * size), index * group
        looks_at_itself = circuit.own is not None and (group > 1 or index % 2 == 0)
        if circuit.own is not None and looks_at_itself:
            same = (
                _mixed(circuit.value, 2 * fast).view(2, fast, inputs)
                * (_SELF_SHARPNESS * size**0.5 / (2 * fast)) ** 0.5
            )
            key[:, :fast] += same
            queries[first, :, :fast] += same
            outputs[:, first] = circuit.own[:, values]
        if group > 1 or not looks_at_itself:
            slow = size - 2 * fast
            pair = _mixed(torch.cat([circuit.newest, circuit.previous], dim=1), slow).view(2, -1, 2 * inputs)
            pair *= (_COPY_SHARPNESS * size**0.5 / slow) ** 0.5
            queries[first + looks_at_itself, :, fast:] += pair[..., :inputs]
            key[:, fast:] += pair[..., inputs:]
            outputs[:, first + looks_at_itself] = circuit.copied[:, values]


def fit_mlp(head: UnrolledHead, sample: Sample, layer: Layer, missing: Tensor) -> None:
    """Let the MLP's random features make up as much as they can of what the linear guess is `missing`."""
    seen: list[Tensor] = []
    with layer.mlp.down_proj.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])):
        head.first_step(sample.batch)
    layer.mlp.down_proj.weight.copy_(ridge(seen[0][sample.rows], missing))


def match_size(head_size: int, width: int) -> int:
    return min(3 * head_size // 4, width // 4)


def prime_joined(
    head: UnrolledHead, sample: Sample, entry: Tensor, inputs: Tensor, layer: Layer, gain: Tensor, boost: float
) -> None:
    """For a head whose `entry` weight maps `inputs`, the embedding and then f[t], to the stream that attention reads.

    `gain` stands between the stream and the output layer, and a sure copy raises its token's logit by `boost`.
    """
    attention, width = layer.self_attn, len(entry)
    output = head.output.projection.weight * gain
    embedded, size = unit(head.embed(sample.tokens(1))), match_size(attention.head_size, width)
    on_token, on_state = recoverable_code(head, sample, inputs[:, width:], size)
    value = token_code(head, attention.v_proj.out_features)

    entry.copy_(ridge(inputs, sample.hidden(1) / gain))
    newest = ridge(inputs[:, :width], embedded @ torch.cat([on_token, value[:size]]).T)
    spread = float((inputs @ entry.T).std(dim=0).median())
    carry(entry, torch.block_diag(newest, on_state), output, spread)

    read = layer.input_layernorm(inputs @ entry.T)
    codes = embedded @ on_token.T, inputs[:, width:] @ on_state.T, embedded @ value.T
    this, previous, fuller = (ridge(read, code) for code in codes)
    wire(layer, Circuit(this, previous, fuller, copied=boost * raising(head, output, value)), 1.0)
    fit_mlp(head, sample, layer, sample.hidden(1) / gain - inputs @ entry.T)
