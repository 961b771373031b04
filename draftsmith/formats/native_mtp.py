"""A target's checkpoint with its MTP module replaced, which is the only form in which engines load one."""

import os
import shutil
from pathlib import Path

from safetensors import safe_open
from safetensors.torch import load_file, save_file

from draftsmith.errors import DraftsmithError
from draftsmith.formats.portable import Imported, trained_tensors
from draftsmith.heads.methods.native_mtp import METHOD, NativeMtp
from draftsmith.models.loading.checkpoint import load_config
from draftsmith.models.loading.native_mtp import MtpCheckpoint

_COPIED = ".json", ".jinja", ".txt", ".model", ".py", ""  # the config, the tokenizer and the licence


def write(folder: Path, head: NativeMtp, checkpoint: MtpCheckpoint) -> None:
    """Only the shards that hold the module are written anew. On one disk the others are hard links."""
    replaced = {checkpoint.places[name]: each for name, each in checkpoint.as_stored(trained_tensors(head)).items()}
    for file in sorted(checkpoint.folder.iterdir()):
        if own := {name: tensor for (holder, name), tensor in replaced.items() if holder == file}:
            with safe_open(file, "pt") as stored:
                save_file(load_file(file) | own, folder / file.name, stored.metadata())
        elif file.suffix == ".safetensors" and file.stat().st_dev == folder.stat().st_dev and os.access(file, os.W_OK):
            (folder / file.name).hardlink_to(file.resolve())
        elif file.is_file() and file.suffix in (".safetensors", *_COPIED) and not (folder / file.name).exists():
            shutil.copyfile(file, folder / file.name)


def read(folder: Path, options: dict[str, object], trust_remote_code: bool) -> Imported:
    config = load_config(str(folder), trust_remote_code).get_text_config()
    if not (checkpoint := MtpCheckpoint.find(folder, config)):
        raise DraftsmithError(f"{folder} has lost its MTP module. Restore its files, or export again.")
    return Imported(METHOD, options, dict(checkpoint.tensors(experts=False)))
