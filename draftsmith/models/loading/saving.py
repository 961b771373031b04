"""Saving a draft model as a transformers folder, and what an export records of its target's checkpoint."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from transformers import GenerationConfig

from draftsmith.models.loading.checkpoint import lineage, load_config
from draftsmith.models.loading.outline import outline_config
from draftsmith.models.loading.target import Target
from draftsmith.models.model import CausalLM


def save_language_model(folder: Path, lm: CausalLM, tokenizer: Any, **settings: int) -> None:
    """Save the model without its sampling settings, and with these generation `settings` instead.

    A draft follows the target's sampling, and transformers refuses to save some settings that it will load.
    """
    model = lm.model
    ids = {name: getattr(model.generation_config, name) for name in ("bos_token_id", "eos_token_id", "pad_token_id")}
    model.generation_config = GenerationConfig(**ids, **settings)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def resize_vocabulary(lm: CausalLM, size: int) -> None:
    """Trim or pad the embedding and the output layer for saving. A new row is the mean of the others."""
    model = lm.model
    known = model.get_input_embeddings().weight.shape[0]
    model.resize_token_embeddings(size, mean_resizing=False)
    for layer in model.get_input_embeddings(), model.get_output_embeddings():
        layer.weight.data[known:] = layer.weight.data[:known].mean(dim=0)


def drop_config_keys(lm: CausalLM, mark: str, keys: Iterable[str]) -> None:
    """If the model's config has the key `mark`, remove it and `keys`, which transformers would otherwise save again."""
    if hasattr(config := lm.model.config, mark):
        for key in mark, *keys:
            vars(config).pop(key, None)


def checkpoint_dtype(target: Target) -> torch.dtype:
    config = _checkpoint_config(target)
    return config.dtype or config.get_text_config().dtype or torch.float32


def checkpoint_architectures(target: Target) -> list[str]:
    return list(_checkpoint_config(target).architectures or ())


def _checkpoint_config(target: Target) -> Any:
    """Return the config of the whole checkpoint, which an engine loads. We may hold only its language model."""
    if not target.lm.has_layers:
        return outline_config(lineage(target.identity.pinned)[0])
    return load_config(target.identity.pinned, target.loading.trust_remote_code)
