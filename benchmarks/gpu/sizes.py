"""The model's shape and the amount of each kind of work."""

from dataclasses import dataclass

from draftsmith.doctor.sizes import Batching, Size, qwen3

BLOCK_LAYERS, BLOCK_SIZE, ANCHOR_SHARE = 5, 16, 1 / 3  # SpecForge's published run: 256 blocks for 768 tokens


@dataclass(frozen=True)
class FullSize(Size):
    """Adds the sizes of the work that `draftsmith doctor` does not time."""

    writers: int  # the batch that writes answers
    prompt: int
    answer: int
    block: Batching


SIZES = {
    "8b": FullSize(
        config=qwen3(4096, layers=36, heads=32, kv_heads=8, vocab_size=151936),
        context=512,
        steps=64,
        writers=256,
        prompt=128,
        answer=256,
        eagle3=Batching(example=2048, micro_batch=8192, batch=16384, chunk=1024),  # as recipes/qwen3-8b-1gpu.yaml
        # A token brings five draft positions through five layers, so 8,192 of them would not fit in 80 GB.
        block=Batching(example=768, micro_batch=2304, batch=16128, chunk=1024),
        compiles=True,
        buffer_bytes=2**31,
        matrix_side=8192,
        seconds=5,
    ),
    "tiny": FullSize(
        config=qwen3(32, layers=2, heads=2, kv_heads=1, vocab_size=256),
        context=24,
        steps=4,
        writers=4,
        prompt=8,
        answer=6,
        eagle3=Batching(example=24, micro_batch=48, batch=96, chunk=32),
        block=Batching(example=12, micro_batch=24, batch=48, chunk=32),
        compiles=False,
        buffer_bytes=2**22,
        matrix_side=128,
        seconds=0,
    ),
}
