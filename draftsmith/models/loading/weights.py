"""Holds a loaded model to its checkpoint. transformers skips quantizers and tensors that it does not know.

What it then runs is another model, and no later check can tell, since all of them compare that model with itself.
"""

import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from transformers.core_model_loading import WeightRenaming
from transformers.modeling_utils import load_state_dict

from draftsmith.errors import DraftsmithError, UnsupportedModel, first_line
from draftsmith.models.loading.multimodal import backbone_name, beside_the_language_model
from draftsmith.models.loading.quantization import stored_quantization

_UNQUANTIZED = "Give the checkpoint that it was quantized from, or one that transformers loads, such as block-wise FP8."
# Buffers that older releases saved, and scales for quantizing the KV cache or the activations. None changes a weight.
_INERT = re.compile(
    r"(inv_freq|(cos|sin)_cached|masked_bias|causal_mask|(attn|attention)\.bias|position_ids|_extra_state"
    r"|\.(q|k|v|kv|prob|input|activation)_scale)$"
)
_OFFSET = re.compile(r"(\.bias|_zero_point)$")  # quantizers write these for every layer, as zeros where there is none
_SCALE = re.compile(r"\..*(scale|zero|qweight|packed|absmax|SCB)")
_LAYER = re.compile(r"layers\.(\d+)\.")
_MTP = re.compile(r"eh_proj|\b[eh]norm\b|shared_head|mtp|nextn")
# Towers, their projectors, and heads that predict something other than the next token.
_BESIDE = re.compile(
    r"vision|visual|image|video|audio|speech|talker|token2wav|code2wav|tower|projector|connector|resampler"
    r"|multi_?modal|\b(mm_\w+|(v|value|reward|medusa|multiple_choice)_heads?|score|classifier)\b"
)


def check_quantizer(name: str, config: Any) -> None:
    """Refuse, before its weights are fetched, a checkpoint in a format that transformers has no quantizer for."""
    if not (settings := stored_quantization(config)) or settings.get("load_in_4bit") or settings.get("load_in_8bit"):
        return
    from transformers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING

    if settings.get("quant_method") not in AUTO_QUANTIZATION_CONFIG_MAPPING:
        raise UnsupportedModel(
            f"{name} is quantized ({_described(settings)}), and transformers has no quantizer for that, so it would "
            f"drop the scales. {_UNQUANTIZED} If the weights are not quantized, remove quantization_config from "
            "its config.json."
        )


@contextmanager
def loading_weights(name: str, config: Any, asked: Mapping[str, Any] | None) -> Iterator[None]:
    """Around `from_pretrained` and its `fetching`, which explains what went wrong with the files.

    `asked` is the quantization to apply on loading.
    """
    check_quantizer(name, config)
    settings = stored_quantization(config) or asked
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except DraftsmithError as error:
        if settings and isinstance(error.__cause__, ImportError | ValueError):
            raise _quantizer_failed(name, settings, error.__cause__) from error
        raise
    except RuntimeError as error:
        if settings:
            raise _quantizer_failed(name, settings, error) from error
        raise DraftsmithError(
            f"The weights of {name} cannot be loaded: {first_line(error)}. Check that they are complete, and "
            "belong to its config.json. TRANSFORMERS_VERBOSITY=warning shows transformers' own report."
        ) from error


def _quantizer_failed(name: str, settings: Mapping[str, Any], cause: Exception) -> DraftsmithError:
    return UnsupportedModel(
        f"{name} cannot be loaded here with its quantization ({_described(settings)}): {first_line(cause)}. "
        "Give the quantizer what it needs, or run the model unquantized."
    )


