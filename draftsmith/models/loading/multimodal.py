"""The language model inside a multimodal checkpoint, and the towers beside it."""

import copy
import re
from collections.abc import Callable
from typing import Any

import torch
from transformers import (
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedConfig,
    PreTrainedModel,
)


def auto_class(config: Any) -> Any:
    """The class of the whole checkpoint, even where transformers has one for its language model too."""
    multimodal = type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    return AutoModelForImageTextToText if multimodal else AutoModelForCausalLM


def backbone_of(model: Any) -> Any:
    """The part from the tokens to the last hidden state: the innermost model that holds the embedding."""
    embedding, output = model.get_input_embeddings(), model.get_output_embeddings()
    holders = [
        part
        for part in model.modules()
        if isinstance(part, PreTrainedModel) and embedding in (inside := set(part.modules())) and output not in inside
    ]
    return holders[-1] if holders else model.get_decoder()


def backbone_name(model: Any) -> str:
    backbone = backbone_of(model)
    return next(name for name, part in model.named_modules() if part is backbone)


def skeleton(config: Any, dtype: torch.dtype, trust_remote_code: bool) -> Any:
    """The whole model on the meta device."""
    with torch.device("meta"):
        return auto_class(config).from_config(copy.deepcopy(config), dtype=dtype, trust_remote_code=trust_remote_code)


def towers_of(model: Any) -> list[str]:
    """The names of the encoders of images, video and sound: what has a config of its own, beside the language model."""
    backbone, own = backbone_of(model), (type(model.config), type(model.config.get_text_config()))
    text, names = set(backbone.modules()), list[str]()
    for name, part in model.named_modules():
        config = getattr(part, "config", None)
        foreign = isinstance(config, PreTrainedConfig) and type(config) not in own
        if foreign and text.isdisjoint(part.modules()) and not any(name.startswith(f"{prefix}.") for prefix in names):
            names.append(name)
    return names


def beside_the_language_model(model: Any) -> list[Any]:
    """The modules of a multimodal model that text never passes through: its towers and their projectors."""
    if model.config.get_text_config() is model.config:
        return []
    text = {*backbone_of(model).modules(), *model.get_output_embeddings().modules()}
    return [part for part in model.modules() if text.isdisjoint(part.modules())]


def drop_towers(model: Any) -> Any:
    for name in towers_of(model):
        parent, _, child = name.rpartition(".")
        setattr(model.get_submodule(parent), child, None)
    return model


def text_only_class(config: Any, trust_remote_code: bool) -> Any:
    """A class whose `from_pretrained` reads the checkpoint without its towers. They exist only on the meta device."""
    if config.get_text_config() is config or not (
        towers := towers_of(whole := skeleton(config, torch.float32, trust_remote_code))
    ):
        return auto_class(config)
    return _class_without(
        type(whole), drop_towers, [rf"(^|\.){re.escape(name.rpartition('.')[2])}\." for name in towers]
    )


def drop_layers(model: Any) -> Any:
    """Empty the language model's stack of layers."""
    for part in backbone_of(model).children():
        if isinstance(part, torch.nn.ModuleList):
            del part[:]
    return model


def towers_only_class(config: Any, trust_remote_code: bool) -> Any:
    """A class whose `from_pretrained` reads the checkpoint without the layers of its language model."""
    whole = skeleton(config, torch.float32, trust_remote_code)
    stacks = [name for name, part in backbone_of(whole).named_children() if isinstance(part, torch.nn.ModuleList)]
    return _class_without(type(whole), drop_layers, [re.escape(f"{backbone_name(whole)}.{name}.") for name in stacks])


def _class_without(stock: Any, drop: Callable[[Any], Any], skipped: list[str]) -> Any:
    def build(self: Any, *arguments: Any, **keywords: Any) -> None:
        stock.__init__(self, *arguments, **keywords)
        drop(self)._keys_to_ignore_on_load_unexpected = {*(self._keys_to_ignore_on_load_unexpected or ()), *skipped}

    # transformers finds a checkpoint's renamed keys by the name and the module of the class.
    return type(stock.__name__, (stock,), {"__init__": build, "__module__": stock.__module__})
