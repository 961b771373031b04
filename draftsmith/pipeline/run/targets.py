"""A run's target, which teaches in the fastest dtype and is then measured as the user will load it."""

import gc
import time
from collections.abc import Mapping
from typing import Any

from draftsmith.models.fast_paths.arithmetic import prefers_bfloat16
from draftsmith.models.loading.checkpoint import lineage, load_config
from draftsmith.models.loading.in_memory import LoadedModel
from draftsmith.models.loading.outline import outline_config
from draftsmith.models.loading.quantization import stored_quantization
from draftsmith.models.loading.target import Target
from draftsmith.options.loading import Loading
from draftsmith.pipeline.teachers import load_for, pointing_to_a_server
from draftsmith.progress import log
from draftsmith.timesheet import spent_on
from draftsmith.train.distributed.ranks import Ranks
from draftsmith.train.recipe import Recipe

TEACHING_DTYPE = "data.dtype"


def teaching_defaults(
    recipe: Recipe, loaded_model: LoadedModel | None, stored: Mapping[str, Any] | None
) -> dict[str, Any]:
    """Return the recipe key that makes the target teach in bfloat16, or no key if it should not.

    A run that has already begun keeps its `stored` choice.
    """
    if stored is not None:
        return {key: value for key, value in stored.items() if key == TEACHING_DTYPE}
    loading, device = recipe.loading, recipe.loading.torch_device()
    is_plain = not (loaded_model or loading.quantization or loading.device_map or loading.tensor_parallel_size > 1)
    if {TEACHING_DTYPE, "loading.dtype"} & recipe.given().keys() or device.type != "cpu" or not is_plain:
        return {}
    if is_served := bool(recipe.teacher.endpoints):
        config = outline_config(lineage(recipe.target)[0])
    else:
        with pointing_to_a_server():
            config = load_config(recipe.target, loading.trust_remote_code)
    width = getattr(config.get_text_config(), "hidden_size", 0)
    is_quantized = stored_quantization(config) and not is_served
    return {TEACHING_DTYPE: "bfloat16"} if prefers_bfloat16(device, width) and not is_quantized else {}


def teaching_loading(recipe: Recipe, loading: Loading) -> Loading:
    teaching = loading.model_copy(update={"dtype": recipe.data.dtype or loading.dtype})
    return loading if teaching.torch_dtype() == loading.torch_dtype() else teaching


class Targets:
    """Loads the target either for teaching or for measuring.

    It holds only one of the two at a time, since either may fill the memory. Often they are the same model.
    """

    def __init__(
        self, recipe: Recipe, ranks: Ranks, loaded_model: LoadedModel | None, defaults: Mapping[str, Any]
    ) -> None:
        self.recipe, self.defaults, self.loaded_model, self.replicas = (
            recipe,
            dict(defaults),
            loaded_model,
            ranks.replicas,
        )
        self.loading = recipe.loading
        if ranks.size > 1 and self.loading.device == "auto":
            self.loading = self.loading.model_copy(update={"device": ranks.device})
        self._teaching = teaching_loading(recipe.with_unset(defaults), self.loading)
        self.reloading_seconds = 0.0  # This estimates how long the switch from teaching to measuring will take.
        self._held: tuple[Loading, Target] | None = None
        if loaded_model:
            log(
                f"The drafter will record {loaded_model.name} as its target. "
                "If yours is saved elsewhere, set `target` to that."
            )
        elif recipe.teacher.endpoints:
            log(f"Loading the embedding, the final norm and the output layer of {recipe.target}.")
        else:
            log(f"Loading {recipe.target}.")

    def teaching(self) -> Target:
        return self._loaded(self._teaching)

    def measured(self) -> Target:
        """Return the target as the user will load it. The caller must first drop its references to the other."""
        return self._loaded(self.loading)

    @spent_on("loading")
    def _loaded(self, loading: Loading) -> Target:
        if self._held and self._held[0] != loading:
            self._held = None
            gc.collect()
        if not self._held:
            started = time.monotonic()
            self._held = loading, load_for(self.recipe, loading, self.loaded_model, self.replicas)
            self.reloading_seconds = 0.0 if loading == self.loading else time.monotonic() - started
        return self._held[1]
