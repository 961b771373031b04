"""Reading the loosely typed values in a record."""

import ast
import json
import warnings
from collections.abc import Iterable
from typing import Any

from draftsmith.data.limits import TOO_DEEP, BrokenRow, check_depth


def unquoted(value: Any) -> Any:
    """The list or object that a string spells in JSON, or in Python as pandas writes it. Otherwise, `value`."""
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    for parse in (json.loads, _python_literal):
        try:
            parsed = parse(value)
        except (ValueError, SyntaxError, TypeError):
            continue
        except (RecursionError, MemoryError):
            raise BrokenRow(TOO_DEEP) from None
        check_depth(parsed)
        return parsed
    return value


def _python_literal(text: str) -> Any:
    with warnings.catch_warnings(action="ignore"):  # the compiler warns about odd escapes in the user's text
        return json.loads(json.dumps(ast.literal_eval(text.strip())))


def as_list(value: Any, what: str) -> list[Any]:
    """`value` as a list. It may be written as text, as in a table's cell."""
    value = unquoted(value)
    if value is None or value == "":
        return []
    if not isinstance(value, list | dict):
        raise BrokenRow(f"{what} should be a list, not {value!r:.60}")
    return value if isinstance(value, list) else [value]


def first_of(mapping: dict[str, Any], keys: Iterable[str]) -> Any:
    return next((mapping[key] for key in keys if mapping.get(key) is not None), None)


def follow(value: Any, path: str) -> Any:
    """What lies at a dotted path such as `response.choices.0.message`, or None. A key may have dots of its own."""
    value = unquoted(value)
    if isinstance(value, list):
        value = {str(index): item for index, item in enumerate(value)} | ({"-1": value[-1]} if value else {})
    if not isinstance(value, dict):
        return None
    if path in value:
        return value[path]
    inside = (follow(value[key], path[len(key) + 1 :]) for key in value if path.startswith(f"{key}."))
    return next((found for found in inside if found is not None), None)
