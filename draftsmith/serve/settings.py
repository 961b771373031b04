"""The server's own settings, and vLLM's way of naming a drafter."""

import json
from typing import Any, Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from draftsmith.decode.pairing import NGRAM, NONE
from draftsmith.decode.settings import without_none
from draftsmith.errors import DraftsmithError
from draftsmith.schema import Schema


class Serving(Schema):
    host: str = "127.0.0.1"
    port: int = Field(default=8000, ge=0, le=65535)  # 0 takes a free one
    api_key: str | None = Field(default=None, min_length=1)
    served_model_name: str | None = None
    batch_size: int = Field(default=16, ge=1, le=1024)
    max_queue: NonNegativeInt = 128  # requests beyond the batch
    max_body_bytes: PositiveInt = 2**21
    max_model_len: int | None = Field(default=None, ge=2)
    kv_cache_gb: PositiveFloat | None = None
    prefill_tokens: PositiveInt = 256
    max_tpot_p99: PositiveFloat | None = None  # milliseconds


class _SpeculativeConfig(Schema):
    # A folder says what it holds, so only ngram matters here, and mtp without a folder.
    method: Literal["ngram", "draft_model", "eagle", "eagle3", "medusa", "mtp", "dflash", "dspark"] | None = None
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
    model = config.model or {NGRAM: NGRAM, "mtp": None if drafter else "native-mtp"}.get(config.method or "")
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
