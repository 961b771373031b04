"""What a round would cost in a serving engine on a given GPU, from the shapes of the target and the drafter.

A pass reads its weights and its sequences' keys, does its arithmetic, and launches each layer's kernels. The three
times are added. docs/metrics.md says which published rates the constants were fitted to.
"""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from draftsmith.errors import DraftsmithError
from draftsmith.formats.folder import DrafterFolder
from draftsmith.heads import HEADS
from draftsmith.heads.base import Drafter, Head
from draftsmith.heads.methods.draft_model import DraftModel
from draftsmith.models.footprint import kv_bytes, state_bytes
from draftsmith.models.hardware import GPUS, Gpu
from draftsmith.models.loading.in_memory import LoadedModel
from draftsmith.models.loading.target import load_target
from draftsmith.models.model import CausalLM
from draftsmith.models.sizes import Sizes
from draftsmith.options.loading import Loading

_BANDWIDTH_SHARE, _FLOPS_SHARE = 0.9, 0.6  # of the data sheet's
_LAYER_SECONDS = 50e-6
_ALL_REDUCE_SECONDS = 10e-6  # a guess. A layer that is split over several cards has two
_WEIGHTS_SHARE = 0.8  # of the cards' memory, that the target may fill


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

    @classmethod
    def of_model(cls, lm: CausalLM) -> Self:
        config, sizes = lm.config, Sizes.of(lm)
        work = cls._of_weights(lm.layers.parameters() if lm.layers else lm.backbone.parameters(), lm)
        cached, layers = kv_bytes(lm), config.num_hidden_layers
        if rank := getattr(config, "kv_lora_rank", None):  # engines cache only the latent vector
            cached *= (rank + config.qk_rope_head_dim) / (sizes.heads * (config.qk_head_dim + config.v_head_dim))
        quantization = getattr(lm.model.config, "quantization_config", None) or {}
        return replace(
            work,
            layers=layers,
            dense=work.dense + lm.vocab_size * lm.width,
            kv_bytes=cached,
            attention_flops=kv_bytes(lm) * sizes.heads / sizes.kv_heads,  # 2 FLOPs for each number of 2 bytes
            state_bytes=state_bytes(lm),
            weight_bytes=_bits(dict(quantization)) / 8,
        )

    @classmethod
    def of_head(cls, head: Head, lm: CausalLM) -> Self:
        tables = {part.weight for part in head.modules() if isinstance(part, torch.nn.Embedding)}
        work = cls._of_weights((weight for weight in head.parameters() if weight not in tables), lm)
        cached = 2 * sum(plane.heads * plane.size for pair in head.kv_shapes.values() for plane in pair)
        groups = Sizes.of(lm).heads / Sizes.of(lm).kv_heads
        return replace(work, layers=len(head.kv_shapes), kv_bytes=cached, attention_flops=cached * groups)

    @classmethod
    def _of_weights(cls, weights: Iterable[Tensor], lm: CausalLM) -> Self:
        """transformers stacks a mixture's experts in three dimensions. A convolution has a middle one of 1."""
        chosen, weights = getattr(lm.config, "num_experts_per_tok", None), list(weights)
        stacks = [each for each in weights if chosen and each.ndim == 3 and each.shape[1] > 1]
        experts, visited = sum(map(Tensor.numel, stacks)), chosen / len(stacks[0]) if chosen and stacks else 0.0
        return cls(0, sum(map(Tensor.numel, weights)) - experts, 0, 0, experts, visited)


def _bits(quantization: dict[str, object]) -> int:
    """Of a weight, as the checkpoint stores it. Quantizers say so in many ways."""
    four = re.search(r"(mx|nv)fp4|bits': 4|load_in_4bit': true", str(quantization).lower())
    return 4 if four else 8 if quantization else 16


