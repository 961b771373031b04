"""A drafter's settings without what should stay on this machine: paths, and text from its training."""

from contextlib import suppress
from typing import Any

from huggingface_hub import try_to_load_from_cache
from huggingface_hub.errors import HFValidationError

from draftsmith.data.chat.template import ChatOptions
from draftsmith.distill.students import CUT, FRESH
from draftsmith.formats.folder import CONFIG, DrafterConfig
from draftsmith.models.loading.checkpoint import hub_parts
from draftsmith.progress import log
from draftsmith.train.recipe import Recipe

_WITHHELD = "(local)"


def _public_name(name: str) -> str:
    """A moved folder looks like a Hub id, so only a name that was fetched from the Hub is taken for one."""
    repo, revision = hub_parts(name)
    with suppress(HFValidationError):
        if name in (CUT, FRESH) or isinstance(try_to_load_from_cache(repo, CONFIG, revision=revision), str):
            return name
    return _WITHHELD


def publishable_config(config: DrafterConfig) -> DrafterConfig:
    options = config.options | (
        {"student": _public_name(config.options["student"])} if "student" in config.options else {}
    )
    switches = {key: value for key, value in config.chat.template_args.items() if isinstance(value, bool | int | float)}
    if (chat := ChatOptions(template_args=switches, image_args=config.chat.image_args)) != config.chat:
        log("The text in the drafter's chat settings, such as its system prompt, is left out of what is published.")
    return config.model_copy(update={"options": options, "chat": chat})


def publishable_recipe(recipe: Recipe, target: str) -> dict[str, Any]:
    data = recipe.data.model_dump(mode="json", exclude={"cache_dir", "test_source"}, exclude_defaults=True)
    # A Hub dataset cannot be told from a folder that has been moved, so no source is named.
    data |= {"sources": [_WITHHELD] * len(recipe.data.sources)} if recipe.data.sources else {}
    drafter = recipe.drafter | (
        {"student": _public_name(recipe.drafter["student"])} if "student" in recipe.drafter else {}
    )
    content = recipe.model_dump(
        mode="json", include={"seed", "max_context", "train", "target_adapter"}, exclude_defaults=True
    )
    origin = {"init_from": _public_name(recipe.init_from)} if recipe.init_from else {}
    return {"target": target, "method": recipe.method, **origin, "data": data, "drafter": drafter, **content}
