"""A model that the caller has loaded, and goes on using.

Wrapping a target replaces its attention and its linear layers. So a loaded model is copied, module by module, and only
the memory of its weights is shared. Nothing writes to that memory: the copy costs almost nothing, and the caller's
model stays as it was.
"""

import copy
from collections import defaultdict
from dataclasses import dataclass
from os import PathLike, fspath
from pathlib import Path
from typing import Any, Self

import torch
from accelerate.utils import extract_model_from_parallel
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from draftsmith.errors import DraftsmithError
from draftsmith.models.fast_paths.linears import mark_shared
from draftsmith.models.loading.adapters import merge_layers
from draftsmith.models.loading.checkpoint import hub_parts, load_tokenizer
from draftsmith.models.loading.multimodal import drop_towers
from draftsmith.options.loading import Loading, dtype_name
from draftsmith.progress import warn

_BY_NAME = "Save it with `save_pretrained`, and give the folder."


@dataclass(frozen=True, eq=False)
class LoadedModel:
    model: Any  # of transformers, out of any wrapper. The layers of a peft adapter are still in it
    tokenizer: Any
    name: str  # what drafters and results call it
    revision: str | None
    sample: list[list[float]]  # of its weights, as they were
    processor: Any = None  # if the caller gave one in place of a tokenizer

    @classmethod
    def of(cls, model: Any, tokenizer: Any = None, name: str | None = None, trust_remote_code: bool = False) -> Self:
        """Without a `name`, it is known by the one that it was loaded from, as is a `tokenizer` that is left out."""
        model = _unwrapped(model)
        if any(weight.is_meta or type(weight.data) is not Tensor for weight in model.parameters()):
            raise DraftsmithError(f"The model's weights are sharded, offloaded or not plain tensors. {_BY_NAME}")
        loaded_from = model.name_or_path
        name, revision = hub_parts(name) if name else (loaded_from, None)
        if name and Path(name).is_dir():
            name = str(Path(name).resolve())
        if tokenizer is None and not name:
            raise DraftsmithError("The model was not loaded from a folder or the Hub, so give its tokenizer= too.")
        if tokenizer is None:
            # A bundled recipe may name another model altogether, but a folder is where this one was saved.
            is_own = Path(name).is_dir() or loaded_from in ("", name)
            tokenizer = load_tokenizer(
                (f"{name}@{revision}" if revision else name) if is_own else loaded_from, trust_remote_code
            )
        processor = tokenizer if hasattr(tokenizer, "tokenizer") else None
        tokenizer = processor.tokenizer if processor else tokenizer
        if not isinstance(tokenizer, PreTrainedTokenizerBase):
            raise DraftsmithError(f"tokenizer= takes a transformers tokenizer, not {type(tokenizer).__name__}.")
        return cls(model, copy.deepcopy(tokenizer), name or type(model).__name__, revision, _sample(model), processor)

    @property
    def is_quantized(self) -> bool:
        return getattr(self.model, "is_quantized", False)

    @property
    def is_spread(self) -> bool:
        return len(self.sample) > 1

    def loading(self, asked: Loading) -> Loading:
        """As it lies, except for a device or a dtype that is asked for."""
        if asked.tensor_parallel_size > 1 or asked.device_map or asked.quantization:
            raise DraftsmithError(f"A loaded model cannot be split or quantized here. {_BY_NAME}")
        weight = self.model.get_input_embeddings().weight
        own = {"device": str(weight.device), "dtype": dtype_name(weight.dtype)}
        if asked.device == "auto" and weight.is_cpu and torch.cuda.is_available():
            warn("The model is on the CPU, and will run there. Move it to a GPU, or set the device to cuda.")
        elif asked.dtype == "auto" and asked.device == "auto" and weight.is_cpu and weight.dtype != torch.float32:
            warn(f"Most CPUs are several times slower in {own['dtype']}. dtype='float32' works on a converted copy.")
        return asked.model_copy(update={key: value for key, value in own.items() if getattr(asked, key) == "auto"})

    def copy(self, loading: Loading, own_weights: bool = False, towers: bool = False) -> Any:
        """Frozen, and with any adapter merged in. With `own_weights` it shares nothing, and may be written to."""
        device, dtype, embedding = loading.torch_device(), loading.torch_dtype(), self.model.get_input_embeddings()
        moved, cast = device != embedding.weight.device, dtype != embedding.weight.dtype
        if (self.is_quantized and (moved or cast or own_weights)) or (moved and self.is_spread):
            raise DraftsmithError(f"A quantized or spread model is used only as it is, and where it is. {_BY_NAME}")

        def shared(weight: Tensor) -> Tensor:
            if type(weight) is not nn.Parameter or not weight.is_floating_point():  # a quantizer's
                return weight
            values = weight.detach().to(device if moved else weight.device, dtype if cast else None, copy=own_weights)
            return mark_shared(nn.Parameter(values, requires_grad=False))

        memo: dict[int, Tensor] = {id(weight): shared(weight) for weight in self.model.parameters()}
        memo |= {id(buffer): buffer.to(device) if moved else buffer for buffer in self.model.buffers()}
        model = extract_model_from_parallel(copy.deepcopy(self.model, memo), keep_fp32_wrapper=False)
        model.disable_input_require_grads()
        model.config.dtype = dtype
        if hasattr(model, "peft_config") and not self.is_quantized:  # merging would round the adapter away
            merge_layers(model)
        return model.eval() if towers else drop_towers(model.eval())

    def require_unchanged(self) -> None:
        if _sample(self.model) != self.sample:
            raise DraftsmithError("The model's weights have changed since this Decoder was made. Make a new one.")


def target_source(
    model: Any, tokenizer: Any, trust_remote_code: bool, name: str | None = None
) -> str | LoadedModel | None:
    """What the `model` and `tokenizer` arguments of the public interface stand for."""
    if model is not None and not isinstance(model, str | PathLike):
        return LoadedModel.of(model, tokenizer, name, trust_remote_code)
    if tokenizer is not None:
        raise DraftsmithError("tokenizer= goes with a loaded model. One that is named brings its own.")
    return fspath(model) if model else None


def either(target: Any, model: Any) -> Any:
    """The public interface takes a target under both names."""
    if target is not None and model is not None:
        raise DraftsmithError("target= and model= mean the same. Give one of them.")
    return model if target is None else target


def _unwrapped(model: Any) -> Any:
    if isinstance(model, nn.Module):
        model = extract_model_from_parallel(model, keep_torch_compile=False)
    if hasattr(model, "active_peft_config"):
        if model.active_peft_config.is_prompt_learning:
            raise DraftsmithError("A peft model that learns prompts or prefixes cannot be a target. Use LoRA.")
        model = model.get_base_model()
    if not (isinstance(model, PreTrainedModel) and model.can_generate()):
        raise DraftsmithError(
            f"The target is a Hub id, a folder or a causal language model of transformers, not {type(model).__name__}."
        )
    return model


def _sample(model: Any) -> list[list[float]]:
    """A few values of each weight, in one read for each device. Fused optimisers write without telling autograd."""
    by_device = defaultdict(list)
    for weight in model.parameters():
        by_device[weight.device].append(weight.data.flatten()[:4].float())
    return [torch.cat(values).nan_to_num().tolist() for values in by_device.values()]
