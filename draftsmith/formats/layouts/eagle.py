"""EAGLE and EAGLE-3 as vLLM and SGLang load them, which is also how they are usually published."""

import re
from typing import Any

from torch import Tensor

from draftsmith.formats.layouts.common import (
    SLIDING,
    Config,
    Exported,
    Imported,
    Reader,
    architectures_of,
    layer_config,
    layer_options,
    output_tensors,
    read_output,
    renamed,
    trained_tensors,
    window_config,
)
from draftsmith.heads.methods.eagle import Eagle
from draftsmith.heads.methods.eagle3 import Eagle3

_EAGLE3_SWITCHES = "fc_norm", "norm_output", "norm_before_fc", "norm_before_residual"
_TAPS = "eagle_aux_hidden_state_layer_ids"


def reader(config: Config) -> Reader | None:
    architectures = architectures_of(config)
    return read_eagle3 if "Eagle3" in architectures else read_eagle if "Eagle" in architectures else None


def write_eagle(head: Eagle, architecture: str) -> Exported:
    """SGLang always applies `fc.bias`, and leaves it random if it is absent. vLLM never applies it."""
    tensors = {"fc.bias": head.fc.weight.new_zeros(head.sizes.width)} | trained_tensors(head)
    config = {
        "architectures": [architecture],
        "bias": False,
        **layer_config(head, head.sizes, len(head.layers), "llama"),
    }
    return Exported(config, tensors)


def read_eagle(config: Config, tensors: dict[str, Tensor]) -> Imported:
    tensors = renamed(tensors, {"model.": ""})
    if "fc.bias" in tensors and not tensors["fc.bias"].any():
        del tensors["fc.bias"]
    options = {"num_layers": config["num_hidden_layers"], "fc_bias": "fc.bias" in tensors}
    return Imported(Eagle.name, layer_options(config) | options, tensors)


def eagle3_keys(head: Eagle3) -> dict[str, Any]:
    switches = {name: getattr(head.options, name) for name in _EAGLE3_SWITCHES}
    return {"draft_vocab_size": len(head.vocabulary), _TAPS: list(head.fused_taps), **switches}


def eagle3_layers(head: Eagle3) -> dict[str, Any]:
    layers = head.options.num_layers
    config = layer_config(head, head.sizes, layers, "qwen3" if head.options.qk_norm else "llama")
    return config | (window_config([head.window] * layers) if head.window else {})


def write_eagle3(head: Eagle3) -> Exported:
    """vLLM numbers a tap by the layer that it enters, and SGLang by the one that it leaves."""
    config = {
        "architectures": ["Eagle3Qwen3ForCausalLM" if head.options.qk_norm else "LlamaForCausalLMEagle3"],
        **eagle3_layers(head),
        **eagle3_keys(head),
        "num_aux_hidden_states": len(head.fused_taps),
        "eagle_config": {_TAPS: [tap - 1 for tap in head.fused_taps], "use_aux_hidden_state": True},
    }
    return Exported(config, trained_tensors(head) | output_tensors(head))


def read_eagle3(config: Config, tensors: dict[str, Tensor]) -> Imported:
    tensors, own_output = read_output(renamed(renamed(tensors, {"model.": ""}), {"layers.0.": "midlayer."}))
    # Some toolkits give the further layers a norm that only the first one uses.
    tensors = {
        name: tensor for name, tensor in tensors.items() if not re.fullmatch(r"layers\.\d+\.hidden_norm\.weight", name)
    }
    nested = config.get("eagle_config") or {}
    options = {name: bool(nested.get(name, config.get(name))) for name in _EAGLE3_SWITCHES} | {
        "taps": config.get(_TAPS) or [layer + 1 for layer in nested.get(_TAPS) or ()] or None,
        "qk_norm": "midlayer.self_attn.q_norm.weight" in tensors,
        "num_layers": config["num_hidden_layers"],
        "train_output": own_output,
    }
    if set(config.get("layer_types") or ()) == {SLIDING}:
        options["sliding_window"], config = config["sliding_window"], {**config, "layer_types": None}
    return Imported(Eagle3.name, layer_options(config) | options, tensors)
