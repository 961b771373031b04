"""LoRA adapters, through peft. It is slow to import, so that happens only when an adapter is used."""

import warnings
from pathlib import Path
from typing import Any

from pydantic import PositiveFloat, PositiveInt
from torch import nn
from transformers.pytorch_utils import Conv1D

from draftsmith.errors import DraftsmithError, first_line
from draftsmith.models.multimodal import backbone_name, beside_the_language_model
from draftsmith.schema import Schema

# Where an adapter has the layers of a multimodal checkpoint, which depends on the class that it was trained with.
_LANGUAGE_MODEL = r"^(model\.language_model|language_model\.model|model)\.(?=layers\.|embed_tokens)"


class Lora(Schema):
    rank: PositiveInt = 16
    alpha: PositiveFloat = 32
    modules: list[str] | None = None  # by default every linear layer but the output layer


def add_adapter(model: Any, lora: Lora) -> Any:
    """Give `model` trainable fp32 LoRA weights in place, and return the peft model that saves or merges them."""
    from peft import LoraConfig, get_peft_model

    unused = set(beside_the_language_model(model))
    if not lora.modules:  # peft cannot wrap a router that is a linear layer, nor what Mamba's fused kernel reads
        unused |= {part for part in model.modules() if "Router" in type(part).__name__}
        unused |= {part.out_proj for part in model.modules() if hasattr(part, "dt_bias") and hasattr(part, "D")}
    config = LoraConfig(
        task_type="CAUSAL_LM",
        r=lora.rank,
        lora_alpha=lora.alpha,
        target_modules=lora.modules or "all-linear",
        exclude_modules=[name for name, part in model.named_modules() if part in unused] or None,
        fan_in_fan_out=any(isinstance(layer, Conv1D) for layer in model.modules()),
    )
    try:
        return get_peft_model(model, config).eval()
    except ValueError as error:
        raise DraftsmithError(f"Could not add LoRA weights: {error}") from error


def merge_layers(model: Any) -> None:
    """Replace the layers that peft has put into `model` by plain ones. No weight that it has now is written to."""
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils.other import AuxiliaryTrainingWrapper

    for name, layer in model.named_children():
        if not isinstance(layer, BaseTunerLayer | AuxiliaryTrainingWrapper):
            merge_layers(layer)
            continue
        for part in layer.modules():
            for key, weight in list(part.named_parameters(recurse=False)):
                setattr(part, key, nn.Parameter(weight.clone(), requires_grad=False))
        active = not layer.disable_adapters
        if hasattr(layer, "unload_and_optionally_merge_module"):
            setattr(model, name, layer.unload_and_optionally_merge_module(active, False, None))
            continue
        if active and not layer.merged:
            layer.merge()
        setattr(model, name, layer.get_base_layer())
    vars(model).pop("peft_config", None)
    vars(model).pop("_hf_peft_config_loaded", None)


def merge_adapter(model: Any, folder: Path) -> Any:
    from peft import PeftModel

    multimodal = model.config.get_text_config() is not model.config
    renamed = {_LANGUAGE_MODEL: f"{backbone_name(model)}."} if multimodal else None
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*unexpected adapter keys")  # those of a tower that is not held
            warnings.filterwarnings("error", "(?s).*missing adapter keys")
            return PeftModel.from_pretrained(model, str(folder), key_mapping=renamed).merge_and_unload()
    except UserWarning as error:
        raise DraftsmithError(
            f"The adapter in {folder} lacks weights for layers that its config names. Check that it is complete, and "
            "that it was trained on this base model."
        ) from error
    except (OSError, ValueError, RuntimeError, AttributeError) as error:
        cause = first_line(error)
        raise DraftsmithError(f"The adapter in {folder} cannot be merged into its base model: {cause}") from error
