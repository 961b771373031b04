"""A run's metrics: always `metrics.jsonl`, and accelerate's trackers when the recipe asks for them."""

import json
import os
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from accelerate.tracking import TensorBoardTracker, WandBTracker

from draftsmith.errors import DraftsmithError
from draftsmith.files import write_text, writing
from draftsmith.train.recipe import Recipe

FORMAT_VERSION = 1
METRICS = "metrics.jsonl"


def check_trackers(names: Sequence[str]) -> None:
    """Report what a tracker lacks before any time is spent."""
    for name in names:
        if not find_spec(name):
            raise DraftsmithError(f"train.trackers names {name}, which is not installed. Run `pip install {name}`.")
    if "wandb" in names and os.environ.get("WANDB_MODE") not in ("offline", "disabled"):
        import wandb

        try:
            wandb.login()
        except wandb.Error as error:
            raise DraftsmithError(f"Weights & Biases: {error} Run `wandb login`, or set WANDB_MODE=offline.") from error


class MetricsLog:
    def __init__(self, folder: Path, recipe: Recipe, resumed_step: int) -> None:
        self.file = folder / METRICS
        # Steps after the checkpoint are about to be taken again, and a kill may have cut the last line short.
        lines = self.file.read_text().splitlines(keepends=True) if resumed_step and self.file.exists() else []
        kept = [line for line in lines if line.endswith("\n") and json.loads(line)["step"] <= resumed_step]
        write_text(self.file, "".join(kept))

        self.trackers: list[Any] = []
        if "tensorboard" in recipe.train.trackers:
            self.trackers.append(TensorBoardTracker("tensorboard", folder))
        if "wandb" in recipe.train.trackers:
            project = os.environ.get("WANDB_PROJECT", "draftsmith")
            self.trackers.append(WandBTracker(project, dir=folder, group=folder.name, config=recipe.model_dump()))
        for tracker in self.trackers:
            tracker.start()

    def log(self, step: int, values: dict[str, float]) -> None:
        with writing(self.file), self.file.open("a") as lines:
            lines.write(json.dumps({"format_version": FORMAT_VERSION, "step": step, **values}) + "\n")
        for tracker in self.trackers:
            tracker.log(values, step=step)

    def close(self) -> None:
        for tracker in self.trackers:
            tracker.finish()
