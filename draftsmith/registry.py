"""A table of named objects, each of which lives in a module of its own.

The names are known without importing those modules, so the command line can list them and still not wait for torch.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from importlib import import_module
from typing import Any, Literal, TypeVar, cast

from pydantic import GetPydanticSchema

T = TypeVar("T")


class Registry(Mapping[str, T]):
    """Maps each name to what its module defines with the same `name`: a class, or the instance that follows it."""

    def __init__(self, modules: Mapping[str, str]) -> None:
        self._modules = modules

    def __getitem__(self, name: str) -> T:
        module = self._modules[name]
        members = vars(import_module(module)).values()
        named = [member for member in members if getattr(member, "name", None) == name and member.__module__ == module]
        return named[-1]

    def __contains__(self, name: object) -> bool:
        return name in self._modules

    def __iter__(self) -> Iterator[str]:
        return iter(self._modules)

    def __len__(self) -> int:
        return len(self._modules)


def modules_in(package: str, *names: str) -> dict[str, str]:
    """Return each name's module, which is called the same but has underscores in place of hyphens and dots."""
    return {name: f"{package}.{re.sub('[-.]', '_', name)}" for name in names}


def one_of(names: Iterable[str]) -> GetPydanticSchema:
    """Return an annotation with which a schema's `str` field takes only these names."""
    choices = cast(Any, Literal)[tuple(names)]
    return GetPydanticSchema(lambda _, handler: handler(choices))


def alternatives(names: Iterable[str], conjunction: str = "or") -> str:
    """Return the names as they stand in a sentence: "a, b or c"."""
    *others, last = names
    return f"{', '.join(others)} {conjunction} {last}" if others else last