def require_all_loaded(name: str, model: Any, report: Mapping[str, Any], folder: Path) -> None:
    """`report` is what `from_pretrained` says of the checkpoint in `folder`."""
    unused = _significant(in_language_model(model, report["unexpected_keys"]), model, folder)
    if scales := [key for key in unused if _SCALE.search(key)]:
        settings = stored_quantization(model.config)
        cause = f"its quantizer ({_described(settings)}) does not read" if settings else "transformers would drop"
        raise UnsupportedModel(
            f"{name} is quantized, and {cause} {len(scales):,} of its tensors, such as {scales[0]}. {_UNQUANTIZED}"
        )
    if mismatched := sorted(report["mismatched_keys"]):
        key, found, expected = mismatched[0]
        raise DraftsmithError(
            f"{len(mismatched):,} of the weights of {name} do not fit its config.json: {key} has the shape "
            f"{list(found)}, not {list(expected)}. Save the config that belongs to these weights."
        )
    if missing := sorted(report["missing_keys"]):
        raise DraftsmithError(
            f"{name} lacks {len(missing)} of a causal language model's weights, such as {missing[0]}. "
            "Choose a complete checkpoint."
        )
    if unused:
        raise DraftsmithError(
            f"{name} has {len(unused):,} weights that {type(model).__name__} would leave out, such as {unused[0]}. "
            "Save the config that belongs to these weights, merge any adapter among them, or remove them."
        )


def is_outside_the_language_model(key: str) -> bool:
    """Return whether a tensor's name suggests a tower, a projector, an MTP module or a value head."""
    return bool(_BESIDE.search(key) or _MTP.search(key))


def in_language_model(model: Any, keys: Collection[str]) -> list[str]:
    """All but those of a tower, a projector, an MTP module or a value head, and those that are inert."""
    backbone, output = backbone_name(model), model.get_output_embeddings()
    children = [child for child, _ in model.get_submodule(backbone).named_children()]
    parts = [name for name, part in model.named_modules() if part is output] + [f"{backbone}.{x}" for x in children]
    # A checkpoint may leave out the base model's prefix.
    prefixes = {f"{name}." for part in parts for name in (part, part.removeprefix(f"{model.base_model_prefix}."))}
    beside = {None, *beside_the_language_model(model)}  # a tower that is not held is None
    holders = [part for part in model.modules() if part not in beside]
    others = {name for holder in holders for name, part in holder._modules.items() if part in beside}

    def is_beside(key: str) -> bool:
        known = is_outside_the_language_model(key) or others.intersection(key.split("."))
        return bool(known) and not key.startswith(tuple(prefixes))

    return sorted(key for key in keys if not (is_beside(key) or _INERT.search(key)))


def _significant(keys: list[str], model: Any, folder: Path) -> list[str]:
    """DeepSeek's MTP modules are numbered as further layers, and each has tensors that no layer has."""
    layers = {key: int(layer[1]) for key in keys if (layer := _LAYER.search(key))}
    depth = model.config.get_text_config().num_hidden_layers if layers else 0
    mtp = {layer for key, layer in layers.items() if layer >= depth and _MTP.search(key)}
    keys = [key for key in keys if layers.get(key) not in mtp]
    zeros = _all_zero({key for key in keys if _OFFSET.search(key)}, model, folder)
    return [key for key in keys if key not in zeros]


def _all_zero(keys: set[str], model: Any, folder: Path) -> set[str]:
    """`keys` are as transformers has renamed them."""
    if not keys:
        return set()
    renamings = [conversion for conversion in model._weight_conversions if isinstance(conversion, WeightRenaming)]
    zeros = set()
    for key, tensor in _stored_offsets(folder):
        for renaming in renamings:
            key = renaming.rename_source_key(key)[0]
        if key in keys and not tensor.float().any():
            zeros.add(key)
    return zeros


def _stored_offsets(folder: Path) -> Iterator[tuple[str, torch.Tensor]]:
    if not any(folder.glob("model*.safetensors")):
        for file in folder.glob("pytorch_model*.bin"):
            yield from ((key, tensor) for key, tensor in load_state_dict(str(file)).items() if _OFFSET.search(key))
    for file in folder.glob("*.safetensors"):
        with safe_open(file, "pt") as tensors:
            yield from ((key, tensors.get_tensor(key)) for key in filter(_OFFSET.search, tensors.keys()))


def _described(settings: Mapping[str, Any]) -> str:
    names = [getattr(value, "value", value) for key in ("quant_method", "quant_algo") if (value := settings.get(key))]
    return " ".join(map(str, names)) or "by a method that its config does not name"
