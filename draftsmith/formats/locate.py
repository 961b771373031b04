"""From a drafter's name to its files: a folder, or a Hub id with an optional `@revision`."""

from pathlib import Path

from huggingface_hub import hf_hub_download, snapshot_download

from draftsmith.models.checkpoint import fetching, hub_parts

_SMALL_AND_SAFE = ["*.json", "*.jinja", "*.txt", "*.model", "token_map.pt", "*.safetensors"]
_LEGACY = ["pytorch_model*.bin", "medusa_lm_head.pt"]


def fetch_config(name: str) -> Path:
    repo, revision = hub_parts(name)
    with fetching(name):
        return Path(hf_hub_download(repo, "config.json", revision=revision))


def fetch_folder(name: str, config: Path) -> Path:
    """The commit that `config` came from. Pickled weights are fetched only if there are no others."""
    repo, commit = hub_parts(name)[0], config.parent.name
    with fetching(name):
        snapshot_download(repo, revision=commit, allow_patterns=_SMALL_AND_SAFE)
        if not any(config.parent.glob("*.safetensors")):
            snapshot_download(repo, revision=commit, allow_patterns=_LEGACY)
    return config.parent
