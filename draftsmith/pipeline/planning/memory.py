"""The memory that each phase of a run takes on one device, worked out from shapes.

Activations are what autograd keeps of the uncompiled step. A compiled one keeps less.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from torch import Tensor, nn

from draftsmith.decode.batching.memory import SHARE_OF_A_GPU, SHARE_OF_MAIN_MEMORY
from draftsmith.decode.engine import CPU_PREFILL_TOKENS, DEVICE_PREFILL_TOKENS
from draftsmith.heads.base import Head
from draftsmith.heads.parts.layers import MLP, ResidualBlock, SelfAttention
from draftsmith.models.anatomy import is_sharded, normalises_queries, shards_kv_cache
from draftsmith.models.footprint import Work, kv_bytes, state_bytes, transient_bytes
from draftsmith.models.hardware import Hardware
from draftsmith.models.loading.quantization import quantization_of, quantizes_only_matrices, resident_bits
from draftsmith.models.model import CausalLM
from draftsmith.models.sizes import Sizes
from draftsmith.pipeline.planning.shapes import PROMPT_TOKENS, depths, feature_bytes, longest_example, uses
from draftsmith.pipeline.teachers import TeacherServer
from draftsmith.train.priming import priming_bytes
from draftsmith.train.recipe import Recipe
from draftsmith.train.trainee import Trainee

Parts = dict[str, float]  # bytes

POOL = "KV pool"
_USABLE = 0.94  # of a device. The rest goes to the driver, NCCL's buffers and fragmentation
_FP32 = 4
_SCALE_BITS = 0.5  # of a quantized weight: one fp32 scale for 64 of them


def count(weights: Iterable[Tensor]) -> int:
    return sum(weight.numel() for weight in weights)


@dataclass(frozen=True)
class Footprint:
    """`trainee` may lie on the meta device, and only gives shapes. The settings are those of `recipe`."""

    recipe: Recipe
    trainee: Trainee
    hardware: Hardware

    def phases(self) -> dict[str, Parts]:
        primed = priming_bytes(self.trainee.drafter, self.row)
        priming = {"priming": self.priming()} if primed else {}
        return {**({} if self.is_served else {"writing": self.writing()}), **priming, "training": self.training()}

    def needed(self) -> float:
        """The least memory that a device must have. The KV pool makes do with less, down to one sequence."""
        phases, least = self.phases(), 0.0
        if "writing" in phases:
            least = self.target + longest_example(self.recipe, self._lm) * self.kv_bytes / self._pool_share
            phases["writing"][POOL] = 0
        return max(least, *(sum(parts.values()) / _USABLE for parts in phases.values()))

    def fits(self) -> bool:
        return self.needed() <= self.hardware.memory

    def writing(self) -> Parts:
        data, lm = self.recipe.data, self._lm
        longest = longest_example(self.recipe, lm)
        tokens = data.batch_size * (longest if data.sources else min(longest, PROMPT_TOKENS + data.max_new_tokens))
        logits = 3 * _FP32 * data.batch_size * lm.vocab_size  # with sampling's probabilities and their order
        prefill = DEVICE_PREFILL_TOKENS if self._on_gpu else CPU_PREFILL_TOKENS
        return {
            "target": self.target,
            **({"recurrent states": self.states} if self.states else {}),
            POOL: max(longest, min(tokens, self.pool_tokens)) * self.kv_bytes,
            "activations": self._target_pass(min(tokens, prefill)) + logits,
        }

    def priming(self) -> Parts:
        drafter = self.trainee.drafter
        return {
            "target": self.target,
            "drafter": sum(weight.nbytes for weight in drafter.parameters()),
            "statistics": priming_bytes(drafter, self.row),
            "activations": self._target_pass(self.row),
        }

    def training(self) -> Parts:
        """The target's pass has ended before the drafter's begins, and the optimiser runs after both."""
        features = self.row * feature_bytes(self.trainee)
        passes = self._activations() + max(self._logits(), self._backward())
        return {
            "target": self.target,
            "drafter and optimiser": self._drafter(),
            "activations": features + max(self._target_pass(self.row), passes),
        }

    @property
    def is_served(self) -> bool:
        """Whether servers run the target, so that these devices hold only its outer layers."""
        return bool(self.recipe.teacher.endpoints)

    @cached_property
    def server(self) -> TeacherServer | None:
        """One of those servers, if the kind of GPU is known. They are taken to have the trainer's kind."""
        return TeacherServer.on(self.hardware.gpu, self._lm) if self.is_served and self.hardware.gpu else None

    @property
    def servers_per_replica(self) -> float:
        return len(self.recipe.teacher.endpoints) / self.replicas

    @property
    def shards(self) -> int:
        """The devices that hold one copy of the target."""
        loading = self.recipe.loading
        return self.hardware.devices if loading.device_map else loading.tensor_parallel_size

    @property
    def ranks(self) -> int:
        return 1 if self.recipe.loading.device_map else self.hardware.devices

    @property
    def replicas(self) -> int:
        return self.hardware.devices // self.shards

    @property
    def row(self) -> int:
        """The tokens of the largest pass in training."""
        train, longest = self.recipe.train, longest_example(self.recipe, self._lm)
        row = max(train.micro_batch_tokens, longest)
        return row if self._on_gpu else min(row, train.batch_tokens // self.ranks + longest)

    @property
    def quantization(self) -> dict[str, Any]:
        return quantization_of(self._lm.model.config, self.recipe.loading)

    @property
    def resident_bits(self) -> int | None:
        """The bits of the target's quantized weights, if they stay so on this hardware."""
        return resident_bits(self.quantization, self.hardware.gpu.capability if self.hardware.gpu else (0, 0))

    @cached_property
    def layer_bytes(self) -> float:
        """The memory that all of the target's layers take."""
        return sum(self._layer_weights.values())

    @cached_property
    def work(self) -> Work:
        """The target's pass, with its weights as they lie in memory."""
        work, weights = Work.of_model(self._lm), count(self._lm.layers.parameters())
        return replace(work, weight_bytes=self.layer_bytes / weights) if weights else work

    @cached_property
    def target(self) -> float:
        """The embedding and the output layer are neither split nor quantized."""
        lm = self._lm
        outer = count(lm.parameters()) - count(lm.layers.parameters())
        split = sum(size for name, size in self._layer_weights.items() if self._is_split(name))
        return outer * lm.dtype.itemsize + (0 if self.is_served else self.layer_bytes - split + split / self.shards)

    @cached_property
    def kv_bytes(self) -> float:
        is_split = self.recipe.loading.device_map or shards_kv_cache(self._lm)
        return kv_bytes(self._lm) / (self.shards if is_split else 1)

    @cached_property
    def _layer_weights(self) -> dict[str, float]:
        """The bytes of each weight in the layers. A CPU keeps a prepacked copy in half precision beside each."""
        lm, sizes = self._lm, {}
        bits, whole = self.resident_bits, lm.dtype.itemsize + (0 if self._on_gpu else 2)
        linear_only = quantizes_only_matrices(self.quantization)
        for name, weight in lm.layers.named_parameters("layers"):
            quantized = bits and not (linear_only and weight.ndim != 2)
            sizes[name] = weight.numel() * ((bits + _SCALE_BITS) / 8 if bits and quantized else whole)
        return sizes

    def _is_split(self, name: str) -> bool:
        return bool(self.recipe.loading.device_map) or is_sharded(self._lm, name)

    @property
    def states(self) -> float:
        """The recurrent states of a hybrid target while it writes. They are not split between devices."""
        return (self.recipe.data.batch_size + 1) * state_bytes(self._lm)

    @property
    def pool_tokens(self) -> int:
        """The most tokens that the engine would make room for."""
        return int(self._room(self.target + self.states) / self.kv_bytes)

    def sequences(self, context: int) -> int:
        """How many of this length can be written at once, for each replica."""
        if self.server:
            return int(self.server.sequences(context, feature_bytes(self.trainee)) * self.servers_per_replica)
        return int(self._room(self.target) / (context * self.kv_bytes + state_bytes(self._lm)))

    def _room(self, taken: float) -> float:
        return self._pool_share * max(0, self.hardware.memory - taken)

    @property
    def _lm(self) -> CausalLM:
        return self.trainee.target.lm

    @property
    def _on_gpu(self) -> bool:
        return self.hardware.gpu is not None

    @property
    def _pool_share(self) -> float:
        return SHARE_OF_A_GPU if self._on_gpu else SHARE_OF_MAIN_MEMORY

    @property
    def _compute(self) -> int:
        """The bytes of a number that goes into a matrix product in training."""
        return 2 if self.recipe.train.in_bfloat16(by_default=self._on_gpu) else _FP32

    def _target_pass(self, tokens: int) -> float:
        """A layer is widest in its MLP, beside the stream and its norm. The taps are copied as they are joined."""
        sizes = Sizes.of(self._lm)
        layer = 4 * sizes.width + 3 * sizes.intermediate / self.recipe.loading.tensor_parallel_size
        widest = max(layer * self._lm.dtype.itemsize, transient_bytes(self._lm))
        return tokens * (widest * (not self.is_served) + 2 * feature_bytes(self.trainee))

    def _drafter(self) -> float:
        trainee, train = self.trainee, self.recipe.train
        trained, weights = count(trainee.trained().values()), list(trainee.drafter.parameters())
        held = count(weight for weight in weights if weight.itemsize == _FP32)  # frozen experts may not be
        muon = sum(count(group["params"]) for group in trainee.parameter_groups() if group["muon"])
        # Each weight has a gradient, and Muon's momentum or Adam's two moments.
        state = sum(weight.nbytes for weight in weights) + _FP32 * (3 * trained - muon)
        casts = self._compute * held * (self._compute < _FP32)  # autocast keeps one of each weight
        if self.ranks == 1:
            return state + casts
        if train.sharding != "fsdp2":
            return state + casts + _FP32 * trained * (self._passes > 1)  # DDP's buckets, while gradients accumulate
        # A language model's layers are gathered two at a time. All else is whole, with its gradient, during a pass.
        layers = [count(layer.parameters()) for model in trainee.language_models() for layer in model.layers]
        whole = count(trainee.parameters()) - sum(layers) + 2 * max(layers, default=0)
        return state / self.ranks + casts + 2 * _FP32 * whole

    @property
    def _passes(self) -> float:
        return self.recipe.train.batch_tokens / self.ranks / self.row

    def _activations(self) -> float:
        """What the forward pass keeps, with the states that it returns and their gradient."""
        drafter, checkpointed = self.trainee.drafter, self.recipe.train.gradient_checkpointing
        per_token = 2 * _FP32 * self._lm.width * depths(drafter) * drafter.anchor_share
        for model in self.trainee.language_models():
            layer, layers = _stock_layer(model, self._compute), len(model.layers)
            per_token += layer + layers * _FP32 * model.width if checkpointed else layers * layer
        if isinstance(drafter, Head):
            parts = ((name, part) for name, part in drafter.named_modules() if "output" not in name)
            per_token += sum(uses(drafter, name) * _kept(part, self._compute) for name, part in parts)
            per_token += len(drafter.kv_shapes) * self._keys()
        return self.row * per_token

    def _keys(self) -> float:
        """Each call of a head's attention keeps the row's keys and values and the drafts', for every query head."""
        drafter = self.trainee.drafter
        if not (sizes := getattr(drafter, "sizes", None)):
            return 0
        own = [drafter.block_size] if drafter.block_size else range(depths(drafter))
        return 2 * self._compute * sizes.heads * sizes.head_size * sum(1 + drafter.anchor_share * keys for keys in own)

    def _logits(self) -> float:
        """A chunk holds the teacher's logits, log p and p, and the student's logits and log q with their gradients."""
        drafter, train = self.trainee.drafter, self.recipe.train
        draft = len(drafter.vocabulary)
        teacher = draft if self.trainee.narrows_teacher else self._lm.vocab_size
        chunk = _FP32 * min(train.chunk_tokens, self.row) * (teacher + draft * (2 + 4 * drafter.anchor_share))
        # A trained output layer has the sum of the chunks' gradients, and the newest one.
        return chunk + 2 * _FP32 * count(weight for weight in drafter.output_parameters() if weight.requires_grad)

    def _backward(self) -> float:
        """The gradients inside one MLP, which exist before anything is freed."""
        drafter = self.trainee.drafter
        tokens = self.row * drafter.anchor_share * max(1, drafter.block_size)
        widths = [part.up_proj.out_features for part in drafter.modules() if isinstance(part, MLP)]
        return tokens * 3 * self._compute * max(widths, default=0)


def _kept(part: nn.Module, compute: int) -> int:
    """The bytes that a head's module keeps of one position, beside what its children keep."""
    if isinstance(part, nn.Linear):
        return compute * part.in_features
    if isinstance(part, nn.RMSNorm):
        return _FP32 * part.normalized_shape[0]
    if isinstance(part, MLP):
        return 3 * compute * part.up_proj.out_features  # the gate, its activation, and what that multiplies
    if isinstance(part, ResidualBlock):
        return compute * part.linear.out_features
    if isinstance(part, SelfAttention):
        queries, keys = part.q_proj.out_features, part.k_proj.out_features
        return compute * queries + _FP32 * (queries + keys) * isinstance(part.q_norm, nn.RMSNorm)
    return 0


def _stock_layer(lm: CausalLM, compute: int) -> int:
    """The bytes that a transformers layer keeps of one position. Its norms keep their input and its normalised form."""
    sizes = Sizes.of(lm)
    queries, keys = sizes.heads * sizes.head_size, sizes.kv_heads * sizes.head_size
    normed = 2 * sizes.width + (queries + keys) * normalises_queries(lm)
    return 2 * _FP32 * normed + compute * (5 * sizes.width + 2 * queries + 2 * keys + 4 * sizes.intermediate)
