"""The base of everything that users configure: typed, frozen, and refused with the nearest spelling."""

import difflib
from collections.abc import Collection, Mapping
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from draftsmith.errors import DraftsmithError


class Schema(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @classmethod
    def parse(cls, values: Mapping[str, Any], what: str) -> Self:
        """Validate `values`, reporting every problem by its dotted key."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            problems = []
            for problem in error.errors():
                key = ".".join(str(part) for part in problem["loc"])
                message = problem["msg"].removeprefix("Value error, ")
                if problem["type"] not in ("value_error", "missing"):
                    message += f", not {problem['input']!r:.60}"
                problems.append(f"{key}: {message}" if key else message)
            raise DraftsmithError(f"Invalid {what}: {'; '.join(problems)}") from None

    @classmethod
    def take(cls, options: dict[str, Any], what: str) -> Self:
        """Parse this schema's keys out of `options`, and leave the others there."""
        return cls.parse({key: options.pop(key) for key in cls.model_fields if key in options}, what)

    @classmethod
    def dotted_keys(cls) -> list[str]:
        keys = list(cls.model_fields)
        for name, field in cls.model_fields.items():
            if isinstance(field.default, Schema):
                keys += [f"{name}.{key}" for key in field.default.dotted_keys()]
        return keys

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, values: Any) -> Any:
        if isinstance(values, Mapping):
            for key in values:
                if key not in cls.model_fields:
                    raise ValueError(f"unknown key {key!r}. {cls._suggest(str(key))}")
        return values

    @classmethod
    def _suggest(cls, key: str) -> str:
        by_last_part = {dotted.rpartition(".")[2]: dotted for dotted in reversed(cls.dotted_keys())}
        return suggestion(key, cls.model_fields, by_last_part)


def suggestion(key: str, known: Collection[str], nested: Mapping[str, str] | None = None) -> str:
    """What to write in place of an unknown key. `nested` gives the dotted keys of sections by their last part."""
    spellings = {**(nested or {}), **{name: name for name in known}}
    if nearest := difflib.get_close_matches(key, spellings, n=1):
        return f"Did you mean {spellings[nearest[0]]!r}?"
    return f"The keys are: {', '.join(known)}."
