"""The attention interface, its choice of a back end, and its registration with transformers.

A stock model runs without a cache or a mask of its own. It hands each layer's new queries, keys and values to the
`Attention` that travels with the pass as an extra keyword.
"""

from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, replace
from importlib.util import find_spec
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from draftsmith.models.attention.metadata import AttentionMetadata, AttentionOptions, Context
from draftsmith.models.attention.packing import Packing
from draftsmith.models.attention.pool import PAGE, KVPool
from draftsmith.models.attention.sdpa import SdpaBackend
from draftsmith.models.recurrent.layout import Layout
from draftsmith.models.recurrent.states import StatePool, StateShape

IMPLEMENTATION = "draftsmith"
_PLAIN_SOFTMAX = AttentionOptions()


def supports_triton(device: torch.device) -> bool:
    return device.type == "cuda" and find_spec("triton") is not None


class Backend(Protocol):
    """One pass on one device. Tensors are [1, heads, tokens or entries, head size]."""

    def store(self, cache: tuple[Tensor, Tensor], key: Tensor, value: Tensor) -> None: ...

    def attend(self, query: Tensor, keys: Tensor, values: Tensor, options: AttentionOptions) -> Tensor:
        """[1, tokens, heads, value size]."""


class TritonBackend:
    """One kernel for trees, prefill and whole sequences. It reads every length on the device, and builds no mask."""

    def __init__(self, metadata: AttentionMetadata) -> None:
        from draftsmith.kernels import attention  # Triton is installed only beside CUDA

        self.metadata, self.kernels, self.context = metadata, attention, metadata.context
        self.lengths = self.context.lengths if self.context else torch.zeros_like(metadata.packing.starts[1:])
        self._earliest: dict[tuple[int | None, int | None], Tensor | None] = {}

    def store(self, cache: tuple[Tensor, Tensor], key: Tensor, value: Tensor) -> None:
        new = key[0].transpose(0, 1), value[0].transpose(0, 1)
        self.kernels.store_keys_and_values(cache[0][0], cache[1][0], self.metadata.entries, *new)

    def attend(self, query: Tensor, keys: Tensor, values: Tensor, options: AttentionOptions) -> Tensor:
        metadata = self.metadata
        if (kind := (options.window, options.chunk)) not in self._earliest:
            self._earliest[kind] = metadata.earliest(options)
        return self.kernels.paged_attention(
            query[0].transpose(0, 1),
            keys[0],
            values[0],
            self.context.table if self.context else None,
            self.lengths,
            metadata.packing.starts,
            metadata.packing.width,
            metadata.visible,
            metadata.depths,
            self._earliest[kind],
            options.scale or query.shape[3] ** -0.5,
            options.softcap,
            options.sinks,
            PAGE,
        )[None]


class Attention:
    """Attention for every layer of one pass, and what its recurrent layers need to know."""

    def __init__(self, metadata: AttentionMetadata, pool: KVPool | None = None, triton: bool = False) -> None:
        self.metadata, self.pool, self.triton = metadata, pool, triton
        self._calls: Counter[nn.Module] = Counter()
        self._backends: dict[torch.device, Backend] = {}
        self._layouts: dict[torch.device, Layout] = {}

    @property
    def positions(self) -> Tensor:  # [tokens]
        return self.metadata.positions

    def __call__(
        self,
        layer: Hashable,  # its name in the pool
        query: Tensor,  # [1, heads, tokens, key size]
        key: Tensor,  # [1, kv heads, tokens, key size]
        value: Tensor,  # [1, kv heads, tokens, value size]
        options: AttentionOptions = _PLAIN_SOFTMAX,
    ) -> Tensor:  # [1, tokens, heads, value size]
        backend = self._backend(key)
        if self.pool is not None:
            if layer not in self.pool.shared:
                backend.store(self.pool.layers[layer], key, value)
            key, value = self.pool.layers[self.pool.shared.get(layer, layer)]
        return backend.attend(query, key, value, options)

    def store(self, layer: Hashable, key: Tensor, value: Tensor) -> None:
        assert self.pool is not None
        self._backend(key).store(self.pool.layers[layer], key, value)

    def name(self, module: nn.Module) -> Hashable:
        """In the pool, of this call by a stock module. It may make several, or serve as several layers."""
        self._calls[module] += 1
        return module, self._calls[module]

    def states(self, layer: Hashable, shape: StateShape) -> StatePool | None:
        """The pool that holds a recurrent layer's states, unless the sequences are whole."""
        return None if self.pool is None else self.pool.states

    def layout(self, device: torch.device) -> Layout:
        if device not in self._layouts:
            self._layouts[device] = Layout(self._metadata_on(device))
        return self._layouts[device]

    def _metadata_on(self, device: torch.device) -> AttentionMetadata:
        return self.metadata if device == self.metadata.packing.device else self.metadata.to(device)

    def _backend(self, key: Tensor) -> Backend:
        if (device := key.device) not in self._backends:
            metadata = self._metadata_on(device)
            is_causal = metadata.ahead is None
            self._backends[device] = (
                TritonBackend(metadata) if self.triton and is_causal else SdpaBackend(metadata, key)
            )
        return self._backends[device]


