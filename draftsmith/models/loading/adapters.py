"""LoRA adapters, through peft. peft is slow to import, so it is imported only when an adapter is used."""

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any

from pydantic import Field, PositiveFloat, PositiveInt
from safetensors import SafetensorError
from torch import nn
from transformers.pytorch_utils import Conv1D

from draftsmith.errors import DraftsmithError, first_line
from draftsmith.models.loading.multimodal import backbone_name, beside_the_language_model
from draftsmith.models.loading.weights import in_language_model, is_outside_the_language_model
from draftsmith.models.patching import replaced
from draftsmith.schema import Schema

# An adapter's prefix for the layers of a multimodal checkpoint depends on the class that it was trained with.
_LANGUAGE_MODEL = r"^(model\.language_model|language_model\.model|model)\.(?=layers\.|embed_tokens)"
# These keys of the embedding or the output layer have a row for each token: the whole matrix, or a LoRA factor.
_ROW_FOR_EACH_TOKEN = (
    r"(\.(base_layer|modules_to_save|original_module|token_adapter|lora_B))*\.(weight|lora_embedding_A)$"
)
# peft saves these copies of the base weights beside the tensors that it loads.
_COPY = re.compile(r"\.(base_layer|original_module|modules_to_save)\.(weight|bias)$")


class Lora(Schema):
    rank: PositiveInt = Field(default=16, description="The adapters' rank.")
    alpha: PositiveFloat = Field(default=32, description="An adapter is scaled by this over the rank.")
    modules: list[str] | None = Field(
        default=None, description="The layers that get one. By default every linear layer but the output layer does."
    )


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
    """Replace the layers that peft has put into `model` by plain ones, without writing to any existing weight."""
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


@contextmanager
def hiding_adapters() -> Iterator[None]:
    """Stop transformers from loading an adapter that lies in a model's folder.

    It would then report missing tensors for the adapter alone, and no longer for the model.
    """
    from transformers.integrations import peft
    from transformers.models.auto import auto_factory

    def find_none(*_: Any, **__: Any) -> None:
        return None

    name = "find_adapter_config_file"
    with replaced(auto_factory, name, find_none), replaced(peft, name, find_none):
        yield


def resize_for_adapter(model: Any, folder: Path) -> None:
    """Give the embedding and the output layer the rows that they had when the adapter was trained.

    The number comes from the adapter's tensors and not its tokenizer, since fine-tunes often pad or trim the embedding.
    """
    from peft import PeftConfig, load_peft_weights

    with _merging(folder):
        tensors = load_peft_weights(str(folder), device="cpu")
        trained = getattr(PeftConfig.from_pretrained(str(folder)), "trainable_token_indices", None) or []
    layers = model.get_input_embeddings(), model.get_output_embeddings()
    names = "|".join(name.rpartition(".")[2] for name, part in model.named_modules() if part in layers)
    saved = [
        tensor.shape[-1 if key.endswith("lora_embedding_A") else 0]
        for key, tensor in tensors.items()
        if re.search(rf"\.({names}){_ROW_FOR_EACH_TOKEN}", key)
    ]
    tokens = chain(*trained.values()) if isinstance(trained, dict) else trained
    before = len(layers[0].weight)
    if (rows := max(saved or [before, *(token + 1 for token in tokens)])) != before:
        model.resize_token_embeddings(rows, mean_resizing=False)
        # New rows must be the same at every load, so they get the mean row without the noise that peft would add.
        for layer in model.get_input_embeddings(), model.get_output_embeddings():
            layer.weight.data[before:] = layer.weight.data[:before].mean(dim=0)


def merge_adapter(model: Any, folder: Path) -> Any:
    from peft import PeftModel

    multimodal = model.config.get_text_config() is not model.config
    renamed = {_LANGUAGE_MODEL: f"{backbone_name(model)}."} if multimodal else None
    with _merging(folder), warnings.catch_warnings(record=True, action="always") as caught:
        merged = PeftModel.from_pretrained(model, str(folder), key_mapping=renamed).merge_and_unload()
    # peft tells of the keys that do not match only in a warning.
    said = "\n".join(str(warning.message) for warning in caught)
    if "missing adapter keys" in said:
        raise DraftsmithError(
            f"The adapter in {folder} lacks weights for layers that its config names. Check that it is complete, and "
            "that it was trained on this base model."
        )
    unexpected = re.findall(r"'base_model\.model\.([^']*)'", "".join(re.findall(r"unexpected adapter keys.*", said)))
    if getattr(merged.config.get_text_config(), "tie_word_embeddings", False):  # peft saves trained rows for both
        unexpected = [key for key in unexpected if "lm_head.token_adapter." not in key]
    if unused := in_language_model(merged, [key for key in unexpected if not _COPY.search(key)]):
        raise DraftsmithError(
            f"The adapter in {folder} has {len(unused):,} weights that would be left out, such as {unused[0]}. Check "
            "its adapter_config.json, and that it was trained on this base model."
        )
    for warning in caught:
        if "unexpected adapter keys" not in str(warning.message):  # those belong to a tower that was not loaded
            warnings.warn_explicit(warning.message, warning.category, warning.filename, warning.lineno)
    return merged


@contextmanager
def _merging(folder: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, RuntimeError, AttributeError, SafetensorError) as error:
        # torch heads its list of tensors of the wrong shape with a line that names none.
        cause = next(iter(re.findall(r"size mismatch.*[^.\n]", str(error))), first_line(error))
        raise DraftsmithError(f"The adapter in {folder} cannot be merged into its base model: {cause}.") from error


def adapts_towers(folder: Path) -> bool:
    from peft import load_peft_weights

    with _merging(folder):
        return any(map(is_outside_the_language_model, load_peft_weights(str(folder), device="cpu")))
