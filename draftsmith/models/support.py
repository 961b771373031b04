"""Decides whether a model can be driven through tree attention, by trying it."""

from typing import Any

import torch

from draftsmith.errors import DraftsmithError
from draftsmith.models.cache import KVCache
from draftsmith.models.layout import Segment
from draftsmith.models.model import CausalLM


def check_architecture(name: str, config: Any) -> None:
    """Refuse, before its weights are fetched, a model that its config already rules out."""
    if config.is_encoder_decoder:
        raise DraftsmithError(f"{name} is an encoder-decoder model. Choose a decoder-only language model.")
    kinds = set(getattr(config.get_text_config(), "layer_types", None) or ())
    if others := kinds - {"full_attention", "sliding_attention"}:
        raise _refusal(name, config, f"has {', '.join(sorted(others))} layers, whose state cannot be rolled back")


@torch.no_grad()
def adopt(name: str, model: Any) -> CausalLM:
    """Wrap `model`, once a cached, branching, batched pass has reproduced the logits of its own forward pass."""
    if getattr(model, "_is_stateful", False):  # how older releases mark recurrent models
        raise _refusal(name, model.config, "has recurrent layers, whose state cannot be rolled back")
    if not model._can_set_attn_implementation():
        raise _refusal(name, model.config, "does not use transformers' attention interface, which draft trees need")

    if model.device.type == "meta":
        return CausalLM(model)

    tokens = [3, 1, 4, 1, 5]
    model.set_attn_implementation("eager")  # the only one that applies every family's soft cap and sinks
    expected = model(torch.tensor([tokens], device=model.device), use_cache=False).logits[0, -2:].float()
    lm, cache = CausalLM(model), KVCache(slots=2)
    try:
        lm([Segment(0, tokens[::-1]), Segment(1, tokens[:3])], cache)
        hidden = lm([Segment(1, [2, *tokens[3:]], parents=[-1, -1, 1])], cache).hidden[1:]
    except TypeError as error:
        raise _refusal(name, model.config, "does not pass extra arguments on to its attention function") from error
    error_ratio = (lm.output(hidden).to(expected) - expected).norm() / expected.norm()
    exact = lm.dtype == torch.float32 and not getattr(model, "is_quantized", False)
    if not error_ratio < (1e-3 if exact else 0.2):
        raise _refusal(name, model.config, "gives other logits under tree attention than in its own forward pass")
    return lm


def _refusal(name: str, config: Any, reason: str) -> DraftsmithError:
    return DraftsmithError(
        f"{name} ({config.model_type}) {reason}. Choose a decoder-only model with full or sliding-window attention."
    )
