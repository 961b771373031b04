"""The arithmetic and the memory that a token of a model takes, counted from shapes alone.

Plans, predicted speedups and the doctor's limits all use these counts.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from importlib.util import find_spec
from itertools import cycle
from typing import Any, Self

from torch import Tensor, nn

from draftsmith.models.attention.pool import KVShapes
from draftsmith.models.loading.quantization import stored_bits, stored_quantization
from draftsmith.models.model import CausalLM
from draftsmith.models.sizes import RECURRENT_TYPES, Sizes, layer_configs

# The attributes of a mixer that give the shape of its state: Gated DeltaNet's, Mamba-2's and KDA's.
_STATE_SIZES = (
    ("num_v_heads", "head_k_dim", "head_v_dim"),
    ("num_heads", "ssm_state_size", "head_dim"),
    ("num_heads", "head_dim", "head_dim"),
)


@dataclass(frozen=True)
class Work:
    """The shapes that the time of a model's pass depends on."""

    layers: int
    dense: float  # weights that every token is multiplied by, the output layer's included
    kv_bytes: float  # of one token
    attention_flops: float  # of one query and one key, in all layers
    experts: float = 0.0  # the weights of all routed experts
    visited: float = 0.0  # the share of those that one token visits
    state_bytes: float = 0.0  # of one sequence's recurrent layers
    weight_bytes: float = 2.0
    output: float = 0.0  # those of the dense weights that are a language model's output layer
    output_bytes: float = 2.0  # of one of those, which quantizers leave alone

    @classmethod
    def of_model(cls, lm: CausalLM) -> Self:
        """Count a language model as our decoder holds it, in its own dtype."""
        work = cls._of_weights(lm.layers.parameters() if lm.layers else lm.backbone.parameters(), lm)
        cached, output, itemsize = kv_bytes(lm), lm.vocab_size * lm.width, lm.dtype.itemsize
        return replace(
            work,
            layers=lm.config.num_hidden_layers,
            dense=work.dense + output,
            kv_bytes=cached,
            attention_flops=_attention_flops(cached / itemsize, lm),
            state_bytes=state_bytes(lm),
            weight_bytes=itemsize,
            output=output,
            output_bytes=itemsize,
        )

    @classmethod
    def in_engine(cls, lm: CausalLM) -> Self:
        """Count it as a serving engine holds it: quantized as it is stored, and caching only a latent vector."""
        work, config = cls.of_model(lm), lm.config
        if has_latent_attention(lm):
            expanded = Sizes.of(lm).heads * (config.qk_head_dim + config.v_head_dim)
            work = replace(work, kv_bytes=work.kv_bytes * (config.kv_lora_rank + config.qk_rope_head_dim) / expanded)
        settings = stored_quantization(lm.model.config)
        return replace(work, weight_bytes=stored_bits(settings) / 8) if settings else work

    @classmethod
    def of_head(cls, head: nn.Module, kv_shapes: KVShapes, lm: CausalLM) -> Self:
        """Count a head for the target `lm`, in the target's dtype. A table's rows are looked up, and not multiplied."""
        tables = {part.weight for part in head.modules() if isinstance(part, nn.Embedding)}
        work = cls._of_weights((weight for weight in head.parameters() if weight not in tables), lm)
        numbers, itemsize = cached_numbers(kv_shapes), lm.dtype.itemsize
        return replace(
            work,
            layers=len(kv_shapes),
            kv_bytes=numbers * itemsize,
            attention_flops=_attention_flops(numbers, lm),
            weight_bytes=itemsize,
        )

    @classmethod
    def _of_weights(cls, weights: Iterable[Tensor], lm: CausalLM) -> Self:
        """transformers stacks a mixture's experts in three dimensions. A convolution has a middle one of 1."""
        chosen, weights = getattr(lm.config, "num_experts_per_tok", None), list(weights)
        stacks = [weight for weight in weights if chosen and weight.ndim == 3 and weight.shape[1] > 1]
        experts, visited = sum(map(Tensor.numel, stacks)), chosen / len(stacks[0]) if chosen and stacks else 0.0
        return cls(0, sum(map(Tensor.numel, weights)) - experts, 0, 0, experts, visited)

    @property
    def active(self) -> float:
        """The weights that one token is multiplied by."""
        return self.dense + self.experts * self.visited

    def without_output(self) -> Self:
        return replace(self, dense=self.dense - self.output, output=0.0)

    def flops(self, tokens: int, context: float = 0) -> float:
        """Return the arithmetic of a pass over `tokens`, each of which attends to `context` keys."""
        return tokens * (2 * self.active + context * self.attention_flops)

    def weights_read(self, tokens: float = math.inf) -> float:
        """Return the bytes of the weights that `tokens` use, if they choose their experts independently."""
        layers = self.dense - self.output + self.experts * (1 - (1 - self.visited) ** tokens)
        return layers * self.weight_bytes + self.output * self.output_bytes


