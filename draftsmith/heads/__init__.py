"""The drafting methods. Each file in `methods/` is one, and has its name with underscores in place of hyphens."""

from pkgutil import iter_modules
from typing import TYPE_CHECKING

from draftsmith.heads import methods
from draftsmith.registry import Registry, modules_in

if TYPE_CHECKING:
    from draftsmith.heads.base import Drafter, Head

DRAFT_MODEL = "draft-model"

_NAMES = sorted(module.name.replace("_", "-") for module in iter_modules(methods.__path__))
METHODS: "Registry[type[Drafter]]" = Registry(modules_in(methods.__name__, *_NAMES))
# Every method but the draft model reads the target's hidden states.
HEADS: "Registry[type[Head]]" = Registry(
    modules_in(methods.__name__, *(name for name in _NAMES if name != DRAFT_MODEL))
)
