"""How long a pass takes on a given GPU, from its data sheet and the model's shapes. Plans and predictions both use it.

A pass reads its weights and its sequences' keys, does its arithmetic, and launches each layer's kernels. The three
times are added. `benchmarks/roofline.py` has the published rates that the constants were fitted to.
"""

import math
import re
from dataclasses import dataclass, replace
from typing import Any, Self

import torch

from draftsmith.errors import DraftsmithError
from draftsmith.formats.folder import DrafterFolder
from draftsmith.heads import HEADS
from draftsmith.heads.base import Drafter, Head
from draftsmith.heads.methods.draft_model import DraftModel
from draftsmith.models.footprint import Work
from draftsmith.models.hardware import GPUS, Gpu
from draftsmith.models.loading.in_memory import LoadedModel
from draftsmith.models.loading.outer_layers import load_outer_layers
from draftsmith.models.loading.target import load_target
from draftsmith.models.model import CausalLM
from draftsmith.options.loading import Loading

_BANDWIDTH_SHARE, _FLOPS_SHARE = 0.9, 0.6  # of the data sheet's
_LAYER_SECONDS = 50e-6
_ALL_REDUCE_SECONDS = 10e-6  # a guess. A layer that is split over several GPUs has two
_WEIGHTS_SHARE = 0.8  # of the GPUs' memory, which the target may fill


@dataclass(frozen=True)
class Machine:
    """The GPUs that one copy of the target is split over."""

    gpu: Gpu
    count: int | None = None  # by default as many as the weights need

    @classmethod
    def parse(cls, text: str) -> Self:
        """Read `h100`, `4xh100`, or bytes and FLOPs a second, as in `3.35e12,989e12`."""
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
        needed = target.weights_read() / (_WEIGHTS_SHARE * self.gpu.memory)
        return replace(self, count=self.count or 2 ** math.ceil(math.log2(max(1, needed))))

    def seconds(self, work: Work, sequences: int, tokens: int, context: float) -> float:
        """Return the time of a pass over `tokens` of each sequence, each of which attends to `context` keys."""
        gpus, total = self.count or 1, sequences * tokens
        read = work.weights_read(total) + sequences * (context * work.kv_bytes + (1 + tokens) * work.state_bytes)
        flops = work.flops(total, context)
        busy = read / (_BANDWIDTH_SHARE * self.gpu.bandwidth) + flops / (_FLOPS_SHARE * self.gpu.flops)
        return busy / gpus + work.layers * (_LAYER_SECONDS + 2 * _ALL_REDUCE_SECONDS * (gpus > 1))


@dataclass(frozen=True)
class Roofline:
    target: Work
    drafter: Work
    block_size: int = 0  # of a drafter that makes its whole draft in one pass
    window: int | None = None  # The drafter attends to no more of the context.

    @classmethod
    def of(cls, folder: DrafterFolder, source: str | LoadedModel, trust_remote_code: bool = False) -> Self:
        """It reads configs, and no weight of the target."""
        loading = Loading(dtype="bfloat16", trust_remote_code=trust_remote_code).shapes_only()
        target = load_outer_layers(source, loading) if isinstance(source, str) else load_target(source, loading)
        if not (kind := HEADS.get(folder.method)):
            return cls(
                Work.in_engine(target.lm), Work.in_engine(load_target(str(folder.path or folder.name), loading).lm)
            )
        options, size = kind.Options.parse(folder.options, f"options in {folder.name}"), folder.draft_vocab_size()
        with torch.device("meta"):
            head = kind(target, options, torch.arange(size or target.lm.vocab_size))
        return cls.of_loaded(head, target.lm)

    @classmethod
    def of_loaded(cls, drafter: Drafter, lm: CausalLM) -> Self:
        if isinstance(drafter, DraftModel):
            return cls(Work.in_engine(lm), Work.in_engine(drafter.lm))
        assert isinstance(drafter, Head)
        return cls(Work.in_engine(lm), Work.of_head(drafter, drafter.kv_shapes, lm), drafter.block_size, drafter.window)

    def costs(self, machine: Machine, sequences: int, context: float, longest: int) -> dict[str, Any]:
        """Return the costs in plain steps, under the keys of measured ones."""
        passes = [machine.seconds(self.target, sequences, tokens, context) for tokens in range(1, longest + 2)]
        seen = min(context, self.window or context)
        step = machine.seconds(self.drafter, sequences, self.block_size or 1, seen) / passes[0]
        return {
            "plain_step_seconds": passes[0],
            "verify": [seconds / passes[0] for seconds in passes],
            "first_draft_step": step,
            "further_draft_step": 0.0 if self.block_size else step,
        }
