"""Making a shallower or narrower model out of a larger one."""

import re
from collections.abc import Sequence
from typing import Any

import torch
from huggingface_hub.errors import StrictDataclassError
from torch import Tensor, nn
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

from draftsmith.errors import DraftsmithError, first_line
from draftsmith.models.loading.multimodal import backbone_of
from draftsmith.models.loading.quantization import quantization_of
from draftsmith.models.loading.target import Target
from draftsmith.models.model import CausalLM
from draftsmith.models.sizes import RECURRENT_TYPES
from draftsmith.options.loading import Loading

_BY_LAYER = re.compile("layer|_limits$|_pattern$|intermediate_size")  # keys that may hold a value for each layer
_LAYER_INDICES = {"moe_layers", "mlp_only_layers", "attn_layer_indices", "full_attn_idxs"}  # keys that list some layers
# Gemma's weights with a slice for each layer, and the axis that they lie along.
_PER_LAYER_INPUTS = {"embed_tokens_per_layer.weight": 1, "per_layer_model_projection.weight": 0}


@torch.no_grad()
def layer_influence(lm: CausalLM, sequences: Sequence[Sequence[int]]) -> Tensor:
    """[layers]: how far each turns the residual stream (block influence; ShortGPT, arXiv 2403.03853)."""
    total = lm.config.num_hidden_layers
    influence = torch.zeros(total)
    for tokens in sequences:
        streams = lm.forward_full([tokens], taps=range(total + 1)).tapped.float().unflatten(1, (total + 1, -1))
        influence += (1 - torch.cosine_similarity(streams[:, :-1], streams[:, 1:], dim=-1)).sum(dim=0).cpu()
    return influence


def check_derivable(target: Target | None, loading: Loading, cut: bool) -> None:
    """Refuse a target, loaded or not yet, of which no smaller model can be made, or none that keeps its weights."""
    stored = target.lm.model.config if target else None
    if quantization_of(stored, loading) or (target and target.loaded_model and target.loaded_model.is_quantized):
        raise DraftsmithError("A student cannot be derived from a quantized target. Name one in drafter.student.")
    if target is None:
        return
    lm, config, reason = target.lm, target.lm.config, None
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        reason = "transformers has no class for its language model alone, so a student could not be saved"
    elif len(lm.layers) != config.num_hidden_layers:
        reason = "its layers are not one stack"
    elif cut and getattr(config, "num_kv_shared_layers", None):
        reason = "its last layers have no keys of their own, and read those of layers that a cut would drop"
    if reason:
        raise _underivable(lm, reason)


def _underivable(lm: CausalLM, reason: str) -> DraftsmithError:
    return DraftsmithError(
        f"A student cannot be derived from a {lm.config.model_type} model: {reason}. Name a small model of its family "
        "in drafter.student, or train a head."
    )


def with_attention(lm: CausalLM, kept: Sequence[int], influence: Tensor) -> list[int]:
    """A hybrid's student needs an attention layer, and Gemma 4's must end in a full one."""
    kinds, gemma4 = getattr(lm.config, "layer_types", None) or [], "gemma4" in lm.config.model_type
    full = [layer for layer, kind in enumerate(kinds) if kind in ("full_attention", "hybrid")]
    if gemma4:
        full = [layer for layer in full if layer >= kept[-1]]
    if not full or set(full) & set(kept) or not (gemma4 or set(kinds) & set(RECURRENT_TYPES)):
        return list(kept)
    weakest = min(kept, key=influence.__getitem__)
    return sorted({*kept, max(full, key=influence.__getitem__)} - {weakest})


def smaller_config(lm: CausalLM, kept: Sequence[int], intermediate_size: int | None) -> Any:
    settings, total = lm.config.to_dict(), lm.config.num_hidden_layers
    for key, value in settings.items():
        if isinstance(value, list) and len(value) == total and _BY_LAYER.search(key):
            settings[key] = [value[layer] for layer in kept]
    if overrides := {int(layer): own for layer, own in (settings.get("per_layer_config") or {}).items()}:
        settings["per_layer_config"] = {at: overrides[layer] for at, layer in enumerate(kept) if layer in overrides}
    for key in settings.keys() & _LAYER_INDICES:
        settings[key] = settings[key] and [at for at, layer in enumerate(kept) if layer in settings[key]]
    if "num_kv_shared_layers" in settings:
        settings["num_kv_shared_layers"] = 0
    if dense := settings.get("first_k_dense_replace"):
        settings["first_k_dense_replace"] = sum(layer < dense for layer in kept)
    settings[lm.config.attribute_map.get("num_hidden_layers", "num_hidden_layers")] = len(kept)
    try:
        config = type(lm.config).from_dict(settings)
    except (ValueError, StrictDataclassError) as error:
        raise _underivable(lm, f"its config refuses these layers ({first_line(error.__cause__ or error)})") from error
    if intermediate_size:
        full = getattr(config, "intermediate_size", None)
        if not isinstance(full, int) or intermediate_size > full:
            raise DraftsmithError(
                f"drafter.intermediate_size must be at most the intermediate_size of the target's config, which is "
                f"{full or 'not there'}. Lower it or leave it out."
            )
        config.intermediate_size = intermediate_size
    return config


