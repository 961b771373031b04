"""A target of which only the outer layers are loaded: the embedding, the final norm and the output layer.

That is all that a head borrows, and all that is needed to rebuild the target's distribution from its hidden states.
The decoder layers stay on the meta device, where they give the model's shape and take no memory.
"""

import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationConfig

from draftsmith.errors import DraftsmithError
from draftsmith.models.attention.interface import Attention
from draftsmith.models.loading.checkpoint import fetching, lineage, load_tokenizer
from draftsmith.models.loading.dequantize import UnknownFormat, dequantized
from draftsmith.models.loading.identity import Identity, digest, tokenizer_digest
from draftsmith.models.loading.outline import outline, outline_config
from draftsmith.models.loading.quantization import quantization_of
from draftsmith.models.loading.shards import Shards
from draftsmith.models.loading.target import Target, named, target_of
from draftsmith.models.loading.weights import is_outside_the_language_model
from draftsmith.models.model import CausalLM, Features
from draftsmith.models.vision import ImageInputs
from draftsmith.options.loading import Loading

# A checkpoint names these modules as its family's class does, or else in one of these ways.
_EMBEDDING = "embed_tokens", "embed_in", "wte", "word_embeddings", "tok_embeddings", "embeddings", "embedding", "embed"
_NORM = "norm", "ln_f", "final_layernorm", "final_layer_norm", "final_norm", "norm_f"
_OUTPUT = "lm_head", "embed_out", "output_layer", "output", "head"
_IN_A_LAYER = re.compile(r"\.\d+(\.|$)")


class OuterLayers(CausalLM):
    """It answers every question about the model's shape, embeds tokens and computes logits, but cannot run."""

    has_layers = False

    def _take_over(self) -> None:
        """The layers never run, so they need no attention function of ours."""

    def forward(
        self,
        tokens: Tensor,
        attention: Attention,
        taps: Sequence[int] = (),
        positions: Tensor | None = None,
        images: ImageInputs | None = None,
    ) -> Features:
        raise DraftsmithError("This needs the target's layers, and only a server has them. Run it without --endpoint.")


def load_outer_layers(name: str, loading: Loading) -> Target:
    """Load the outer layers of any language model, downloading only the shards that hold them.

    On the meta device no weight is read.
    """
    checkpoint, *adapters = lineage(name)
    if (adapters or checkpoint.has_adapter) and loading.device != "meta":
        raise DraftsmithError(f"{name} is an adapter, and a served target must be a whole model. Merge it first.")
    tokenizer, config = load_tokenizer(name, loading.trust_remote_code), outline_config(checkpoint)
    if config.is_encoder_decoder:
        raise DraftsmithError(f"{name} is an encoder-decoder model. Choose a decoder-only language model.")
    with fetching(name):
        lm = OuterLayers(outline(config, loading.torch_dtype()))
        if checkpoint.has("generation_config.json"):
            lm.model.generation_config = GenerationConfig.from_pretrained(checkpoint.folder)
    weights = None
    if loading.device != "meta":
        _fill(lm, shards := Shards(checkpoint), loading.torch_device(), quantization_of(config, Loading()))
        weights = shards.digest()
    known = named(name, adapters[-1] if adapters else checkpoint)
    known["fingerprint"] = digest(weights, tokenizer_digest(tokenizer))
    # A replayed round has no pass of the target in it, and is too short to be worth capturing.
    return target_of(lm.requires_grad_(False), tokenizer, known, loading.model_copy(update={"execution": "eager"}))


def load_shape(name: str) -> Target:
    """Return a target on the meta device, from its `config.json` alone. It has no tokenizer and no fingerprint."""
    checkpoint, loading = lineage(name)[0], Loading(dtype="bfloat16").shapes_only()
    with fetching(name):
        lm = OuterLayers(outline(outline_config(checkpoint), loading.torch_dtype()))
    sizes = {"hidden_size": lm.width, "num_layers": lm.config.num_hidden_layers, "vocab_size": lm.vocab_size}
    identity = Identity(**named(name, checkpoint), fingerprint="", tokenizer="", **sizes)
    return Target(lm.requires_grad_(False), None, identity, frozenset(), loading)


