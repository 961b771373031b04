"""Temporarily replacing a function of transformers, where it offers no argument that has the same effect."""

from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType


@contextmanager
def replaced(module: ModuleType, name: str, replacement: object) -> Iterator[None]:
    """Set `module.name` for the duration of the block. It is an error if the module has no such name."""
    original = getattr(module, name)
    setattr(module, name, replacement)
    try:
        yield
    finally:
        setattr(module, name, original)
