"""transformers' own decoding, to compare with."""

import time
from types import SimpleNamespace
from typing import Any

import torch

from draftsmith.models.loading.target import Target


def stock_model(target: Target) -> Any:
    """The target as transformers would load it, on the same weights, which saves their memory."""
    model = target.lm.shallow_copy()
    model.set_attn_implementation("sdpa")
    return model


def stock_tokens(model: Any, prompt: list[int], length: int, **options: Any) -> list[tuple[int, float]]:
    """The new tokens of a greedy `generate`, each with the time since the start at which it was ready."""
    tokens, started = [], time.perf_counter()

    def put(ids: torch.Tensor) -> None:
        tokens.extend((token, time.perf_counter() - started) for token in ids.flatten().tolist())

    ids, streamer = torch.tensor([prompt], device=model.device), SimpleNamespace(put=put, end=lambda: None)
    model.generate(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=length, do_sample=False, streamer=streamer, **options
    )
    return tokens[len(prompt) :]
