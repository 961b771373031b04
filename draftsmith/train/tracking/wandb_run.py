"""The Weights & Biases run that receives our figures. It is the caller's active run, or else a new one."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

from draftsmith.errors import DraftsmithError, first_line

_FAILED, _KILLED = 1, 255  # These are the exit codes that W&B understands.


def check_login() -> None:
    import wandb

    if _active_run() or wandb.setup().settings.mode in ("offline", "dryrun", "disabled"):
        return
    try:
        wandb.login()
    except wandb.Error as error:
        wandb.teardown()  # Without this, W&B would ignore a variable that a notebook sets afterwards.
        raise DraftsmithError(f"Weights & Biases: {error} Run `wandb login`, or set WANDB_MODE=offline.") from error


@contextmanager
def wandb_run(job: str, config: dict[str, Any], folder: Path | None, run_id: str | None = None) -> Iterator[Any]:
    """Yield a W&B run. A `run_id` that W&B knows is continued. The caller's run stays open and keeps its settings."""
    import wandb

    if run := _active_run():
        run.config.update({f"draftsmith_{job}": config}, allow_val_change=True)
        yield run
        return
    # An argument would override its environment variable, so each variable is read here first.
    try:
        run = wandb.init(
            project=os.environ.get("WANDB_PROJECT") or "draftsmith",
            group=os.environ.get("WANDB_RUN_GROUP") or (folder.resolve().name if folder else None),
            job_type=os.environ.get("WANDB_JOB_TYPE") or job,
            dir=os.environ.get("WANDB_DIR") or folder,
            id=os.environ.get("WANDB_RUN_ID") or run_id,
            resume=cast(Any, os.environ.get("WANDB_RESUME") or "allow"),  # wandb validates this value itself.
            config=config,
        )
    except wandb.Error as error:
        raise DraftsmithError(
            f"Weights & Biases could not start a run: {first_line(error)}. Set WANDB_MODE=offline, or if the run was "
            "deleted there, set WANDB_RUN_ID to a new id."
        ) from error
    try:  # The run's own context manager would print a traceback.
        yield run
    except BaseException as error:
        run.finish(_KILLED if isinstance(error, KeyboardInterrupt) else _FAILED)
        raise
    run.finish()


def _active_run() -> Any:
    """Return the caller's active run, if any.

    A run started with `reinit="create_new"` is not `wandb.run`, but `wandb.init` would still return it.
    """
    import wandb

    return wandb.run or wandb.setup().most_recent_active_run
