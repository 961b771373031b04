"""The caller's callbacks, which are transformers `TrainerCallback`s or plain functions of a step's metrics."""

from collections.abc import Sequence
from typing import Any

from transformers.trainer_callback import PrinterCallback, TrainerCallback, TrainerControl, TrainerState

from draftsmith.errors import DraftsmithError
from draftsmith.train.checkpoints import Position
from draftsmith.train.recipe import Recipe

STOP, EVALUATE, SAVE = "should_training_stop", "should_evaluate", "should_save"


class Callbacks:
    """Runs the callbacks on every rank. They get the recipe where `Trainer` would pass its training arguments."""

    def __init__(self, callbacks: Sequence[Any] = (), is_main: bool = True) -> None:
        made = [callback() if isinstance(callback, type) else callback for callback in callbacks]
        if wrong := [
            callback for callback in made if not (isinstance(callback, TrainerCallback) or callable(callback))
        ]:
            raise DraftsmithError(f"A callback is a TrainerCallback or a function, not {type(wrong[0]).__name__}.")
        for kind in map(type, made):
            if kind.__module__.startswith("transformers.") and kind not in (TrainerCallback, PrinterCallback):
                raise DraftsmithError(
                    f"{kind.__name__} needs a Trainer's arguments. Write a TrainerCallback, or set train.trackers."
                )
        self._objects = [callback for callback in made if isinstance(callback, TrainerCallback)]
        self._functions = [callback for callback in made if not isinstance(callback, TrainerCallback)]
        self._state = TrainerState(is_local_process_zero=is_main, is_world_process_zero=is_main)
        self._context: dict[str, Any] = {}
        self._recipe: Recipe | None = None
        self.control = TrainerControl()

    def begin(self, recipe: Recipe, position: Position, **context: Any) -> None:
        """Announce the start of training. `context` is passed to every event as keyword arguments."""
        self._recipe, self._context = recipe, context
        self.fire("on_train_begin", position)

    def end(self, position: Position) -> None:
        """Announce the end of training, and release the drafter and the optimiser to free memory for measuring."""
        self.fire("on_train_end", position)
        self._context = {}

    def fire(self, event: str, position: Position, **keywords: Any) -> None:
        self._state.global_step, self._state.max_steps = position.step, position.steps
        for callback in self._objects:
            returned = getattr(callback, event)(self._recipe, self._state, self.control, **self._context, **keywords)
            self.control = returned or self.control

    def listen_to(self, event: str) -> bool:
        return any(getattr(type(callback), event) is not getattr(TrainerCallback, event) for callback in self._objects)

    def log(self, position: Position, values: dict[str, float]) -> None:
        if self._objects:
            self._state.log_history.append(values | {"step": position.step})
        self.fire("on_log", position, logs=dict(values))
        for function in self._functions:
            function(values | {"step": position.step})

    def requests(self) -> set[str]:
        """Return what the callbacks have requested through `control` since the last call."""
        asked = {name for name in (STOP, EVALUATE, SAVE) if getattr(self.control, name)}
        self.control = TrainerControl()
        return asked
