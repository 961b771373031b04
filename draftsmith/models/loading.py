"""Loading models and tokenizers from a folder or the Hub."""

import json
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch
from pydantic import PositiveInt, field_validator

from draftsmith.errors import DraftsmithError
from draftsmith.models.adapters import merge_adapter
from draftsmith.models.checkpoint import fetching, lineage, load_config, load_tokenizer
from draftsmith.models.contrast import Contrast
from draftsmith.models.identity import Identity, digest, files_digest, tokenizer_digest
from draftsmith.models.linears import fits_fp16
from draftsmith.models.model import CausalLM
from draftsmith.models.multimodal import auto_class, drop_towers, skeleton, text_only_class
from draftsmith.models.parallel import ShardedLM, check_split, load_split
from draftsmith.models.support import adopt, check_architecture, speed_up
from draftsmith.schema import Schema

_DTYPE_NAMES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}
_PLACEMENTS = {None, "auto", "balanced", "balanced_low_0", "sequential", "disk"}  # in a device map, but not devices


class Loading(Schema):
    """Where the target runs, in what precision, and how."""

    device: str = "auto"
    dtype: Literal["auto", "float32", "float16", "bfloat16", "fp32", "fp16", "bf16"] = "auto"
    device_map: str | dict[str, int | str] | None = None
    tensor_parallel_size: PositiveInt = 1  # the ranks that share one copy of the target
    quantization: dict[str, Any] | None = None
    trust_remote_code: bool = False
    execution: Literal["auto", "eager", "graph"] = "auto"  # of the decoder's rounds; auto captures them on CUDA

    @field_validator("device")
    @classmethod
    def _holds_weights(cls, device: str) -> str:
        if device == "meta":
            raise ValueError("meta holds no weights. Try auto or cpu")
        return device

    @field_validator("quantization", mode="before")
    @classmethod
    def _from_a_flag(cls, settings: Any) -> Any:
        return json.loads(settings) if isinstance(settings, str) else settings

    def shapes_only(self) -> "Loading":
        """Loads the whole architecture in one process without fetching a weight, for planning."""
        dtype = dtype_name(self.torch_dtype())
        return self.model_copy(update={"device": "meta", "dtype": dtype, "tensor_parallel_size": 1})

    def torch_device(self) -> torch.device:
        if self.device == "auto":
            found = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
            return torch.device(found)
        return _available(self.device)

    def torch_dtype(self) -> torch.dtype:
        if self.dtype != "auto":
            return getattr(torch, _DTYPE_NAMES.get(self.dtype, self.dtype))
        kind = self.torch_device().type
        if kind == "cpu":
            return torch.float32  # most CPUs emulate 16-bit arithmetic, several times slower
        return torch.bfloat16 if kind == "cuda" and torch.cuda.is_bf16_supported(False) else torch.float16


def _available(device: str) -> torch.device:
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise DraftsmithError(f"The device {device!r} is not available here. Try auto or cpu.") from error


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


@dataclass(frozen=True)
class Target:
    """The model to speed up, frozen and ready to decode."""

    lm: CausalLM
    tokenizer: Any
    identity: Identity
    eos_ids: frozenset[int]
    loading: Loading
    contrast: Contrast | None = None

    @property
    def ranks(self) -> int:
        """Over which it is tensor-parallel."""
        return self.loading.tensor_parallel_size

    @property
    def context_length(self) -> int | None:
        limits = [self.lm.context_length, self.contrast.amateur.context_length if self.contrast else None]
        return min(filter(None, limits), default=None)

    @property
    def generation_config(self) -> Any:
        return self.lm.model.generation_config


