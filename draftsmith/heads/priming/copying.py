"""Teaching a block drafter's second layer to copy from the context.

Unlike EAGLE's, a block drafter's context holds no embedding of the following token. So a slot must find the position
of the very token that it should copy, by the tokens before that, of which the target's features keep a trace.

- The key at s is a code of the tokens before s, and the value is a code of x[s].
- The query is a guess at the key that the drafted token would have. The first layer leaves it in the stream, since a
  mask knows no token until that layer has run.
- Where nothing matches, a head attends to the block's own slots, whose values are faint.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from draftsmith.heads.layers import Layer
from draftsmith.heads.priming.codes import mixed
from draftsmith.models.sizes import Sizes

_SHARPNESS = 20.0  # the attention score of a perfect match
_THRESHOLD = 0.35  # the cosine of a match that scores as much as a slot
_MARK = 6.0  # in a slot's key, beside the code that it holds by chance
_FAINT = 0.2  # the slots' values
_SCALE = 4.0  # of queries and keys. A norm follows, so this only makes them learn more slowly
_NOISE = 0.1  # of the random weights, which stays so that idle heads can learn


def history_size(sizes: Sizes) -> int:
    """Of the code that queries and keys compare."""
    return max(1, min(2 * len(_matched_frequencies(sizes.head_size)), sizes.width // 4))


def _matched_frequencies(head_size: int) -> range:
    """Those that RoPE turns slowly, so that a match scores alike at any distance. The last one marks the slots."""
    return range(3 * head_size // 16, head_size // 2 - 1)


@dataclass(frozen=True)
class CopyingHead:
    query: Tensor  # [history size, width], on the normalised stream
    key: Tensor  # [history size, width], on the fused features
    is_slot: Tensor  # [width]: reads 1 from the normalised stream, and 0 from the fused features
    value: Tensor  # [value size, width], on the fused features
    output: Tensor  # [width, value size]: what a sure match adds to the stream

    def write_into(self, layer: Layer) -> None:
        """Each key head carries a slice of the value, and serves one query head."""
        attention = layer.self_attn
        size, width = attention.head_size, attention.q_proj.in_features
        slow = _matched_frequencies(size)
        queries, keys = (
            projection.weight.mul_(_NOISE).view(-1, 2, size // 2, width)
            for projection in (attention.q_proj, attention.k_proj)
        )
        group, length = len(queries) // len(keys), min(len(self.key), 2 * len(slow)) ** 0.5
        for index, (query, key) in enumerate(zip(queries[::group], keys, strict=True)):
            pair = mixed(torch.cat([self.query, self.key], dim=1), 2 * len(slow), index).view(2, len(slow), 2 * width)
            query[:, slow.start : slow.stop] += pair[..., :width]
            key[:, slow.start : slow.stop] += pair[..., width:]
            query[0, -1], key[0, -1] = _THRESHOLD * length * self.is_slot, _MARK * length * self.is_slot
        queries *= _SCALE
        keys *= _SCALE
        for norm in attention.q_norm, attention.k_norm:
            norm.get_parameter("weight").fill_((_SHARPNESS / size**0.5) ** 0.5)
        layer.input_layernorm.get_parameter("weight").fill_(_FAINT)

        mixing = mixed(torch.eye(len(self.value), device=self.value.device), len(keys) * size)
        attention.v_proj.weight.copy_(mixing @ self.value)
        outputs = attention.o_proj.weight.zero_().view(width, len(keys), group, size)
        outputs[:, :, 0] = (self.output @ mixing.T).view(width, len(keys), size)
