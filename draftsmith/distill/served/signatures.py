"""Stored signatures, by which a cache and a run recognise the model that taught them.

The target's fingerprint is not enough for that, because a server may quantize the target or tap other layers.
"""

import secrets
from contextlib import suppress
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load, save

from draftsmith.distill.served.checks import Signature, differing_layers
from draftsmith.files import atomic


def read_signature(file: Path) -> Signature | None:
    """Return None if the file is missing or damaged."""
    with suppress(OSError, SafetensorError, ValueError):
        return {int(layer): states for layer, states in load(file.read_bytes()).items()}
    return None


def write_signature(file: Path, signature: Signature) -> None:
    with atomic(file) as partial:
        partial.write_bytes(save({str(layer): states for layer, states in signature.items()}))


def name_in(folder: Path, signature: Signature) -> str:
    """Return the name under which the folder knows this signature. One that it does not know gets a new name."""
    for file in sorted(folder.glob("*.safetensors")):
        if (known := read_signature(file)) and not differing_layers(known, signature):
            if signature.keys() - known.keys():
                write_signature(file, signature | known)
            return file.stem
    write_signature(folder / f"{(name := secrets.token_hex(8))}.safetensors", signature)
    return name
