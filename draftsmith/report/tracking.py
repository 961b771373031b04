"""Sending results to Weights & Biases, which happens only when asked for."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from draftsmith.train.tracking.wandb_run import wandb_run


def _numbers(content: Mapping[str, Any], prefix: str = "") -> dict[str, float]:
    found: dict[str, float] = {}
    for key, value in content.items():
        if isinstance(value, Mapping):
            found |= _numbers(value, f"{prefix}{key}/")
        elif isinstance(value, int | float):
            found[prefix + key] = value
    return found


def send_results(job: str, config: dict[str, Any], entries: Sequence[Mapping[str, Any]], folder: Path | None) -> None:
    """Only the numbers of each entry go, so no prompt or answer leaves the machine."""
    with wandb_run(job, config, folder) as run:
        for entry in entries:
            run.log(_numbers(entry))