@dataclass(frozen=True)
class Machine:
    """The cards that one copy of the target is split over."""

    gpu: Gpu
    count: int | None = None  # by default as many as the weights need

    @classmethod
    def parse(cls, text: str) -> Self:
        """From `h100`, `4xh100`, or bytes and FLOPs a second, as in `3.35e12,989e12`."""
        if (match := re.fullmatch(r"(?:([1-9]\d{0,2}) *[x×] *)?(.+)", text.strip().lower())) and match[2] in GPUS:
            return cls(GPUS[match[2]], int(match[1]) if match[1] else None)
        try:
            bandwidth, flops = map(float, text.split(","))
        except ValueError:
            bandwidth = flops = 0
        if not (1e9 <= bandwidth < math.inf and 1e9 <= flops < math.inf):
            raise DraftsmithError(
                f"There is no hardware {text!r}. Give one of {', '.join(GPUS)}, several as in 4xh100, or bytes and "
                "FLOPs a second as in 3.35e12,989e12."
            )
        return cls(Gpu(f"{bandwidth / 1e9:,.0f} GB/s and {flops / 1e12:,g} TFLOP/s", math.inf, bandwidth, flops), 1)

    @property
    def name(self) -> str:
        return f"{self.count} × {self.gpu.name}" if (self.count or 1) > 1 else self.gpu.name

    def holding(self, target: Work) -> Self:
        needed = (target.dense + target.experts) * target.weight_bytes / (_WEIGHTS_SHARE * self.gpu.memory)
        return replace(self, count=self.count or 2 ** math.ceil(math.log2(max(1, needed))))

    def seconds(self, work: Work, sequences: int, tokens: int, context: float) -> float:
        """Of a pass over `tokens` of each sequence. Tokens choose their experts independently."""
        gpus, total = self.count or 1, sequences * tokens
        weights = work.dense + work.experts * (1 - (1 - work.visited) ** total)
        read = weights * work.weight_bytes + sequences * (context * work.kv_bytes + (1 + tokens) * work.state_bytes)
        flops = total * (2 * (work.dense + work.experts * work.visited) + context * work.attention_flops)
        busy = read / (_BANDWIDTH_SHARE * self.gpu.bandwidth) + flops / (_FLOPS_SHARE * self.gpu.flops)
        return busy / gpus + work.layers * (_LAYER_SECONDS + 2 * _ALL_REDUCE_SECONDS * (gpus > 1))


@dataclass(frozen=True)
class Roofline:
    target: Work
    drafter: Work
    block_size: int = 0  # of a drafter that makes its whole draft in one pass

    @classmethod
    def of(cls, folder: DrafterFolder, source: str | LoadedModel, trust_remote_code: bool = False) -> Self:
        """It reads configs, and no weight of the target."""
        loading = Loading(dtype="bfloat16", trust_remote_code=trust_remote_code).shapes_only()
        target = load_target(source, loading)
        if not (kind := HEADS.get(folder.method)):
            return cls(
                Work.of_model(target.lm), Work.of_model(load_target(str(folder.path or folder.name), loading).lm)
            )
        options, size = kind.Options.parse(folder.options, f"options in {folder.name}"), folder.draft_vocab_size()
        with torch.device("meta"):
            head = kind(target, options, torch.arange(size or target.lm.vocab_size))
        return cls.of_loaded(head, target.lm)

    @classmethod
    def of_loaded(cls, drafter: Drafter, lm: CausalLM) -> Self:
        if isinstance(drafter, DraftModel):
            return cls(Work.of_model(lm), Work.of_model(drafter.lm))
        assert isinstance(drafter, Head)
        return cls(Work.of_model(lm), Work.of_head(drafter, lm), drafter.block_size)

    def costs(self, machine: Machine, sequences: int, context: float, longest: int) -> dict[str, Any]:
        """Under the keys of measured ones, in plain steps."""
        passes = [machine.seconds(self.target, sequences, tokens, context) for tokens in range(1, longest + 2)]
        step = machine.seconds(self.drafter, sequences, self.block_size or 1, context) / passes[0]
        return {
            "plain_step_seconds": passes[0],
            "verify": [seconds / passes[0] for seconds in passes],
            "first_draft_step": step,
            "further_draft_step": 0.0 if self.block_size else step,
        }
