"""A target's checkpoint with its MTP module replaced, which is the only form in which engines load one."""

import os
import shutil
from pathlib import Path

from safetensors import safe_open
from safetensors.torch import load_file, save_file

from draftsmith.errors import DraftsmithError
from draftsmith.formats.layouts.common import Imported, trained_tensors
from draftsmith.heads.methods.native_mtp import NativeMtp, checkpoint_of
from draftsmith.models.loading.checkpoint import fetch_small_files, load_config
from draftsmith.models.loading.native_mtp import MtpCheckpoint
from draftsmith.models.loading.target import Target

_COPIED = ".json", ".jinja", ".txt", ".model", ".py", ""  # the config, the tokenizer and the licence


def write(folder: Path, head: NativeMtp, target: Target) -> None:
    """Only the shards that hold the module are written anew. On one disk the others are hard links."""
    checkpoint = checkpoint_of(target)
    assert checkpoint is not None
    fetch_small_files(target.identity.pinned)
    trained = checkpoint.as_stored(trained_tensors(head))
    replaced = {checkpoint.places[name]: tensor for name, tensor in trained.items()}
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
    return Imported(NativeMtp.name, options, dict(checkpoint.tensors(experts=False)))
