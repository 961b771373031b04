"""Making a shallower or narrower model out of a larger one."""

import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from draftsmith.errors import DraftsmithError
from draftsmith.models.model import CausalLM


@torch.no_grad()
def important_layers(lm: CausalLM, sequences: Sequence[Sequence[int]], count: int) -> list[int]:
    """The layers that turn the residual stream furthest (block influence; ShortGPT, arXiv 2403.03853)."""
    total = lm.config.num_hidden_layers
    influence = torch.zeros(total)
    for tokens in sequences:
        streams = lm.forward_full([tokens], taps=range(total + 1)).tapped.float().unflatten(1, (total + 1, -1))
        influence += (1 - torch.cosine_similarity(streams[:, :-1], streams[:, 1:], dim=-1)).sum(dim=0).cpu()
    return sorted(influence.topk(count).indices.tolist())


def smaller_config(lm: CausalLM, kept: Sequence[int], intermediate_size: int | None) -> Any:
    settings = lm.config.to_dict()
    for key, value in settings.items():
        if isinstance(value, list) and len(value) == lm.config.num_hidden_layers and "layer" in key:
            settings[key] = [value[layer] for layer in kept]
    settings[lm.config.attribute_map.get("num_hidden_layers", "num_hidden_layers")] = len(kept)
    config = type(lm.config).from_dict(settings)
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
    source = lm.shallow_copy()
    prefix = next(name for name, part in lm.model.named_modules() if part is lm.layers)
    weights = source.state_dict()
    ranked: dict[int, Tensor] = {}
    for name, tensor in student.state_dict().items():
        layer = None
        if match := re.fullmatch(rf"{re.escape(prefix)}\.(\d+)\.(.*)", name):
            layer = kept[int(match[1])]
            name = f"{prefix}.{layer}.{match[2]}"
        weight = weights.get(name)
        if weight is not None and weight.shape != tensor.shape and layer is not None:
            ranked = ranked or _ranked_neurons(lm, kept, sequences)
            axis = next(axis for axis in range(weight.ndim) if weight.shape[axis] != tensor.shape[axis])
            if weight.shape[axis] == len(ranked.get(layer, ())):
                weight = weight.index_select(axis, ranked[layer][: tensor.shape[axis]].to(weight.device))
        if weight is None or weight.shape != tensor.shape:
            raise DraftsmithError(
                f"A {lm.config.model_type} model cannot be cut this way: {name} does not carry over. Leave out "
                "drafter.intermediate_size, or choose a fresh or an existing student."
            )
        tensor.copy_(weight)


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