@torch.no_grad()
def copy_weights(lm: CausalLM, student: Any, kept: Sequence[int], sequences: Sequence[Sequence[int]]) -> None:
    prefix = next(name for name, part in lm.backbone.named_modules() if part is lm.layers)
    weights = _by_role(lm.shallow_copy())
    narrowed = getattr(student.config, "intermediate_size", None) != getattr(lm.config, "intermediate_size", None)
    ranked: dict[int, Tensor] = {}
    for name, tensor in _by_role(student).items():
        layer = None
        if match := re.fullmatch(rf"{re.escape(prefix)}\.(\d+)\.(.*)", name):
            layer = kept[int(match[1])]
            name = f"{prefix}.{layer}.{match[2]}"
        weight = weights.get(name)
        if weight is not None and (axis := _PER_LAYER_INPUTS.get(name)) is not None:
            slices = weight.unflatten(axis, (lm.config.num_hidden_layers, -1))
            weight = slices.index_select(axis, torch.tensor(kept, device=weight.device)).flatten(axis, axis + 1)
        if narrowed and weight is not None and weight.shape != tensor.shape and layer is not None:
            ranked = ranked or _ranked_neurons(lm, kept, sequences)
            axis = next(axis for axis in range(weight.ndim) if weight.shape[axis] != tensor.shape[axis])
            if weight.shape[axis] == len(ranked.get(layer, ())):
                weight = weight.index_select(axis, ranked[layer][: tensor.shape[axis]].to(weight.device))
        if weight is None or weight.shape != tensor.shape:
            raise DraftsmithError(
                f"A {lm.config.model_type} model cannot be cut this way: {name} does not carry over, since "
                + (
                    "only gated MLPs can be narrowed. Leave out drafter.intermediate_size, or choose"
                    if narrowed
                    else "a layer's kind or size depends on its place in the stack. Choose"
                )
                + " a fresh or an existing student."
            )
        tensor.copy_(weight)


def _by_role(model: Any) -> dict[str, Tensor]:
    """Its weights under names that a multimodal model and its language model alone have in common."""
    backbone = backbone_of(model)
    inside = next(name for name, part in model.named_modules() if part is backbone) + "."
    outer = {f"/{name}": weight for name, weight in model.state_dict().items() if not name.startswith(inside)}
    return backbone.state_dict() | {re.sub("^/language_model.", "/", name): weight for name, weight in outer.items()}


def _ranked_neurons(lm: CausalLM, layers: Sequence[int], sequences: Sequence[Sequence[int]]) -> dict[int, Tensor]:
    """Each MLP's neurons by how much they add to the residual stream, most first."""
    lm = CausalLM(lm.shallow_copy())  # whose layers are the stock ones, which hooks can watch
    size = lm.config.intermediate_size
    energy = {layer: torch.zeros(size) for layer in layers}
    downs: dict[int, Any] = {}
    for layer in layers:
        for part in lm.layers[layer].get_submodule("mlp").children() if hasattr(lm.layers[layer], "mlp") else ():
            if getattr(getattr(part, "weight", None), "shape", None) == (lm.width, size):
                downs[layer] = part

    def watch(layer: int) -> Any:
        def add(_: nn.Module, inputs: tuple[Tensor]) -> None:
            energy[layer] += inputs[0].float().square().flatten(end_dim=-2).sum(dim=0).cpu()

        return downs[layer].register_forward_pre_hook(add)

    hooks = [watch(layer) for layer in downs]
    for tokens in sequences:
        lm.forward_full([tokens])
    for hook in hooks:
        hook.remove()
    return {
        layer: (energy[layer].sqrt() * down.weight.float().norm(dim=0).cpu()).argsort(descending=True)
        for layer, down in downs.items()
    }
