"""Loading a multimodal model's processor."""

from collections.abc import Callable
from functools import partial
from typing import Any

import transformers

from draftsmith.data.images.image import INSTALL
from draftsmith.data.images.processor import Processor
from draftsmith.errors import DraftsmithError, first_line
from draftsmith.models.loading.checkpoint import fetching, lineage

_FILES = "processor_config.json", "preprocessor_config.json"


def processor_for(name: str, config: Any, trust_remote_code: bool, given: Any = None) -> Processor | None:
    """Return None for a model that takes no images. `given` is a processor that the caller has loaded."""
    if not isinstance(placeholder := getattr(config, "image_token_id", None), int):
        return None
    load: Callable[[], Any] = partial(_load, name, config, trust_remote_code)
    return Processor((lambda: given) if given else load, placeholder)


def _load(name: str, config: Any, trust_remote_code: bool) -> Any:
    """An adapter that has no processor of its own uses its base model's."""
    with fetching(name):
        owner = next((checkpoint for checkpoint in lineage(name)[::-1] if any(map(checkpoint.has, _FILES))), None)
        if not owner:
            raise DraftsmithError(f"{name} has no processor files, which images need. Save its processor beside it.")
        try:
            return _class_of(config).from_pretrained(
                owner.name, revision=owner.revision or "main", trust_remote_code=trust_remote_code
            )
        except ImportError as error:
            raise DraftsmithError(f"The processor of {name} cannot be loaded: {first_line(error)}. {INSTALL}") from None


def _class_of(config: Any) -> Any:
    """Leave out a processor's parts for video and sound, which need further libraries."""
    if type(config) not in transformers.PROCESSOR_MAPPING:
        return transformers.AutoProcessor
    stock = transformers.PROCESSOR_MAPPING[type(config)]
    parts = stock.get_attributes()
    kept = parts[:2] if sorted(parts[:2]) == ["image_processor", "tokenizer"] else parts
    return type(stock.__name__, (stock,), {"get_attributes": classmethod(lambda _: list(kept))})
