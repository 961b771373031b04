"""Reading and writing drafter folders.

Each format is one object in one file: under `engines/` if it is a serving engine's, and otherwise under `toolkits/`.
`layouts/` has the tensor names and config keys that several of them share.
"""

from typing import TYPE_CHECKING

from draftsmith.registry import Registry, modules_in

if TYPE_CHECKING:
    from draftsmith.formats.base import Format
    from draftsmith.formats.engines.base import ServingEngine

NATIVE = "draftsmith"
USUAL_ENGINE = "vllm"  # It is assumed where a choice depends on the engine, and none is named.

_ENGINES = modules_in(f"{__name__}.engines", "vllm", "sglang", "llama.cpp")
_TOOLKITS = modules_in(f"{__name__}.toolkits", "speculators", "transformers", "medusa", "vllm-medusa", "redrafter")

ENGINES: "Registry[ServingEngine]" = Registry(_ENGINES)
FORMATS: "Registry[Format]" = Registry(modules_in(f"{__name__}.toolkits", NATIVE) | _ENGINES | _TOOLKITS)