def load_target(name: str, loading: Loading | None = None, adapter: Path | None = None, replicas: int = 1) -> Target:
    """Load a model or a peft adapter by id or folder. `adapter` is merged in, but left out of the identity.

    A tensor-parallel one is loaded by all the ranks together, as `replicas` copies.
    """
    loading = loading or Loading()
    tokenizer, ranks = load_tokenizer(name, loading.trust_remote_code), loading.tensor_parallel_size
    checkpoints = lineage(name)
    if ranks > 1 and (adapter or len(checkpoints) > 1 or loading.device_map or loading.quantization):
        raise DraftsmithError(
            "A tensor-parallel target cannot have an adapter, a device map or quantization. Run it in one process."
        )
    model = load_model(name, loading, replicas, towers=False)
    # Merging adds bits that a 16-bit checkpoint would not hold. Rounding them keeps the target as fast as it was.
    rounded = adapter is not None and all(fits_fp16(weight.detach().float()) for weight in model.parameters())
    if adapter is not None:
        model = merge_adapter(model, adapter)
    lm = adopt(name, model.requires_grad_(False), partial(ShardedLM, ranks=ranks) if ranks > 1 else CausalLM)
    if not loading.device_map and ranks == 1:
        speed_up(lm, "fp16" if rounded else "exact")

    folders = [each.folder for each in checkpoints]
    weights = None if lm.device.type == "meta" else files_digest(folders)  # a plan reads no weight
    local = Path(name).is_dir()
    identity = Identity(
        id=str(Path(name).resolve()) if local else checkpoints[-1].name,
        revision=None if local else folders[-1].name,
        fingerprint=digest(weights, tokenizer_digest(tokenizer)),
        tokenizer=tokenizer_digest(tokenizer),
        hidden_size=lm.width,
        num_layers=len(lm.layers) or lm.config.num_hidden_layers,
        vocab_size=lm.vocab_size,
    )
    return Target(lm, tokenizer, identity, _eos_ids(model.generation_config.eos_token_id, tokenizer), loading)


def _eos_ids(configured: int | list[int] | None, tokenizer: Any) -> frozenset[int]:
    """A chat model's config may name only the end of a document, so its tokenizer's counts too, as in vLLM."""
    ids = {configured} if isinstance(configured, int) else set(configured or ())
    if tokenizer.eos_token_id is not None and (configured is None or tokenizer.chat_template):
        ids.add(tokenizer.eos_token_id)
    return frozenset(ids)


def load_model(name: str, loading: Loading, replicas: int = 1, towers: bool = True) -> Any:
    """The stock model, with the adapter merged in if `name` is one. Only one with its `towers` can be saved again."""
    (base, *adapters), trusted = lineage(name), loading.trust_remote_code
    config = load_config(name, trusted)
    check_architecture(name, config)
    device = loading.torch_device()
    places = loading.device_map.values() if isinstance(loading.device_map, dict) else [loading.device_map]
    for place in set(places) - _PLACEMENTS if device.type != "meta" else ():
        _available(f"cuda:{place}" if isinstance(place, int) else str(place))
    with fetching(base.name):
        if device.type == "meta":
            model = skeleton(config, loading.torch_dtype(), trusted)
            return model if towers else drop_towers(model)
        load = partial(
            (auto_class(config) if towers else text_only_class(config, trusted)).from_pretrained,
            base.name,
            revision=base.revision,
            dtype=loading.torch_dtype(),
            output_loading_info=True,
            trust_remote_code=trusted,
            **_quantization(loading),
        )
        if (ranks := loading.tensor_parallel_size) > 1:
            check_split(name, config, ranks, replicas)
            model, report = load_split(load, device.type, ranks, replicas)
        else:
            model, report = load(device_map=loading.device_map or (None if device.type == "cpu" else device))
    if missing := sorted(report["missing_keys"]):
        raise DraftsmithError(
            f"{name} lacks {len(missing)} of a causal language model's weights, such as {missing[0]}. "
            "Choose a complete checkpoint."
        )
    if any(weight.is_meta for weight in model.parameters()):
        raise DraftsmithError(
            f"The device map offloads part of {name}, which must stay on its devices. Add devices, or quantize it."
        )
    for adapter in adapters:
        model = merge_adapter(model, adapter.folder)
    return model


def _quantization(loading: Loading) -> dict[str, Any]:
    if not loading.quantization:
        return {}
    from transformers.quantizers import AutoQuantizationConfig

    try:
        return {"quantization_config": AutoQuantizationConfig.from_dict(dict(loading.quantization))}
    except (TypeError, ValueError) as error:
        raise DraftsmithError(f"Invalid quantization settings: {error}") from error
