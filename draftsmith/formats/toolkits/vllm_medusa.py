"""Medusa as vLLM loaded it, before it dropped the method."""

import torch
from torch import Tensor

from draftsmith.formats.base import Contents, Format, Launch
from draftsmith.formats.engines.vllm import VLLM
from draftsmith.formats.layouts.common import Config, Exported, Imported, Reader, is_reduced, renamed
from draftsmith.formats.layouts.medusa import imported, output_matrices, residual_blocks
from draftsmith.heads.methods.medusa import Medusa

_MODEL_TYPE = "medusa"


class VllmMedusa(Format):
    name = "vllm-medusa"
    summary = "Medusa as vLLM loaded it, before it dropped the method."
    layouts = ("medusa",)

    def reader(self, config: Config) -> Reader | None:
        return _read if config.get("model_type") == _MODEL_TYPE else None

    def convert(self, head: Medusa, contents: Contents) -> Exported:
        heads, layers = head.options.num_heads, head.options.num_layers
        config = {
            "model_type": _MODEL_TYPE,
            "architectures": ["MedusaModel"],
            "hidden_size": head.output.projection.weight.shape[1],
            "vocab_size": head.vocab_size,
            "truncated_vocab_size": len(head.vocabulary),
            "num_heads": heads,
            "num_hidden_layers": layers,
            "medusa_fc_bias": True,  # or the biases are dropped silently
        }
        tensors = renamed(residual_blocks(head), _names(heads, layers))
        tensors |= {f"lm_heads.{index}.weight": matrix for index, matrix in enumerate(output_matrices(head))}
        return Exported(config, tensors | ({"token_map": head.vocabulary} if is_reduced(head) else {}))

    def command(self, contents: Contents, launch: Launch) -> str:
        return VLLM.command(contents, launch)


def _names(heads: int, layers: int) -> dict[str, str]:
    return {f"heads.{k}.{j}.linear.": f"blocks.{k}.layers.{j}." for k in range(heads) for j in range(layers)}


def _read(config: Config, tensors: dict[str, Tensor]) -> Imported:
    heads, layers = config["num_heads"], config["num_hidden_layers"]
    tensors = renamed(tensors, {"medusa_heads.": ""})
    if config.get("original_lm_head"):
        outputs = [tensors.pop("lm_head.weight")] * heads
    else:
        outputs = [tensors.pop(f"lm_heads.{index}.weight") for index in range(heads)]
    if (ids := tensors.pop("token_map", None)) is not None:
        tensors["vocabulary"], order = ids.long().sort()
        outputs = [matrix[order if len(matrix) == len(ids) else tensors["vocabulary"]] for matrix in outputs]
    names = _names(heads, layers)
    if not config.get("medusa_fc_bias"):
        tensors |= {f"{block}bias": torch.zeros(config["hidden_size"]) for block in names.values()}
    return imported(heads, layers, renamed(tensors, {theirs: ours for ours, theirs in names.items()}), outputs)


VLLM_MEDUSA = VllmMedusa()
