"""EAGLE, EAGLE-3 and DFlash as vLLM and SGLang load them, which is also how they are usually published."""

from typing import Any

from torch import Tensor

from draftsmith.formats.portable import (
    Config,
    Exported,
    Imported,
    is_reduced,
    layer_config,
    layer_options,
    output_tensors,
    read_output,
    renamed,
    require,
    trained_tensors,
)
from draftsmith.heads.dflash import DFlash
from draftsmith.heads.eagle import Eagle
from draftsmith.heads.eagle3 import Eagle3

_EAGLE3_SWITCHES = "fc_norm", "norm_output", "norm_before_fc", "norm_before_residual"
_TAPS = "eagle_aux_hidden_state_layer_ids"


def write_eagle(head: Eagle, engine: str) -> Exported:
    """SGLang always applies `fc.bias`, and leaves it random if it is absent. vLLM never applies it."""
    tensors = {"fc.bias": head.fc.weight.new_zeros(head.sizes.width)} | trained_tensors(head)
    architecture = "LlamaForCausalLMEagle" if engine == "sglang" else "LlamaForCausalLM"
    config = {
        "architectures": [architecture],
        "bias": False,
        **layer_config(head, head.sizes, len(head.layers), "llama"),
    }
    return Exported(
        config, tensors, token_map=head.vocabulary.tolist() if engine == "sglang" and is_reduced(head) else None
    )


def read_eagle(config: Config, tensors: dict[str, Tensor]) -> Imported:
    tensors = renamed(tensors, {"model.": ""})
    if "fc.bias" in tensors and not tensors["fc.bias"].any():
        del tensors["fc.bias"]
    options = {"num_layers": config["num_hidden_layers"], "fc_bias": "fc.bias" in tensors}
    return Imported("eagle", layer_options(config) | options, tensors)


def eagle3_keys(head: Eagle3) -> dict[str, Any]:
    switches = {name: getattr(head.options, name) for name in _EAGLE3_SWITCHES}
    return {"draft_vocab_size": len(head.vocabulary), _TAPS: list(head.taps), **switches}


def eagle3_layers(head: Eagle3) -> dict[str, Any]:
    return layer_config(head, head.sizes, 1, "qwen3" if head.options.qk_norm else "llama")


def write_eagle3(head: Eagle3) -> Exported:
    """vLLM numbers a tap by the layer that it enters, and SGLang by the one that it leaves."""
    config = {
        "architectures": ["Eagle3Qwen3ForCausalLM" if head.options.qk_norm else "LlamaForCausalLMEagle3"],
        **eagle3_layers(head),
        **eagle3_keys(head),
        "num_aux_hidden_states": len(head.taps),
        "eagle_config": {_TAPS: [tap - 1 for tap in head.taps], "use_aux_hidden_state": True},
    }
    return Exported(config, trained_tensors(head) | output_tensors(head))


def read_eagle3(config: Config, tensors: dict[str, Tensor]) -> Imported:
    require(config["num_hidden_layers"] == 1, "more than one EAGLE-3 layer")
    tensors, own_output = read_output(renamed(renamed(tensors, {"model.": ""}), {"layers.0.": "midlayer."}))
    nested = config.get("eagle_config") or {}
    options = {name: bool(nested.get(name, config.get(name))) for name in _EAGLE3_SWITCHES} | {
        "taps": config.get(_TAPS) or [layer + 1 for layer in nested.get(_TAPS) or ()] or None,
        "qk_norm": "midlayer.self_attn.q_norm.weight" in tensors,
        "train_output": own_output,
    }
    return Imported("eagle3", layer_options(config) | options, tensors)


def dflash_layers(head: DFlash, model_type: str = "qwen3") -> dict[str, Any]:
    layers = len(head.layers)
    return layer_config(head, head.sizes, layers, model_type) | {"layer_types": ["full_attention"] * layers}


def dflash_keys(head: DFlash) -> dict[str, Any]:
    return {"mask_token_id": head.mask_token, "target_layer_ids": [tap - 1 for tap in head.taps]}


def dflash_tensors(head: DFlash) -> dict[str, Tensor]:
    """With an output matrix, unless that is the target's whole one."""
    return trained_tensors(head) | (output_tensors(head) if is_reduced(head) or head.options.train_output else {})


def write_dflash(head: DFlash, engine: str) -> Exported:
    config = {
        "architectures": ["DFlashDraftModel"],
        **dflash_layers(head),
        "block_size": head.options.block_size,
        "num_target_layers": head.target_layers,
        "dflash_config": dflash_keys(head),
    }
    if engine == "sglang":
        return Exported(config, trained_tensors(head))
    return Exported(
        config | ({"draft_vocab_size": len(head.vocabulary)} if is_reduced(head) else {}), dflash_tensors(head)
    )


def read_dflash(config: Config, tensors: dict[str, Tensor]) -> Imported:
    keys = {**config, **(config.get("dflash_config") or {})}
    require(not (keys.get("is_causal") or keys.get("causal")), "causal attention within a DFlash block")
    require(not keys.get("sample_from_anchor"), "sample_from_anchor")
    tensors, own_output = read_output(tensors)
    options = {
        "block_size": keys["block_size"],
        "num_layers": keys["num_hidden_layers"],
        "taps": [layer + 1 for layer in keys["target_layer_ids"]],
        "mask_token_id": keys["mask_token_id"],
        "train_output": own_output,
    }
    return Imported("dflash", layer_options(config) | options, tensors)
