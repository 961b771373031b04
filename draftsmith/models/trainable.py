"""Preparing stock models for training: building a student, and choosing which weights get gradients."""

import copy
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from draftsmith.models.loading.adapters import Lora, add_adapter
from draftsmith.models.loading.multimodal import beside_the_language_model
from draftsmith.models.model import CausalLM
from draftsmith.models.surgery import smaller_config


def layer_count(lm: CausalLM) -> int:
    return lm.config.num_hidden_layers


def layers_are_alike(lm: CausalLM) -> bool:
    """Return whether all layers have one type and shape, so that a checkpoint fits a student made of any of them."""
    shapes = {tuple(weight.shape for weight in layer.parameters()) for layer in lm.layers}
    return len(shapes) == 1 and len(set(getattr(lm.config, "layer_types", None) or ())) <= 1


def new_student(lm: CausalLM, kept: Sequence[int], intermediate_size: int | None) -> Any:
    """Return a stock fp32 model with random weights, whose layers are configured like the `kept` layers of `lm`."""
    student = AutoModelForCausalLM.from_config(smaller_config(lm, kept, intermediate_size), dtype=torch.float32)
    student.generation_config = copy.deepcopy(lm.model.generation_config)
    return student


def copy_embeddings(lm: CausalLM, student: Any) -> None:
    """Give a stock model the input and output embeddings of `lm`."""
    student.get_input_embeddings().weight.data.copy_(lm.model.get_input_embeddings().weight)
    student.get_output_embeddings().weight.data.copy_(lm.model.get_output_embeddings().weight)


def unfreeze(lm: CausalLM, embeddings: bool) -> None:
    """Train the language model, with or without its `embeddings`. Other parts, such as a vision tower, stay frozen."""
    lm.model.requires_grad_(True)
    for part in beside_the_language_model(lm.model):
        part.requires_grad_(False)
    for layer in lm.model.get_input_embeddings(), lm.model.get_output_embeddings():
        layer.requires_grad_(embeddings)


def add_lora(lm: CausalLM, lora: Lora) -> Any:
    """Give `lm` trainable LoRA weights in place, and return the peft model that saves or merges them."""
    return add_adapter(lm.model, lora)


def save_lora(peft_model: Any, folder: Path, base_model: str) -> None:
    """Save the LoRA weights as an adapter whose config names `base_model`."""
    peft_model.peft_config["default"].base_model_name_or_path = base_model
    peft_model.save_pretrained(folder, save_embedding_layers=False)
