"""Running the product's own code on the meta device, whose tensors have shapes and no values, as if it were CUDA.

What only CUDA has is replaced by the smallest thing that keeps the same tensors for the backward pass:

| On CUDA | Here |
|---|---|
| FlexAttention, FlashAttention, the Triton kernel | FlashAttention's meta kernel, which also keeps no scores |
| bfloat16 autocast | Linear layers and attention cast their inputs, and keep one cast of each trained weight |
| The fused RMSNorm, which keeps only its input | The composite one, recomputed |
| The compiled head and loss, and the trial of them | The same padded functions uncompiled, which keep more |
| The logged loss and gradient norm | Ones |
"""

import weakref
from contextlib import contextmanager
from functools import partial
from importlib import import_module

import torch
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

_UPLOADS = {torch.ops.aten.lift_fresh.default, torch.ops.aten._to_copy.default}


class Watcher(TorchDispatchMode):
    """Follows the bytes of the live tensors on the device, and notes each operator that reads one on the host."""

    def __init__(self, existing=()):
        super().__init__()
        self.live, self.peak, self.operators, self.on_host = 0, 0, 0, set()
        self._storages = set()
        for tensor in existing:
            self._follow(tensor)

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        # A kernel takes a tensor without dimensions as a number, wherever it lies.
        if operator not in _UPLOADS and any(each.is_cpu and each.ndim for each in _tensors((args, kwargs))):
            self.on_host.add(str(operator))
        result = operator(*args, **(kwargs or {}))
        for tensor in _tensors(result):
            self._follow(tensor)
        self.operators += 1
        return result

    def _follow(self, tensor):
        storage = tensor.untyped_storage()
        if tensor.is_meta and id(storage) not in self._storages:
            self._storages.add(id(storage))
            self.live += storage.nbytes()
            self.peak = max(self.peak, self.live)
            weakref.finalize(storage, self._free, id(storage), storage.nbytes())

    def _free(self, key, size):
        self._storages.remove(key)
        self.live -= size


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def stand_in_for_cuda(monkeypatch):
    linear, rms_norm, tolist, casts = functional.linear, functional.rms_norm, torch.Tensor.tolist, []

    @contextmanager
    def autocast(*_, **__):
        casts.append({})
        yield
        casts.pop()

    def half_linear(inputs, weight, bias=None):
        kept = casts[0] if casts and weight.requires_grad and torch.is_grad_enabled() else {}
        if weight not in kept:
            kept[weight] = weight.bfloat16()
        return linear(inputs.bfloat16(), kept[weight], bias if bias is None else bias.bfloat16())

    def flash(query, key, value, *_, **__):
        return torch.ops.aten._scaled_dot_product_flash_attention(query.bfloat16(), key.bfloat16(), value.bfloat16())[0]

    for name, stand_in in {
        "torch.autocast": autocast,
        "torch.nn.functional.linear": half_linear,
        "torch.nn.functional.rms_norm": partial(checkpoint, rms_norm, use_reentrant=False, preserve_rng_state=False),
        "torch.Tensor.tolist": lambda self: tolist(torch.ones(self.shape) if self.is_meta else self),
        "draftsmith.heads.parts.masks.uses_flex": lambda batch: batch.is_padded,
        "draftsmith.heads.parts.masks.flex_attention": flash,
        "draftsmith.models.attention.sdpa.scaled_dot_product_attention": flash,
        "draftsmith.train.trainee.compiled": lambda function: function,
        "draftsmith.train.objective.compiled": lambda function: function,
        "draftsmith.train.loop.compiles": lambda *_: True,
    }.items():
        monkeypatch.setattr(name, stand_in)
    monkeypatch.setattr(import_module("torch.optim.adam"), "_device_dtype_check_for_fused", lambda _: None)