def has_latent_attention(lm: CausalLM) -> bool:
    return bool(getattr(lm.config, "kv_lora_rank", None))


def cached_numbers(shapes: KVShapes) -> int:
    """Return the numbers that one token adds to a KV cache of these shapes."""
    return sum(plane.heads * plane.size for pair in shapes.values() for plane in pair)


def _attention_flops(numbers: float, lm: CausalLM) -> float:
    """Each cached number takes 2 FLOPs for every query head that shares it."""
    sizes = Sizes.of(lm)
    return 2 * numbers * sizes.heads / sizes.kv_heads


def active_weights(lm: CausalLM) -> float:
    """Return the number of the layers' weights that one token is multiplied by."""
    return Work.of_model(lm).without_output().active


def kv_bytes(lm: CausalLM) -> int:
    """Return the KV cache of one token, in all layers. Latent attention has keys and values of sizes of their own."""
    config, first, numbers = lm.config, Sizes.of(lm), 0
    own = config.num_hidden_layers - (getattr(config, "num_kv_shared_layers", None) or 0)
    kinds = getattr(config, "layer_types", None) or ["full_attention"] * own
    for kind, layer in zip(kinds[:own], cycle(layer_configs(config))):
        if kind not in (*RECURRENT_TYPES, "mlp", "moe"):
            size = getattr(layer, "head_dim", None) or first.head_size
            key, value = (getattr(layer, name, None) or size for name in ("qk_head_dim", "v_head_dim"))
            numbers += (getattr(layer, "num_key_value_heads", None) or first.heads) * (key + value)
    return max(1, numbers) * lm.dtype.itemsize


def state_bytes(lm: CausalLM) -> int:
    """Return the state of one sequence in all recurrent layers: the convolutions' windows and the scans' states."""
    total = 0
    for part in lm.layers.modules():
        if isinstance(part, nn.Conv1d):
            total += part.in_channels * (part.kernel_size[0] - 1) * part.dilation[0] * lm.dtype.itemsize
        elif hasattr(part, "conv1d"):
            sizes = ([getattr(part, name, 0) for name in names] for names in _STATE_SIZES)
            total += 4 * next(filter(None, map(math.prod, sizes)), 0)
    return total


def transient_bytes(lm: CausalLM) -> int:
    """Return what one token of a long pass takes in the kinds of layer that need more than an MLP does."""
    config, needs = lm.config, [0]
    if config.model_type == "llama4_text":  # every expert runs on every token
        needs.append(config.num_local_experts * (2 * lm.width + 3 * config.intermediate_size) * lm.dtype.itemsize)
    part: Any
    for part in lm.layers.modules():
        # Without their kernels, scans hold several fp32 matrices of a chunk: KDA's for each channel of a key.
        if "DeltaAttention" in type(part).__name__ and not find_spec("fla"):
            needs.append(3 * 4 * 64 * part.num_heads * part.head_dim)
        elif hasattr(part, "ssm_state_size") and hasattr(part, "chunk_size") and not find_spec("mamba_ssm"):
            needs.append(10 * 4 * part.chunk_size * part.num_heads)
    return max(needs)
