"""The options of loading, decoding and serving.

Each is declared once, as a described field of a schema. The field's name is the Python keyword, and the command line's
flags are made from the same fields. Nothing here imports torch until it is needed, so `--help` answers at once.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from draftsmith.errors import DraftsmithError
from draftsmith.options.decoding import PairConfig, Sampling, Speculation, without_none
from draftsmith.options.loading import Loading
from draftsmith.schema import suggestion

_WHAT = "decoding settings"


@dataclass(frozen=True)
class Options:
    loading: Loading = field(default_factory=Loading)
    speculation: Speculation = field(default_factory=Speculation)
    pair_config: PairConfig = field(default_factory=PairConfig)
    sampling: dict[str, Any] = field(default_factory=dict)  # only those given, as the target has the defaults

    @classmethod
    def of(cls, keywords: Mapping[str, Any]) -> Self:
        """Check keywords or flags, and sort them into the sections. None stands for one that was not given."""
        given = without_none(keywords)
        known = [key for schema in (Loading, Speculation, PairConfig, Sampling) for key in schema.model_fields]
        if unknown := [key for key in given if key not in known]:
            raise DraftsmithError(f"Invalid {_WHAT}: unknown key {unknown[0]!r}. {suggestion(unknown[0], known)}")
        return cls(
            Loading.take(given, _WHAT),
            Speculation.take(given, _WHAT),
            PairConfig.take(given, _WHAT),
            Sampling.take(given, _WHAT).model_dump(exclude_unset=True),
        )