@torch.no_grad()
def _fill(lm: OuterLayers, shards: Shards, device: torch.device, quantization: dict[str, Any]) -> None:
    model, dtype, name = lm.model, lm.dtype, shards.checkpoint.name

    def stored(module: nn.Module, usual: Sequence[str]) -> str | None:
        own = next(path for path, part in model.named_modules() if part is module).rpartition(".")[2]
        return _find_module(shards, [own, *usual])

    def parameter(tensor: Tensor) -> nn.Parameter:
        return nn.Parameter(tensor.to(device, dtype, copy=True).contiguous(), requires_grad=False)

    def matrix(module: str | None, role: str) -> tuple[nn.Parameter, Tensor | None]:
        if module is None:
            raise DraftsmithError(f"The {role} of {name} is not under any name that we know. {_rename(role)}")
        tensors = shards.tensors_of(module)
        try:
            weight = dequantized(tensors, lm.width, quantization)
        except UnknownFormat:
            raise DraftsmithError(
                f"The {role} of {name} is quantized in a format that we cannot read ({', '.join(tensors)}). Leave "
                f"{module} out when you quantize."
            ) from None
        if weight.ndim != 2 or weight.shape[1] != lm.width or len(weight) < lm.vocab_size:
            raise DraftsmithError(
                f"{module} of {name} has the shape {list(weight.shape)}, and its config.json says "
                f"{[lm.vocab_size, lm.width]}. Save the config that belongs to these weights."
            )
        return parameter(weight[: lm.vocab_size]), tensors.get("bias")

    embedding, output = model.get_input_embeddings(), model.get_output_embeddings()
    is_tied = output.weight is embedding.weight
    # Gemma keeps its embedding scale in a buffer that no checkpoint holds, and the family's initialiser restores it.
    for key, buffer in embedding.named_buffers():
        setattr(embedding, key, torch.empty_like(buffer, device=device))
        lm.backbone._init_weights(embedding)
    embedding.weight, _ = matrix(stored(embedding, _EMBEDDING), "embedding")

    # A tied output layer may be missing from the checkpoint. If it is there, an engine still uses the embedding.
    module = stored(output, _OUTPUT)
    if is_tied or (module is None and getattr(model.config, "stands_in", False)):
        output.weight = embedding.weight
        bias = shards.tensors_of(module).get("bias") if module and output.bias is not None else None
    else:
        output.weight, bias = matrix(module, "output layer")
    output.bias = parameter(bias[: lm.vocab_size]) if bias is not None and bias.any() else None

    if (norm := lm.final_norm) and (expected := dict(norm.named_parameters())):
        tensors = shards.tensors_of(stored(norm, _NORM) or "")
        if "weight" not in tensors or tensors["weight"].shape != expected["weight"].shape:
            raise DraftsmithError(f"The final norm of {name} is not under any name that we know. {_rename('norm')}")
        for key, shaped in expected.items():
            setattr(norm, key, parameter(tensors.get(key, torch.zeros(shaped.shape))))


def _find_module(shards: Shards, names: Sequence[str]) -> str | None:
    """Return the outermost module of the language model whose path ends in the first of `names` that occurs."""
    modules = {tensor.rpartition(".")[0] for tensor in shards.files if not _IN_A_LAYER.search(tensor)}
    paths = sorted(
        (path for path in modules if not is_outside_the_language_model(path)), key=lambda path: (len(path), path)
    )
    return next((path for name in names for path in paths if path.rpartition(".")[2] == name), None)


def _rename(role: str) -> str:
    usual = {"embedding": "model.embed_tokens", "output layer": "lm_head", "norm": "model.norm"}[role]
    return f"Give --target a copy in which it is called {usual}.weight."
