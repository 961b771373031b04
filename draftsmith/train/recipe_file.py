"""Finding and parsing a recipe's YAML, and overriding keys in it."""

import difflib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from draftsmith.errors import DraftsmithError

_PACKAGE = Path(__file__).parents[1]
# A wheel has the recipes inside the package, and a checkout has them beside it.
BUNDLED = _PACKAGE / "recipes" if (_PACKAGE / "recipes").is_dir() else _PACKAGE.parent / "recipes"
_MAX_BYTES = 1 << 20


class _Loader(yaml.SafeLoader):
    """A YAML loader that refuses a repeated key, whose first value PyYAML would silently drop."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f"{key.value!r} is given twice", problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


# A date stays a string, because chat templates expect one and JSON can store it.
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)


def read_recipe(name: str) -> dict[str, Any]:
    path = _locate(name)
    try:
        if path.stat().st_size > _MAX_BYTES:
            raise DraftsmithError(f"{name} is too large for a recipe. A data file goes after --data.")
        values = yaml.load(path.read_bytes(), _Loader)
    except yaml.MarkedYAMLError as error:
        where = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise DraftsmithError(f"{name}{where} is not valid YAML: {error.problem}. Correct it there.") from None
    except (yaml.YAMLError, OSError, RecursionError) as error:
        cause = str(error).partition("\n")[0]
        raise DraftsmithError(f"Could not read the recipe {name}: {cause}. Save it as UTF-8 YAML.") from None
    if not isinstance(values, dict):
        raise DraftsmithError(f"{name} is not a recipe. It should hold keys and values, such as `target: gpt2`.")
    # A section whose lines are all commented out reads as null.
    return {key: value for key, value in values.items() if value is not None}


def _locate(name: str) -> Path:
    bundled = {path.stem: path for path in sorted(BUNDLED.glob("*.yaml"))}
    if Path(name).is_file():
        return Path(name)
    if name in bundled:
        return bundled[name]
    nearest = difflib.get_close_matches(Path(name).stem, bundled, n=1)
    remedy = f"Did you mean {nearest[0]!r}?" if nearest else f"The bundled ones are: {', '.join(bundled)}."
    raise DraftsmithError(f"There is no recipe file or bundled recipe {name!r}. {remedy}")


def parse_assignment(text: str) -> tuple[str, Any]:
    """Parse a `key=value` from the command line. The value is read as YAML, or else as plain text."""
    key, equals, value = text.partition("=")
    if not (key and equals):
        raise DraftsmithError(f"--set takes key=value, such as train.epochs=2, not {text!r}.")
    try:
        parsed = yaml.load(value, _Loader)
    except yaml.YAMLError:
        return key, value
    is_prose = isinstance(parsed, str | dict) and not value.lstrip().startswith(("{", "'", '"'))
    return key, value if is_prose else parsed


def with_override(values: Mapping[str, Any], key: str, value: Any) -> dict[str, Any]:
    section, dot, rest = key.partition(".")
    if not dot:
        return {**values, key: value}
    inner = values.get(section) or {}
    if not isinstance(inner, Mapping):
        raise DraftsmithError(f"Cannot set {key}: {section} is a single value or a list. Set {section} as a whole.")
    return {**values, section: with_override(inner, rest, value)}
