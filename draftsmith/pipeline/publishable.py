"""A drafter's settings without what should stay on this machine: paths, and text from its training."""

from pathlib import Path
from typing import Any

from draftsmith.data.chat import ChatOptions
from draftsmith.formats.folder import Card
from draftsmith.train.recipe import Recipe

_WITHHELD = "(local)"


def _public_name(name: str) -> str:
    """Only what can be a Hub id and is no path here. A file that has been moved still has its suffix."""
    path = Path(name).expanduser()
    is_id = name.count("/") == 1 and not path.is_absolute() and not name.startswith((".", "~")) and not path.exists()
    return name if name in ("cut", "fresh") or (is_id and not path.suffix[1:].isalpha()) else _WITHHELD


def publishable_card(card: Card) -> Card:
    options = card.options | ({"student": _public_name(card.options["student"])} if "student" in card.options else {})
    return card.model_copy(update={"options": options, "chat": ChatOptions(template_args=card.chat.template_args)})


def publishable_recipe(recipe: Recipe, target: str) -> dict[str, Any]:
    data = recipe.data.model_dump(mode="json", exclude={"cache_dir"}, exclude_defaults=True)
    # A Hub dataset cannot be told from a folder that has been moved, so no source is named.
    data |= {"sources": [_WITHHELD] * len(recipe.data.sources)} if recipe.data.sources else {}
    drafter = recipe.drafter | (
        {"student": _public_name(recipe.drafter["student"])} if "student" in recipe.drafter else {}
    )
    content = recipe.model_dump(mode="json", include={"seed", "train", "target_adapter"}, exclude_defaults=True)
    origin = {"init_from": _public_name(recipe.init_from)} if recipe.init_from else {}
    return {"target": target, "method": recipe.method, **origin, "data": data, "drafter": drafter, **content}
