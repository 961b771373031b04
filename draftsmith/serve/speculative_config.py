"""vLLM's way of naming a drafter."""

import json
from typing import Annotated, Any

from draftsmith.decode.model_pair import NGRAM, NONE
from draftsmith.errors import DraftsmithError
from draftsmith.formats.engines.vllm import VLLM
from draftsmith.formats.toolkits.vllm_medusa import VLLM_MEDUSA
from draftsmith.heads.methods.native_mtp import NativeMtp
from draftsmith.options.decoding import without_none
from draftsmith.registry import one_of
from draftsmith.schema import Schema

# vLLM once ran Medusa too, and configs still name it.
_METHODS = dict.fromkeys([NGRAM, *map(VLLM.method_name, [*VLLM.methods, *VLLM_MEDUSA.methods])])
_OWN_MODULE = VLLM.method_name(NativeMtp.name)


class _SpeculativeConfig(Schema):
    # A folder says what it holds, so only ngram matters here, and mtp without a folder.
    method: Annotated[str, one_of(_METHODS)] | None = None
    model: str | None = None
    revision: str | None = None
    num_speculative_tokens: int | None = None
    prompt_lookup_min: int | None = None
    prompt_lookup_max: int | None = None
    draft_tensor_parallel_size: int | None = None


def with_speculative_config(text: str | None, drafter: str | None, flags: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """The drafter and the flags, with those of vLLM's JSON added."""
    try:
        values = json.loads("{}" if text is None else text)
    except (ValueError, RecursionError) as error:
        raise DraftsmithError(
            f'--speculative-config is not JSON: {error}. Write it as \'{{"model": "..."}}\'.'
        ) from None
    config = _SpeculativeConfig.parse(values, "--speculative-config")
    if config.method == NGRAM and config.model not in (None, NGRAM):
        raise DraftsmithError("The method ngram takes no model. Leave out one of them.")
    model = config.model or {NGRAM: NGRAM, _OWN_MODULE: None if drafter else NativeMtp.name}.get(config.method or "")
    added = config.model_dump(include={"num_speculative_tokens", "prompt_lookup_min", "prompt_lookup_max"})
    added["speculative_draft_tensor_parallel_size"] = config.draft_tensor_parallel_size
    added["speculative_model"] = f"{model}@{config.revision}" if model and config.revision else model

    given = without_none(flags | {"speculative_model": drafter})
    for key, value in without_none(added).items():
        if given.setdefault(key, value) != value:
            raise DraftsmithError(
                f"--{key.replace('_', '-')} and --speculative-config disagree. Give only one of them."
            )
    speculates = text is not None or given.keys() & {"num_speculative_tokens", "tree_size"}
    if speculates and "speculative_model" not in given:
        raise DraftsmithError("These settings need a drafter. Name one, or ngram, with --speculative-model.")
    return given.pop("speculative_model", NONE), given
