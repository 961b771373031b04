"""Compiles, without a GPU, what the operators would launch at real models' shapes. Prints a JSON report.

The operators run as they do on a GPU, up to the launch, so Triton specialises the same arguments with the same options.
"""

import json
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget

from draftsmith.kernels.attention import paged_attention, store_keys_and_values
from draftsmith.kernels.elementwise import add_rms_norm, rotate, swiglu


class OfflineDriver:
    """Stands for a GPU with the given compute capability."""

    def __init__(self, capability):
        self.capability = capability

    def get_current_device(self):
        return self.capability

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)


def compiled_by(work, capability):
    """The kernels that `work` would have launched."""
    kernels, run = [], triton.JITFunction.run

    def compile_only(function, *arguments, warmup, **options):
        kernels.append(run(function, *arguments, warmup=True, **options))

    triton.runtime.driver.set_active(OfflineDriver(capability))
    triton.JITFunction.run = compile_only
    try:
        work()
    finally:
        triton.JITFunction.run = run
    return kernels


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype)


def attention(
    *,
    heads=32,
    kv_heads=8,
    sizes=(128, 128),
    batch=1,
    count=1,
    nodes=None,
    pages=2048,
    window=False,
    softcap=None,
    sinks=False,
    dtype=torch.bfloat16,
):
    def integers(*shape):
        return empty(*shape, dtype=torch.int64)

    return lambda: paged_attention(
        empty(batch * count, heads, sizes[0], dtype=dtype),
        empty(kv_heads, 4096, sizes[0], dtype=dtype),
        empty(kv_heads, 4096, sizes[1], dtype=dtype),
        integers(batch, pages) if pages else None,
        integers(batch),
        integers(batch + 1),
        count,
        empty(batch, count, nodes, dtype=torch.bool) if nodes else None,
        integers(batch, nodes) if nodes else None,
        integers(batch * count) if window else None,
        sizes[0] ** -0.5,
        softcap,
        empty(heads, dtype=dtype) if sinks else None,
    )


def rest_of_a_layer():
    heads, angles, pool = empty(33, 48, 128), empty(33, 1, 128), empty(2, 8, 4096, 128)
    add_rms_norm(empty(33, 4096), empty(33, 4096), empty(4096), 1e-6)
    rotate(heads[:, :40], angles, angles, empty(40, 128), 1e-6)
    rotate(heads[:, :40], angles, angles, None, 1e-6)
    store_keys_and_values(pool[0], pool[1], empty(33, dtype=torch.int64), heads[:, 32:40], heads[:, 40:])
    swiglu(empty(33, 2 * 12288))


def trees_of_many_sizes():
    for batch, count, nodes, pages in [(1, 33, 33, 2048), (2, 16, 48, 33), (3, 17, 18, 100), (1, 64, 260, 64)]:
        attention(batch=batch, count=count, nodes=nodes, pages=pages)()


WORK = {
    "qwen3 decode": attention(),
    "qwen3 trees": trees_of_many_sizes,
    "qwen3 prefill": attention(count=2048),
    "qwen3 layer": rest_of_a_layer,
    "gpt-oss": attention(heads=64, sizes=(64, 64), count=33, nodes=33, window=True, sinks=True),
    "gemma": attention(heads=16, sizes=(256, 256), count=2048, window=True, softcap=50.0),
    "mla": attention(heads=16, kv_heads=16, sizes=(192, 128), count=2048, pages=None),
}

if __name__ == "__main__":
    report = [
        {"work": name, "kernel": kernel.name, "variant": kernel.hash, "shared": kernel.metadata.shared}
        for name, work in WORK.items()
        for kernel in compiled_by(work, int(sys.argv[1]))
    ]
    print(json.dumps(report))
