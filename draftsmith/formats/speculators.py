"""The config of vLLM's speculators library, which names its target, so that `vllm serve` needs no other flag."""

from typing import Any

import torch
from torch import Tensor

from draftsmith.formats import blocks, engines
from draftsmith.formats.portable import Config, Exported, Imported, output_tensors, renamed, require, trained_tensors
from draftsmith.heads.methods.dflash import BlockHead
from draftsmith.heads.methods.eagle3 import Eagle3

VERSION = "0.9.0"
_BLOCK_ARCHITECTURES = {"dflash": "DFlashSpeculator", "dspark": "DSparkSpeculator", "dflash2": "DFlash2Speculator"}


def write(head: Eagle3 | BlockHead, method: str, target: str, architectures: list[str], length: int) -> Exported:
    keys: dict[str, Any]
    if isinstance(head, Eagle3):
        kind, architecture = "eagle3", "Eagle3Speculator"
        layers = engines.eagle3_layers(head) | {"num_aux_hidden_states": len(head.taps)}  # only here does vLLM see it
        keys = engines.eagle3_keys(head) | {"transformer_layer_config": layers}
        tensors = renamed(trained_tensors(head), {"midlayer.": "layers.0."}) | output_tensors(head)
        # speculators leaves an absent embedding uninitialised, and does not take the target's.
        tensors["embed_tokens.weight"] = head.embed(torch.arange(head.vocab_size, device=head.device))
    else:
        kind, architecture, tensors = method, _BLOCK_ARCHITECTURES[method], blocks.block_tensors(head)
        keys = {
            "draft_vocab_size": len(head.vocabulary),
            "block_size": head.options.block_size,
            "mask_token_id": head.mask_token,
            "aux_hidden_state_layer_ids": list(head.taps),
            "sliding_window_non_causal": True,  # or vLLM makes every layer causal
            "transformer_layer_config": blocks.block_layers(head),
            **blocks.method_keys(head, method),
        }
    config = {
        "architectures": [architecture],
        "speculators_model_type": kind,
        "speculators_version": VERSION,
        "speculators_config": {
            "algorithm": kind,
            "default_proposal_method": "greedy",
            "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": length}],
            "verifier": {"name_or_path": target, "architectures": architectures},
        },
    }
    return Exported(config | keys, tensors)


def read(config: Config, tensors: dict[str, Tensor]) -> Imported:
    kind, flat = config["speculators_model_type"], {**config, **config["transformer_layer_config"]}
    require(kind in ("eagle3", *_BLOCK_ARCHITECTURES), f"the speculators method {kind}")
    tensors = {name: tensor for name, tensor in tensors.items() if not name.startswith("verifier_")}
    if kind == "eagle3":
        return engines.read_eagle3({"norm_before_residual": True} | flat, tensors)  # vLLM's default in this format
    taps = {"target_layer_ids": [tap - 1 for tap in flat["aux_hidden_state_layer_ids"]]}
    causal = {"causal": not flat.get("sliding_window_non_causal", True)}
    return blocks.read_block({"sample_from_anchor": False} | flat | taps | causal, tensors)
