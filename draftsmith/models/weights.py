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

from draftsmith.errors import DraftsmithError, first_line
from draftsmith.models.multimodal import backbone_name

_UNQUANTIZED = "Give the checkpoint that it was quantized from, or one that transformers loads, such as block-wise FP8."
# Buffers that older releases saved, and scales for quantizing the KV cache or the activations. None changes a weight.
_INERT = re.compile(
    r"(inv_freq|(cos|sin)_cached|masked_bias|causal_mask|(attn|attention)\.bias|position_ids|_extra_state"
    r"|\.(q|k|v|kv|prob|input|activation)_scale)$"
)
_OFFSET = re.compile(r"(\.bias|_zero_point)$")  # quantizers write these for every layer, as zeros where there is none
_SCALE = re.compile(r"scale|zero|qweight|packed|absmax|SCB")
_LAYER = re.compile(r"layers\.(\d+)\.")
_MTP = re.compile(r"eh_proj|[eh]norm|shared_head|mtp|nextn")


def check_quantizer(name: str, config: Any) -> None:
    """Refuse, before its weights are fetched, a checkpoint in a format that transformers has no quantizer for."""
    if not (settings := _quantization(config)) or settings.get("load_in_4bit") or settings.get("load_in_8bit"):
        return
    from transformers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING

    if settings.get("quant_method") not in AUTO_QUANTIZATION_CONFIG_MAPPING:
        raise DraftsmithError(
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
    settings = _quantization(config) or asked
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
    return DraftsmithError(
        f"{name} cannot be loaded here with its quantization ({_described(settings)}): {first_line(cause)}. "
        "Give the quantizer what it needs, or run the model unquantized."
    )


def require_all_loaded(name: str, model: Any, report: Mapping[str, Any], folder: Path) -> None:
    """`report` is what `from_pretrained` says of the checkpoint in `folder`."""
    unused = _significant(in_language_model(model, report["unexpected_keys"]), model.config.get_text_config(), folder)
    if scales := [key for key in unused if _SCALE.search(key)]:
        settings = _quantization(model.config)
        cause = f"its quantizer ({_described(settings)}) does not read" if settings else "transformers would drop"
        raise DraftsmithError(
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


def in_language_model(model: Any, keys: Collection[str]) -> list[str]:
    """Those that lie in a module that text passes through, unlike a tower, an MTP module or a value head."""
    backbone, output = backbone_name(model), model.get_output_embeddings()
    children = [child for child, _ in model.get_submodule(backbone).named_children()]
    parts = [name for name, part in model.named_modules() if part is output] + [f"{backbone}.{x}" for x in children]
    # A checkpoint may leave out the base model's prefix.
    prefixes = {f"{name}." for part in parts for name in (part, part.removeprefix(f"{model.base_model_prefix}."))}
    return sorted(key for key in keys if key.startswith(tuple(prefixes)))


def _significant(keys: list[str], config: Any, folder: Path) -> list[str]:
    def is_past_the_last_layer(key: str) -> bool:
        return (layer := _LAYER.search(key)) is not None and int(layer[1]) >= config.num_hidden_layers

    further = {key for key in keys if is_past_the_last_layer(key)}
    declared = [setting for setting, value in vars(config).items() if value]
    mtp = further if any(map(_MTP.search, [*further, *declared])) else set()
    keys = [key for key in keys if key not in mtp and not _INERT.search(key)]
    zeros = _all_zero({key for key in keys if _OFFSET.search(key)}, folder)
    return [key for key in keys if key not in zeros]


def _all_zero(keys: set[str], folder: Path) -> set[str]:
    zeros: set[str] = set()
    for file in folder.glob("*.safetensors") if keys else ():
        with safe_open(file, "pt") as tensors:
            zeros |= {key for key in keys.intersection(tensors.keys()) if not tensors.get_tensor(key).float().any()}
    return zeros


def _quantization(config: Any) -> dict[str, Any]:
    found = (getattr(each, "quantization_config", None) for each in (config, config.get_text_config()))
    settings: Any = next(filter(None, found), {})
    return settings if isinstance(settings, dict) else settings.to_dict()


def _described(settings: Mapping[str, Any]) -> str:
    names = [getattr(value, "value", value) for key in ("quant_method", "quant_algo") if (value := settings.get(key))]
    return " ".join(map(str, names)) or "by a method that its config does not name"
