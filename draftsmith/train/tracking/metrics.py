"""A run's metrics: always `metrics.jsonl`, and TensorBoard or Weights & Biases when the recipe asks for them."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from draftsmith.errors import DraftsmithError
from draftsmith.files import write_text, writing
from draftsmith.train.recipe import Recipe
from draftsmith.train.tracking.wandb_run import check_login, wandb_run

FORMAT_VERSION = 1
METRICS = "metrics.jsonl"
_WANDB_ID = "wandb-run-id.txt"

Log = Callable[[int, dict[str, float]], None]  # A log takes a step and that step's figures.


def check_trackers(names: Sequence[str]) -> None:
    """Refuse a tracker that is not installed or not logged in, before any time is spent."""
    for name in names:
        if not find_spec(name):
            raise DraftsmithError(f"train.trackers names {name}, which is not installed. Run `pip install {name}`.")
    if "wandb" in names:
        check_login()


def read_metrics(file: Path) -> list[dict[str, Any]]:
    """Return the lines that are complete. A kill may have cut the last one short."""
    lines = []
    for line in file.read_bytes().splitlines() if file.exists() else ():
        with suppress(ValueError):
            lines.append(json.loads(line))
    return lines


@contextmanager
def metrics_log(folder: Path, recipe: Recipe, resumed_step: int) -> Iterator[Log]:
    """Open the logs. Steps after the checkpoint will be taken again, so their entries are dropped where possible."""
    file, trackers = folder / METRICS, {"tensorboard": _tensorboard, "wandb": _wandb}
    kept = [line for line in read_metrics(file) if line["step"] <= resumed_step] if resumed_step else []
    write_text(file, "".join(json.dumps(line) + "\n" for line in kept))

    with ExitStack() as stack:
        asked = (start for name, start in trackers.items() if name in recipe.train.trackers)
        logs = [stack.enter_context(start(folder, recipe, resumed_step)) for start in asked]

        def log(step: int, values: dict[str, float]) -> None:
            with writing(file), file.open("a") as lines:
                lines.write(json.dumps({"format_version": FORMAT_VERSION, "step": step, **values}) + "\n")
            for send in logs:
                send(step, values)

        yield log


@contextmanager
def _tensorboard(folder: Path, _: Recipe, resumed_step: int) -> Iterator[Log]:
    from torch.utils.tensorboard import SummaryWriter

    def log(step: int, values: dict[str, float]) -> None:
        for name, value in values.items():
            writer.add_scalar(name, value, step)
        writer.flush()

    with SummaryWriter(str(folder / "tensorboard"), purge_step=resumed_step + 1 if resumed_step else 0) as writer:
        yield log


@contextmanager
def _wandb(folder: Path, recipe: Recipe, resumed_step: int) -> Iterator[Log]:
    """Log to W&B, with our step as a column that the charts use as their axis.

    W&B's own step cannot serve, because W&B drops a row whose step is not the highest so far.
    """
    file, charted = folder / _WANDB_ID, set[str]()

    def log(step: int, values: dict[str, float]) -> None:
        for name in values.keys() - charted:
            run.define_metric(name, step_metric="step")
        charted.update(values)
        run.log(values | {"step": step})

    earlier = file.read_text(errors="ignore").strip("\0\n") if resumed_step and file.exists() else None
    with wandb_run("train", recipe.model_dump(), folder, earlier or None) as run:
        write_text(file, run.id + "\n")
        yield log
