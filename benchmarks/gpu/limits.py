"""The least work that decoding and training take, counted from the weights' shapes.

A weight costs 2 FLOP a token forward, and 2 more for each gradient: its input's, and its own. Attention's arithmetic
and the optimiser are left out, so no implementation quite reaches these limits.
"""

from torch import nn

from benchmarks.gpu.figures import Work
from draftsmith.heads.dflash import DFlash
from draftsmith.heads.eagle3 import Eagle3
from draftsmith.models.model import CausalLM
from draftsmith.models.pool import PAGE, KVShapes


def target_pass(lm: CausalLM, tokens: int, scored: int, cached: int) -> Work:
    """Over `tokens`, of which `scored` get logits, and which attend to `cached` entries in all."""
    layers, output = _weights(lm.layers), _weights(lm.output)
    bytes_read = (layers + output) * lm.dtype.itemsize + cached * _entry_bytes(lm.cache_shapes.kv)
    return Work(2 * (layers * tokens + output * scored), bytes_read)


def drafting(head: Eagle3, depth: int, width: int, cached: int) -> list[Work]:
    """A beam's steps. The first has the newest token alone, and also fuses the target's features."""
    step, itemsize = _weights(head.midlayer, head.output), head.fc.weight.element_size()
    steps = [(step + _weights(head.fc), 1), *[(step, width)] * (depth - 1)]
    cache = cached * _entry_bytes(head.kv_shapes)
    return [Work(2 * weights * tokens, weights * itemsize + cache) for weights, tokens in steps]


def eagle3_token(lm: CausalLM, head: Eagle3) -> Work:
    """The target's features and its logits over the draft vocabulary, and then every unrolled step."""
    teacher = 2 * _weights(lm.layers, head.output)
    step = 6 * _weights(head.midlayer) + 4 * _weights(head.output)
    return Work(teacher + 4 * _weights(head.fc) + head.options.unroll * step)


def block_position(head: DFlash) -> Work:
    """One slot of a block, and its share of each token's keys, values and teacher logits."""
    projections = [part for layer in head.layers for part in (layer.self_attn.k_proj, layer.self_attn.v_proj)]
    token = 4 * _weights(head.fc) + 6 * _weights(*projections) + 2 * _weights(head.output)
    block = 6 * _weights(head.layers) * head.block_size + 4 * _weights(head.output) * (head.block_size - 1)
    return Work((block + token / head.options.anchor_share) / head.block_size)


def _weights(*modules: nn.Module) -> int:
    return sum(weight.numel() for module in modules for weight in module.parameters())


def _entry_bytes(shapes: KVShapes) -> int:
    return sum(plane.page_bytes for pair in shapes.values() for plane in pair) // PAGE
