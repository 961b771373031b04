"""Whether a target is quantized, by its checkpoint or on loading, and what its weights then take in memory."""

import json
import re
from typing import Any

from transformers.utils import is_kernels_available, is_triton_available

from draftsmith.options.loading import Loading

_FP8_CAPABILITY, _MXFP4_CAPABILITY = (8, 9), (7, 5)


def quantization_of(config: Any, loading: Loading) -> dict[str, Any]:
    """The checkpoint's settings, with those given for loading laid over them. Empty for a plain model."""
    stored = getattr(config, "quantization_config", None) or {}
    return (stored if isinstance(stored, dict) else stored.to_dict()) | (loading.quantization or {})


def resident_bits(settings: dict[str, Any], capability: tuple[int, int]) -> int | None:
    """Of a quantized weight once the model has run, on a GPU of this compute capability or else on a CPU (0, 0).

    None where transformers expands the weights to the model's dtype, as it does whenever it has no kernel for them.
    """
    if not settings or settings.get("dequantize"):
        return None
    method, bits = settings.get("quant_method"), _stored_bits(text := json.dumps(settings, default=vars))
    if method == "compressed-tensors":  # it decompresses in its first pass, unless the FP8 kernels were asked for
        asked = settings.get("use_optimized_inference") and bits == 8 and '"type": "float"' in text
        return bits if asked and capability >= _FP8_CAPABILITY else None
    if method == "fp8":
        return bits if capability >= _FP8_CAPABILITY else None
    if method == "mxfp4":
        has_kernels = is_triton_available("3.4.0") and is_kernels_available()
        return bits if has_kernels and capability >= _MXFP4_CAPABILITY else None
    return bits


def _stored_bits(settings: str) -> int:
    """Every quantizer has words of its own for them."""
    if bits := re.search(r'bits": (\d+)', settings):
        return int(bits[1])
    return 4 if re.search(r'load_in_4bit": true|"(mxfp4|nvfp4|int4)', settings) else 8
