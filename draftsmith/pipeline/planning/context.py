"""The defaults that prepare a drafter for the context that it is to serve."""

from draftsmith.data.records.traffic import Traffic
from draftsmith.formats import USUAL_ENGINE
from draftsmith.heads.base import LayerOptions
from draftsmith.pipeline.planning.plan import is_servable
from draftsmith.train.recipe import Data, Recipe

# A short run cannot teach a head to ignore unrelated turns, so it sees few of them. The wider window is the one with
# which other toolkits train on GPUs.
_CPU_WINDOW, GPU_WINDOW = 512, 2048


def for_its_context(recipe: Recipe, traffic: Traffic, on_gpu: bool) -> Recipe:
    """Set the context from logs, the room for long examples, and a window if the recipe's engines can run one."""
    usual, window = Data().max_length, GPU_WINDOW if on_gpu else _CPU_WINDOW
    if (recipe.max_context or 0) > usual:
        recipe = recipe.with_unset({"data.max_length": recipe.max_context})
    elif (logged := (traffic.prompt_tokens or 0) + (traffic.answer_tokens or 0)) > usual:
        recipe = recipe.with_unset({"max_context": logged})
    if recipe.init_from or not isinstance(recipe.options, LayerOptions) or (recipe.max_context or 0) <= window:
        return recipe
    formats = recipe.formats or [USUAL_ENGINE] * is_servable(recipe, [USUAL_ENGINE])
    windowed = recipe.with_unset({"drafter.sliding_window": window})
    return windowed if is_servable(windowed, formats) else recipe
