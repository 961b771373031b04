"""The shape of a random model, and the amount of each kind of work that is timed."""

from dataclasses import dataclass
from typing import Any

TREE_NODES = 32
UNROLL = 4


@dataclass(frozen=True)
class Batching:
    """The sizes of a training step, in tokens."""

    example: int
    micro_batch: int
    batch: int
    chunk: int


@dataclass(frozen=True)
class Size:
    config: dict[str, Any]  # the config of a Qwen3 model
    context: int  # the mean context length over the answer that is timed at batch size 1
    steps: int  # the decoding steps in that answer
    eagle3: Batching
    compiles: bool  # whether the training step is compiled
    buffer_bytes: int  # the buffer that measures memory bandwidth, which must be far larger than any cache
    matrix_side: int
    seconds: float  # how long a measurement is repeated after its warm-up


def qwen3(width: int, layers: int, heads: int, kv_heads: int, vocab_size: int) -> dict[str, Any]:
    return {
        "hidden_size": width,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": width // heads,
        "intermediate_size": 3 * width,
        "vocab_size": vocab_size,
    }


# Half a billion weights, so that a GPU with 8 GB holds them beside a head in training.
ON_A_GPU = Size(
    config=qwen3(2048, layers=8, heads=16, kv_heads=8, vocab_size=32768),
    context=512,
    steps=64,
    eagle3=Batching(example=1024, micro_batch=2048, batch=8192, chunk=1024),
    compiles=True,
    buffer_bytes=2**29,
    matrix_side=8192,
    seconds=2,
)
ELSEWHERE = Size(
    config=qwen3(512, layers=4, heads=8, kv_heads=4, vocab_size=8192),
    context=128,
    steps=16,
    eagle3=Batching(example=128, micro_batch=256, batch=256, chunk=256),
    compiles=False,
    buffer_bytes=2**27,
    matrix_side=768,
    seconds=1,
)
