"""Whether a target is quantized, by its checkpoint or on loading, and what its weights then take in memory."""

import json
import re
from typing import Any

from transformers.utils import is_kernels_available, is_triton_available

from draftsmith.options.loading import Loading

_FP8_CAPABILITY, _MXFP4_CAPABILITY = (8, 9), (7, 5)


def stored_quantization(config: Any) -> dict[str, Any]:
    """Return the settings in a checkpoint's config, or in its language model's. A plain model has none."""
    found = (getattr(part, "quantization_config", None) for part in (config, config.get_text_config()))
    settings: Any = next(filter(None, found), {})
    return settings if isinstance(settings, dict) else settings.to_dict()


def quantization_of(config: Any, loading: Loading) -> dict[str, Any]:
    """Return the checkpoint's settings, if its `config` is known, with those given for loading laid over them."""
    return ({} if config is None else stored_quantization(config)) | (loading.quantization or {})


def stored_bits(settings: dict[str, Any]) -> int:
    """Return the bits of a quantized weight as it is stored. Every quantizer has words of its own for them."""
    text = _as_text(settings)
    # A scheme that also quantizes activations gives their bits too, often first.
    if bits := re.search(r'"weights": \{[^}]*"num_bits": (\d+)', text) or re.search(r'bits": (\d+)', text):
        return int(bits[1])
    return 4 if re.search(r'load_in_4bit": true|(mx|nv)fp4|"int4', text) else 8


def quantizes_only_matrices(settings: dict[str, Any]) -> bool:
    """bitsandbytes replaces linear layers, and so leaves fused experts as they are."""
    return bool(re.search("bitsandbytes|load_in_", _as_text(settings)))


def resident_bits(settings: dict[str, Any], capability: tuple[int, int]) -> int | None:
    """Return the bits of a quantized weight in memory, on a GPU of this compute capability or on a CPU (0, 0).

    It is None where transformers expands the weights to the model's dtype, as it does if it has no kernel for them.
    """
    if not settings or settings.get("dequantize"):
        return None
    method, bits = settings.get("quant_method"), stored_bits(settings)
    if method == "compressed-tensors":  # it decompresses in its first pass, unless the FP8 kernels were asked for
        asked = settings.get("use_optimized_inference") and bits == 8 and '"type": "float"' in _as_text(settings)
        return bits if asked and capability >= _FP8_CAPABILITY else None
    if method == "fp8":
        return bits if capability >= _FP8_CAPABILITY else None
    if method == "mxfp4":
        has_kernels = is_triton_available("3.4.0") and is_kernels_available()
        return bits if has_kernels and capability >= _MXFP4_CAPABILITY else None
    return bits


def _as_text(settings: dict[str, Any]) -> str:
    return json.dumps(settings, default=lambda value: getattr(value, "__dict__", str(value))).lower()
