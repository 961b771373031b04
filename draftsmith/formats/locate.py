"""From a drafter's name to its files: a folder, or a Hub id with an optional `@revision`."""

from functools import partial
from pathlib import Path

from huggingface_hub import hf_hub_download, snapshot_download

from draftsmith.files import read_json
from draftsmith.formats.foreign import weight_patterns
from draftsmith.formats.layouts.common import TOKEN_MAP
from draftsmith.models.loading.checkpoint import fetching, hub_parts

_SMALL_AND_SAFE = ["*.json", "*.jinja", "*.txt", "*.model", TOKEN_MAP, "*.safetensors"]


def fetch_config(name: str) -> Path:
    repo, revision = hub_parts(name)
    with fetching(name):
        return Path(hf_hub_download(repo, "config.json", revision=revision))


def fetch_record(name: str, file: str) -> Path:
    """Fetch one small file if the repository has it, and no weights. Return the folder that it is in."""
    folder = fetch_config(name).parent
    with fetching(name):
        snapshot_download(hub_parts(name)[0], revision=folder.name, allow_patterns=[file])
    return folder


def fetch_folder(name: str, config: Path) -> Path:
    """Fetch the commit that `config` came from. Pickled weights are fetched only if there are no others.

    Subfolders may hold checkpoints or other drafters, so they stay on the Hub, except for the drafter's own adapter.
    """
    download = partial(snapshot_download, hub_parts(name)[0], revision=config.parent.name)
    with fetching(name):
        download(allow_patterns=_SMALL_AND_SAFE, ignore_patterns="*/*")
        if not any(config.parent.glob("*.safetensors")):
            download(allow_patterns=weight_patterns(), ignore_patterns="*/*")
        if read_json(config).get("adapts_target"):
            download(allow_patterns=["adapter/adapter_config.json", "adapter/adapter_model.safetensors"])
    return config.parent
