"""Medusa's two layouts: the original one, which TGI reads too, and that of vLLM before it dropped the method."""

import torch
from torch import Tensor

from draftsmith.formats.portable import Config, Exported, Imported, is_reduced, renamed, trained_tensors, widened
from draftsmith.heads.base import OWN_OUTPUT
from draftsmith.heads.methods.medusa import Medusa

ORIGINAL_WEIGHTS = "medusa_lm_head.safetensors"


def _outputs(head: Medusa) -> list[Tensor]:
    return [head.output_at(index).projection.weight for index in range(head.options.num_heads)]


def _imported(heads: int, layers: int, tensors: dict[str, Tensor], outputs: list[Tensor]) -> Imported:
    names = [OWN_OUTPUT, *(f"later_outputs.{index}.projection.weight" for index in range(heads - 1))]
    options = {"num_heads": heads, "num_layers": layers, "train_output": bool(outputs)}
    return Imported("medusa", options, tensors | dict(zip(names, outputs, strict=False)))


def write_original(head: Medusa, target: str) -> Exported:
    """TGI does not load the heads if the config has `architectures`."""
    layers = head.options.num_layers
    config = {
        "medusa_num_heads": head.options.num_heads,
        "medusa_num_layers": layers,
        "base_model_name_or_path": target,
    }
    blocks = {
        name.removeprefix("heads."): each for name, each in trained_tensors(head).items() if name.startswith("heads.")
    }
    outputs = {f"{index}.{layers}.weight": widened(matrix, head) for index, matrix in enumerate(_outputs(head))}
    return Exported(config, blocks | outputs, ORIGINAL_WEIGHTS)


def read_original(config: Config, tensors: dict[str, Tensor]) -> Imported:
    """Published configs often miscount the heads, so the tensors decide."""
    layers, heads = config["medusa_num_layers"], len({name.partition(".")[0] for name in tensors})
    outputs = [tensors.pop(name) for index in range(heads) if (name := f"{index}.{layers}.weight") in tensors]
    return _imported(heads, layers, renamed(tensors, {"": "heads."}), outputs)


def _vllm_names(heads: int, layers: int) -> dict[str, str]:
    return {f"heads.{k}.{j}.linear.": f"blocks.{k}.layers.{j}." for k in range(heads) for j in range(layers)}


def write_vllm(head: Medusa) -> Exported:
    heads, layers = head.options.num_heads, head.options.num_layers
    config = {
        "model_type": "medusa",
        "architectures": ["MedusaModel"],
        "hidden_size": head.output.projection.weight.shape[1],
        "vocab_size": head.vocab_size,
        "truncated_vocab_size": len(head.vocabulary),
        "num_heads": heads,
        "num_hidden_layers": layers,
        "medusa_fc_bias": True,  # or the biases are dropped silently
    }
    blocks = {name: tensor for name, tensor in trained_tensors(head).items() if name.startswith("heads.")}
    tensors = renamed(blocks, _vllm_names(heads, layers))
    tensors |= {f"lm_heads.{index}.weight": matrix for index, matrix in enumerate(_outputs(head))}
    return Exported(config, tensors | ({"token_map": head.vocabulary} if is_reduced(head) else {}))


def read_vllm(config: Config, tensors: dict[str, Tensor]) -> Imported:
    heads, layers = config["num_heads"], config["num_hidden_layers"]
    tensors = renamed(tensors, {"medusa_heads.": ""})
    if config.get("original_lm_head"):
        outputs = [tensors.pop("lm_head.weight")] * heads
    else:
        outputs = [tensors.pop(f"lm_heads.{index}.weight") for index in range(heads)]
    if (ids := tensors.pop("token_map", None)) is not None:
        tensors["vocabulary"], order = ids.long().sort()
        outputs = [matrix[order if len(matrix) == len(ids) else tensors["vocabulary"]] for matrix in outputs]
    names = _vllm_names(heads, layers)
    if not config.get("medusa_fc_bias"):
        tensors |= {f"{block}bias": torch.zeros(config["hidden_size"]) for block in names.values()}
    return _imported(heads, layers, renamed(tensors, {theirs: ours for ours, theirs in names.items()}), outputs)
