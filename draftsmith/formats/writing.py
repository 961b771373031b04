"""Writing a drafter in any format."""

from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from draftsmith.files import read_json, write_json, writing
from draftsmith.formats import assistant, blocks, engines, medusa, native_mtp, redrafter, speculators
from draftsmith.formats.folder import CONFIG, SIDECAR, DrafterConfig, card_content, save_drafter, save_language_model
from draftsmith.formats.foreign import TOKEN_MAP
from draftsmith.formats.portable import Exported
from draftsmith.formats.support import NATIVE
from draftsmith.heads.base import Drafter
from draftsmith.heads.methods.draft_model import DraftModel
from draftsmith.heads.methods.native_mtp import NativeMtp, checkpoint_of
from draftsmith.models.loading.checkpoint import fetch_small_files, load_config
from draftsmith.models.loading.target import Target
from draftsmith.options.loading import dtype_name


def write_drafter(
    folder: Path, name: str, drafter: Drafter, card: DrafterConfig, target: Target, base: str, length: int
) -> None:
    """`base` is the model that an engine loads and `length` the chain to suggest, where the format records them."""
    write_json(folder / SIDECAR, card_content(card))
    if name == NATIVE:
        save_drafter(folder, drafter, card, target.tokenizer)
        return
    with writing(folder):
        if isinstance(drafter, NativeMtp) and (own := checkpoint_of(target)):
            fetch_small_files(target.identity.pinned)
            native_mtp.write(folder, drafter, own)
            return
        if isinstance(drafter, DraftModel):
            _write_draft_model(folder, drafter.lm.model, target, length)
        else:
            exported = _convert(name, drafter, card, target, base, length)
            tensors = {key: tensor.detach().cpu().contiguous().clone() for key, tensor in exported.tensors.items()}
            save_file(tensors, folder / exported.weights, {"format": "pt"})
            if exported.token_map:
                torch.save(exported.token_map, folder / TOKEN_MAP)
            write_json(folder / CONFIG, exported.config)
    # SGLang runs a drafter in the dtype of its own config, and fails if that is not the target's.
    checkpoint = _checkpoint_config(target)
    stored = checkpoint.dtype or checkpoint.get_text_config().dtype
    write_json(folder / CONFIG, read_json(folder / CONFIG) | {"dtype": dtype_name(stored or torch.float32)})


def _checkpoint_config(target: Target) -> Any:
    """Of the whole checkpoint, which is what an engine loads. We may hold only its language model."""
    return load_config(target.identity.pinned, target.loading.trust_remote_code)


def _convert(name: str, head: Any, card: DrafterConfig, target: Target, base: str, length: int) -> Exported:
    match name, method := blocks.served_as(card.method, head.options):
        case "speculators", _:
            architectures = list(_checkpoint_config(target).architectures or ())
            return speculators.write(head, method, base, architectures, length)
        case "transformers", _:
            return assistant.write(head)
        case "medusa", _:
            return medusa.write_original(head, card.target.id)
        case "vllm-medusa", _:
            return medusa.write_vllm(head)
        case "redrafter", _:
            return redrafter.write(head)
        case _, "eagle":
            return engines.write_eagle(head, name)
        case _, "eagle3":
            return engines.write_eagle3(head)
        case _:
            return blocks.write_block(head, method, name)


def _write_draft_model(folder: Path, model: Any, target: Target, length: int) -> None:
    """Engines want the target's vocabulary size, padding included. A padding token gets the mean logit."""
    known = model.get_input_embeddings().weight.shape[0]
    model.resize_token_embeddings(target.lm.vocab_size, mean_resizing=False)
    for layer in model.get_input_embeddings(), model.get_output_embeddings():
        layer.weight.data[known:] = layer.weight.data[:known].mean(dim=0)
    save_language_model(folder, model, target.tokenizer, num_assistant_tokens=length)
