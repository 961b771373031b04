"""LoRA adapters, through peft. It is slow to import, so that happens only when an adapter is used."""

from pathlib import Path
from typing import Any

from pydantic import PositiveFloat, PositiveInt
from transformers.pytorch_utils import Conv1D

from draftsmith.errors import DraftsmithError, first_line
from draftsmith.schema import Schema


class Lora(Schema):
    rank: PositiveInt = 16
    alpha: PositiveFloat = 32
    modules: list[str] | None = None  # by default every linear layer but the output layer


def add_adapter(model: Any, lora: Lora) -> Any:
    """Give `model` trainable fp32 LoRA weights in place, and return the peft model that saves or merges them."""
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(
        task_type="CAUSAL_LM",
        r=lora.rank,
        lora_alpha=lora.alpha,
        target_modules=lora.modules or "all-linear",
        fan_in_fan_out=any(isinstance(layer, Conv1D) for layer in model.modules()),
    )
    try:
        return get_peft_model(model, config).eval()
    except ValueError as error:
        raise DraftsmithError(f"Could not add LoRA weights: {error}") from error


def merge_adapter(model: Any, folder: Path) -> Any:
    from peft import PeftModel

    try:
        return PeftModel.from_pretrained(model, str(folder)).merge_and_unload()
    except (OSError, ValueError, RuntimeError, AttributeError) as error:
        cause = first_line(error)
        raise DraftsmithError(f"The adapter in {folder} cannot be merged into its base model: {cause}") from error
