"""Timing the training of a block drafter."""

from benchmarks.gpu.sizes import ANCHOR_SHARE, BLOCK_LAYERS, BLOCK_SIZE
from draftsmith.doctor.bench import Bench
from draftsmith.doctor.figures import Figure, Work
from draftsmith.doctor.limits import weights_of
from draftsmith.doctor.training import described, new_loop, path_of, training_rate
from draftsmith.heads.methods.dflash import DFlash


def block_training(bench: Bench) -> Figure:
    """The goal comes from a trainer alone, so the features are read from the cache that the warm-up fills."""
    batching = bench.size.block
    options = {"num_layers": BLOCK_LAYERS, "block_size": BLOCK_SIZE, "anchor_share": ANCHOR_SHARE}
    loop = new_loop(bench, "dflash", options, batching, cached=True)
    head = loop.trainee.drafter
    rate = training_rate(bench, loop, BLOCK_SIZE * sum(loop.feed.packer.anchors))  # padding does not count
    least = block_position(head)
    detail = f"{described(loop, batching)}, blocks of {BLOCK_SIZE}, {least.flops / 1e9:.3g} GFLOP a position"
    return Figure(rate, f"{path_of(loop)}; features: cached", detail, 1 / bench.limits.seconds(least))


def block_position(head: DFlash) -> Work:
    """One slot of a block, and its share of each token's keys, values and teacher logits."""
    projections = [part for layer in head.layers for part in (layer.self_attn.k_proj, layer.self_attn.v_proj)]
    token = 4 * weights_of(head.fc) + 6 * weights_of(*projections) + 2 * weights_of(head.output)
    block = 6 * weights_of(head.layers) * head.block_size + 4 * weights_of(head.output) * (head.block_size - 1)
    return Work((block + token / head.options.anchor_share) / head.block_size)
