"""Recognising and reading a head that is in another toolkit's format. None of its code is ever run."""

import pickle
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from draftsmith.errors import DraftsmithError
from draftsmith.formats import ENGINES, FORMATS
from draftsmith.formats.layouts import eagle
from draftsmith.formats.layouts.common import TOKEN_MAP, WEIGHTS, Config, Imported, Reader, Unsupported

_SHALLOW = 2  # layers; an EAGLE head has no more


def may_be_foreign(config: Config) -> bool:
    """An EAGLE head can have the config of a very shallow Llama, so only its tensors tell."""
    shallow = config.get("num_hidden_layers") in range(_SHALLOW + 1)
    return _named_reader(config) is not None or (shallow and config.get("model_type") in ("llama", "qwen2", "qwen3"))


def recorded_target(config: Config) -> str | None:
    verifier = (config.get("speculators_config") or {}).get("verifier") or {}
    return verifier.get("name_or_path") or config.get("base_model_name_or_path")


def read_foreign(name: str, folder: Path, config: Config) -> Imported | None:
    """Return the head in the folder, or None if it turns out to hold a language model."""
    tensors = read_tensors(folder)
    reader = _named_reader(config)
    if reader is None and not tensors.keys() & {"fc.weight", "model.fc.weight"}:
        return None
    reader = reader or (eagle.read_eagle3 if any("hidden_norm" in key for key in tensors) else eagle.read_eagle)
    try:
        imported = reader(config, tensors)
    except Unsupported as feature:
        raise DraftsmithError(f"{name} uses {feature}, which Draftsmith cannot run. Choose another drafter.") from None
    except (LookupError, TypeError, AttributeError) as error:
        raise DraftsmithError(f"{name} lacks a setting or a tensor of its format ({error}). Restore it.") from error
    if (folder / TOKEN_MAP).is_file():
        imported.tensors["vocabulary"] = torch.as_tensor(_unpickled(folder / TOKEN_MAP)).sort().values
    return imported


def weight_patterns() -> list[str]:
    """Return the names that a head's weights have in any format. The first that a folder has is read."""
    own = (name for format_ in FORMATS.values() for name in format_.weight_files)
    return ["model*.safetensors", *own, "pytorch_model*.bin"]


def read_tensors(folder: Path, patterns: Sequence[str] = ()) -> dict[str, Tensor]:
    matches = (sorted(folder.glob(pattern)) for pattern in patterns or weight_patterns())
    files = next(filter(None, matches), [folder / WEIGHTS])
    tensors: dict[str, Tensor] = {}
    for file in files:
        try:
            content = load_file(file) if file.suffix == ".safetensors" else _unpickled(file)
        except (OSError, SafetensorError) as error:
            raise DraftsmithError(f"Could not read {file}: {error}. Restore the file, or train again.") from error
        if not (isinstance(content, dict) and all(isinstance(value, Tensor) for value in content.values())):
            raise DraftsmithError(f"{file} holds something other than named tensors. Choose another drafter.")
        tensors |= content
    return tensors


def _unpickled(file: Path) -> Any:
    try:
        return torch.load(file, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError) as error:
        raise DraftsmithError(
            f"{file} is damaged, or holds code as well as tensors, and was not loaded. Use a safetensors copy."
        ) from error


def _named_reader(config: Config) -> Reader | None:
    """Engines are asked last. They go by the names of architectures, which other formats' configs resemble."""
    names = sorted(FORMATS, key=lambda name: name in ENGINES)
    return next(filter(None, (FORMATS[name].reader(config) for name in names)), None)