@dataclass(frozen=True)
class KVCache:
    """One model's keys and values for a batch of sequences, from which its passes are made."""

    pool: KVPool
    context: Context
    triton: bool = False

    def chain(self, packing: Packing, last: Tensor | None = None) -> Attention:
        return Attention(AttentionMetadata(packing, self.context, last=last), self.pool, self.triton)

    def tree(
        self,
        visible: Tensor,  # [batch, nodes, tentative entries]
        depths: Tensor,  # [batch, tentative entries]
        packing: Packing | None = None,
    ) -> Attention:
        packing = packing or Packing([visible.shape[1]] * len(visible), visible.device)
        return Attention(AttentionMetadata(packing, self.context, visible, depths), self.pool, self.triton)

    def commit(self, path: Tensor) -> None:
        """Move the tentative entries on `path` [batch, n] to the front, where they continue the committed ones."""
        places = torch.arange(path.shape[1], device=path.device)
        self.pool.copy(self.context.entries(path).flatten(), self.context.entries(places).flatten())

    def at(self, context: Context) -> "KVCache":
        return replace(self, context=context)


def configured_window(module: Any) -> int | None:
    """The window of the families that leave it to their mask, instead of passing it on."""
    config = getattr(module, "config", None)
    if layer_types := getattr(config, "layer_types", None):
        return module.config.sliding_window if layer_types[module.layer_idx] == "sliding_attention" else None
    return getattr(config, "sliding_window", None)


def _configured_chunk(module: Any) -> int | None:
    layer_types = getattr(getattr(module, "config", None), "layer_types", None)
    chunked = (
        layer_types and "chunked_attention" in layer_types and layer_types[module.layer_idx] == "chunked_attention"
    )
    return module.config.attention_chunk_size if chunked else None


def take_over_query_scaling(model: Any) -> None:
    """Llama 4 scales its queries by their place in the row, which in a packed row is not their position."""
    for module in filter(_scales_queries, model.modules()):
        module.attn_temperature_tuning = False


def _scales_queries(module: Any) -> bool:
    return hasattr(module, "attn_temperature_tuning") and module.config.attn_temperature_tuning and not module.use_rope


def _registered(
    module: Any, query: Tensor, key: Tensor, value: Tensor, *_mask: Any, attention: Attention, **given: Any
) -> tuple[Tensor, None]:
    if _scales_queries(module):
        stretches = (attention.positions.to(query.device) + 1) // int(module.floor_scale)
        query = (query * (1 + module.attn_scale * stretches.log1p())[:, None]).to(query.dtype)
    window = given["sliding_window"] if "sliding_window" in given else configured_window(module)
    scale, softcap, sinks = given.get("scaling"), given.get("softcap"), given.get("s_aux")
    options = AttentionOptions(window, scale, softcap, sinks, _configured_chunk(module))
    return attention(attention.name(module), query, key, value, options).contiguous(), None


AttentionInterface.register(IMPLEMENTATION, _registered)
