"""The least work that decoding and training take, counted from the weights' shapes.

A weight costs 2 FLOP a token forward, and 2 more for each gradient: its input's, and its own. Attention's arithmetic
and the optimiser are left out, so no implementation quite reaches these limits.
"""

from torch import nn

from draftsmith.doctor.figures import Work
from draftsmith.heads.methods.eagle3 import Eagle3
from draftsmith.models import footprint
from draftsmith.models.model import CausalLM


def target_pass(lm: CausalLM, tokens: int, scored: int, cached: int) -> Work:
    """Count a pass over `tokens`, of which `scored` get logits, and which attend to `cached` entries in all."""
    work = footprint.Work.of_model(lm)
    flops = work.without_output().flops(tokens - scored) + work.flops(scored)
    return Work(flops, work.weights_read(tokens) + cached * work.kv_bytes)


def drafting(head: Eagle3, depth: int, width: int, cached: int) -> list[Work]:
    """Count a beam's steps. The first has the newest token alone, and also fuses the target's features."""
    step, itemsize = weights_of(head.midlayer, head.output), head.fc.weight.element_size()
    steps = [(step + weights_of(head.fc), 1), *[(step, width)] * (depth - 1)]
    cache = cached * footprint.cached_numbers(head.kv_shapes) * itemsize
    return [Work(2 * weights * tokens, weights * itemsize + cache) for weights, tokens in steps]


def eagle3_token(lm: CausalLM, head: Eagle3) -> Work:
    """Count a token of training: the target's features and draft logits, and then every unrolled step."""
    teacher = 2 * (footprint.active_weights(lm) + weights_of(head.output))
    step = 6 * weights_of(head.midlayer) + 4 * weights_of(head.output)
    return Work(teacher + 4 * weights_of(head.fc) + head.options.unroll * step)


def weights_of(*modules: nn.Module) -> int:
    return sum(weight.numel() for module in modules for weight in module.parameters())
