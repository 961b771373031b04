"""The defaults that follow the hardware and the budget."""

from collections.abc import Mapping
from typing import Any

from draftsmith.models.loading import Target
from draftsmith.train.recipe import Recipe
from draftsmith.train.recipe_file import with_override


def choose_defaults(recipe: Recipe, target: Target, ranks: int, stored: Mapping[str, Any] | None) -> dict[str, Any]:
    """Values by dotted key, for keys that the recipe leaves unset. `stored` are those of the run being resumed."""
    return dict(stored or {})


def with_defaults(recipe: Recipe, chosen: Mapping[str, Any]) -> Recipe:
    values = recipe.model_dump(exclude_unset=True)
    for key, value in chosen.items():
        values = with_override(values, key, value)
    return Recipe.parse(values, "recipe")
