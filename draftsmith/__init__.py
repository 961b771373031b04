"""Train speculative-decoding drafters for any Hugging Face language model, and measure the speedup.

The names in `__all__` are the public interface. Everything else may change between releases.
"""

from importlib import import_module
from typing import Any

# Imported on first use, so that `draftsmith --help` does not wait for torch.
_HOMES = {
    "Chunk": "decode.decoder",
    "Decoder": "decode.decoder",
    "DraftsmithError": "errors",
    "Evaluation": "evaluate.results",
    "Export": "pipeline.export",
    "Recipe": "train.recipe",
    "Result": "decode.decoder",
    "Stats": "decode.stats",
    "evaluate_drafter": "evaluate.run",
    "export_drafter": "pipeline.export",
    "train_drafter": "pipeline.run",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
