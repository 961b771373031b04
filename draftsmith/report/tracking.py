"""Sending results to Weights & Biases, which happens only when asked for."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any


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
    import wandb

    project, group = os.environ.get("WANDB_PROJECT", "draftsmith"), folder.name if folder else None
    with wandb.init(project=project, job_type=job, config=config, dir=folder, group=group) as run:
        for entry in entries:
            run.log(_numbers(entry))
