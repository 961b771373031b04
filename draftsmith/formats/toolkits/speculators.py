"""The format of vLLM's speculators library. Its config names the target, so `vllm serve` needs no other flag."""

from typing import Any

import torch
from torch import Tensor

from draftsmith.formats import refusals
from draftsmith.formats.base import Contents, Format, Launch
from draftsmith.formats.engines.vllm import VLLM
from draftsmith.formats.layouts import blocks, eagle
from draftsmith.formats.layouts.common import (
    Config,
    Exported,
    Imported,
    Reader,
    output_tensors,
    renamed,
    require,
    trained_tensors,
)
from draftsmith.heads.methods.dflash import BlockHead
from draftsmith.heads.methods.eagle3 import Eagle3
from draftsmith.models.loading.saving import checkpoint_architectures

VERSION = "0.9.0"


class Speculators(Format):
    name = "speculators"
    summary = "The format of vLLM's speculators library, which vLLM serves too."
    layouts = "eagle3", "block"
    limits = *VLLM.limits, refusals.lacks("causal_layers")
    engine = VLLM.name

    def reader(self, config: Config) -> Reader | None:
        return _read if "speculators_model_type" in config else None

    def convert(self, head: Eagle3 | BlockHead, contents: Contents) -> Exported:
        keys, tensors = _eagle3(head) if isinstance(head, Eagle3) else _block(head)
        verifier = {"name_or_path": contents.base_model, "architectures": checkpoint_architectures(contents.target)}
        config = {
            "speculators_model_type": contents.method,
            "speculators_version": VERSION,
            "speculators_config": {
                "algorithm": contents.method,
                "default_proposal_method": "greedy",
                "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": contents.length}],
                "verifier": verifier,
            },
        }
        return Exported(config | keys, tensors)

    def command(self, contents: Contents, launch: Launch) -> str:
        return VLLM.command(contents, launch)


def _eagle3(head: Eagle3) -> tuple[dict[str, Any], dict[str, Tensor]]:
    layers = eagle.eagle3_layers(head) | {"num_aux_hidden_states": len(head.fused_taps)}  # vLLM looks for it only here.
    keys = {"architectures": ["Eagle3Speculator"], **eagle.eagle3_keys(head), "transformer_layer_config": layers}
    tensors = renamed(trained_tensors(head), {"midlayer.": "layers.0."}) | output_tensors(head)
    # speculators leaves an absent embedding uninitialised, and does not take the target's.
    tensors["embed_tokens.weight"] = head.embed(torch.arange(head.vocab_size, device=head.device))
    return keys, tensors


def _block(head: BlockHead) -> tuple[dict[str, Any], dict[str, Tensor]]:
    keys = {
        "architectures": [f"{blocks.variant_of(head).title}Speculator"],
        "draft_vocab_size": len(head.vocabulary),
        "block_size": head.options.block_size,
        "mask_token_id": head.mask_token,
        "aux_hidden_state_layer_ids": list(head.taps),
        "sliding_window_non_causal": True,  # or vLLM makes every layer causal
        "transformer_layer_config": blocks.block_layers(head),
        **blocks.variant_keys(head),
    }
    return keys, blocks.block_tensors(head)


def _read(config: Config, tensors: dict[str, Tensor]) -> Imported:
    method, flat = config["speculators_model_type"], {**config, **config["transformer_layer_config"]}
    require(method in (Eagle3.name, *blocks.VARIANTS), f"the speculators method {method}")
    tensors = {name: tensor for name, tensor in tensors.items() if not name.startswith("verifier_")}
    if method == Eagle3.name:
        return eagle.read_eagle3({"norm_before_residual": True} | flat, tensors)  # vLLM's default in this format
    taps = {"target_layer_ids": [tap - 1 for tap in flat["aux_hidden_state_layer_ids"]]}
    causal = {"causal": not flat.get("sliding_window_non_causal", True)}
    return blocks.read_block({"sample_from_anchor": False} | flat | taps | causal, tensors)


SPECULATORS = Speculators()
