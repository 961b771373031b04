"""The model's shape and the amount of each kind of work."""

from dataclasses import dataclass
from typing import Any

TREE_NODES = 32
UNROLL = 4
BLOCK_LAYERS, BLOCK_SIZE, ANCHOR_SHARE = 5, 16, 1 / 3  # SpecForge's published run: 256 blocks for 768 tokens


@dataclass(frozen=True)
class Batching:
    """Of a training step, in tokens."""

    example: int
    micro_batch: int
    batch: int
    chunk: int


@dataclass(frozen=True)
class Size:
    config: dict[str, Any]  # of a Qwen3 model
    context: int  # the mean over an answer at batch 1
    steps: int  # in such an answer
    writers: int  # the batch that writes answers
    prompt: int
    answer: int
    eagle3: Batching
    block: Batching
    buffer_bytes: int  # for the memory's bandwidth: far more than any cache holds
    matrix_side: int
    seconds: float  # for which a measurement is repeated, after its warm-up


SIZES = {
    "8b": Size(
        config={
            "hidden_size": 4096,
            "num_hidden_layers": 36,
            "num_attention_heads": 32,
            "num_key_value_heads": 8,
            "head_dim": 128,
            "intermediate_size": 12288,
            "vocab_size": 151936,
        },
        context=512,
        steps=64,
        writers=256,
        prompt=128,
        answer=256,
        eagle3=Batching(example=2048, micro_batch=8192, batch=16384, chunk=1024),  # as recipes/qwen3-8b-1gpu.yaml
        # A token brings five draft positions through five layers, so 8,192 of them would not fit in 80 GB.
        block=Batching(example=768, micro_batch=2304, batch=16128, chunk=1024),
        buffer_bytes=2**31,
        matrix_side=8192,
        seconds=5,
    ),
    "tiny": Size(
        config={
            "hidden_size": 32,
            "num_hidden_layers": 2,
            "num_attention_heads": 2,
            "num_key_value_heads": 1,
            "head_dim": 16,
            "intermediate_size": 64,
            "vocab_size": 256,
        },
        context=24,
        steps=4,
        writers=4,
        prompt=8,
        answer=6,
        eagle3=Batching(example=24, micro_batch=48, batch=96, chunk=32),
        block=Batching(example=12, micro_batch=24, batch=48, chunk=32),
        buffer_bytes=2**22,
        matrix_side=128,
        seconds=0,
    ),
}
