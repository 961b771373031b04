"""Train speculative-decoding drafters for any Hugging Face language model, and measure the speedup.

The names in `__all__` are the public interface. Everything else may change between releases.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from draftsmith.version import __version__ as __version__

__all__ = [
    "Chunk",
    "Comparison",
    "Decoder",
    "Diagnosis",
    "DraftsmithError",
    "Estimate",
    "Evaluation",
    "Export",
    "Interval",
    "Recipe",
    "Refresh",
    "Result",
    "Stats",
    "Sweep",
    "compare_drafters",
    "diagnose",
    "estimate_speedup",
    "evaluate_drafter",
    "export_drafter",
    "monitor_drafter",
    "refresh_drafter",
    "sweep_drafters",
    "train_drafter",
]

if TYPE_CHECKING:
    from draftsmith.decode.decoder import Chunk, Decoder, Result
    from draftsmith.decode.stats import Stats
    from draftsmith.doctor.diagnosis import Diagnosis, diagnose
    from draftsmith.errors import DraftsmithError
    from draftsmith.evaluate.comparison import Comparison
    from draftsmith.evaluate.grid import Sweep
    from draftsmith.evaluate.results import Evaluation
    from draftsmith.health.watch import Interval
    from draftsmith.pipeline.comparing import compare_drafters
    from draftsmith.pipeline.estimate import Estimate, estimate_speedup
    from draftsmith.pipeline.evaluation import evaluate_drafter
    from draftsmith.pipeline.export import Export, export_drafter
    from draftsmith.pipeline.monitoring import monitor_drafter
    from draftsmith.pipeline.refresh.refreshing import Refresh, refresh_drafter
    from draftsmith.pipeline.sweep import sweep_drafters
    from draftsmith.pipeline.training import train_drafter
    from draftsmith.train.recipe import Recipe
else:
    # Imported on first use, so that `draftsmith --help` does not wait for torch.
    _HOMES = {
        "Chunk": "decode.decoder",
        "Comparison": "evaluate.comparison",
        "Decoder": "decode.decoder",
        "Diagnosis": "doctor.diagnosis",
        "DraftsmithError": "errors",
        "Estimate": "pipeline.estimate",
        "Evaluation": "evaluate.results",
        "Export": "pipeline.export",
        "Interval": "health.watch",
        "Recipe": "train.recipe",
        "Refresh": "pipeline.refresh.refreshing",
        "Result": "decode.decoder",
        "Stats": "decode.stats",
        "Sweep": "evaluate.grid",
        "compare_drafters": "pipeline.comparing",
        "diagnose": "doctor.diagnosis",
        "estimate_speedup": "pipeline.estimate",
        "evaluate_drafter": "pipeline.evaluation",
        "export_drafter": "pipeline.export",
        "monitor_drafter": "pipeline.monitoring",
        "refresh_drafter": "pipeline.refresh.refreshing",
        "sweep_drafters": "pipeline.sweep",
        "train_drafter": "pipeline.training",
    }

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
