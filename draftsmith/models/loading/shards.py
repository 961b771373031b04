"""Reading single tensors from a checkpoint. A shard is downloaded only when a tensor in it is read."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import get_hf_file_metadata, hf_hub_url
from safetensors import safe_open
from torch import Tensor

from draftsmith.data.digests import sha256_of_files
from draftsmith.errors import DraftsmithError
from draftsmith.files import default_cache, read_json, read_record, write_record
from draftsmith.models.loading.checkpoint import Checkpoint, fetching
from draftsmith.models.loading.identity import digest, files_digest

_INDEX, _ONLY_SHARD = "model.safetensors.index.json", "model.safetensors"
_FORMAT_VERSION = 1


@dataclass(frozen=True)
class _Note:
    sha256: dict[str, str]  # The keys are the names of shards.


class Shards:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        self.files: dict[str, str]  # This maps the name of each tensor to the shard that holds it.
        with fetching(checkpoint.name):
            if checkpoint.has(_INDEX):
                self.files = read_json(checkpoint.folder / _INDEX).get("weight_map") or {}
            elif checkpoint.has(_ONLY_SHARD):
                with safe_open(checkpoint.folder / _ONLY_SHARD, "pt") as shard:
                    self.files = dict.fromkeys(shard.keys(), _ONLY_SHARD)
            else:
                raise DraftsmithError(
                    f"{checkpoint.name} has neither {_ONLY_SHARD} nor {_INDEX}. Save its weights as safetensors."
                )

    def tensors_of(self, module: str) -> dict[str, Tensor]:
        """Return the tensors of one module, by the last part of their names."""
        names = (name for name in self.files if name.rpartition(".")[0] == module)
        return {name.rpartition(".")[2]: self._read(name) for name in names}

    def digest(self) -> str:
        """Return what `files_digest` gives once all shards are here. The Hub knows the hashes of those that are not."""
        folder, names = self.checkpoint.folder, sorted(set(self.files.values()))
        absent = [name for name in names if not (folder / name).exists()]
        if not absent or Path(self.checkpoint.name).is_dir():
            return files_digest([folder])
        present = ["config.json", *(name for name in names if name not in absent)]
        hashes = self._hashes_on_the_hub(absent)
        hashes |= dict(zip(present, sha256_of_files([folder / name for name in present]), strict=True))
        return digest([hashes[name] for name in ("config.json", *names)])

    def _read(self, name: str) -> Tensor:
        checkpoint, file = self.checkpoint, self.files[name]
        with fetching(checkpoint.name):
            if not checkpoint.has(file):
                raise DraftsmithError(f"{checkpoint.name} lacks {file}, which holds {name}. Copy that file there too.")
            with safe_open(checkpoint.folder / file, "pt") as shard:
                return shard.get_tensor(name)

    def _hashes_on_the_hub(self, names: list[str]) -> dict[str, str]:
        """A commit's files never change, so their hashes are asked for once, and later runs need no connection."""
        repo, commit = self.checkpoint.name, self.checkpoint.folder.name
        note = default_cache() / "digests" / f"{digest(repo, commit)}.json"
        with suppress(DraftsmithError, KeyError):
            known = read_record(note, _FORMAT_VERSION, _Note).sha256
            return {name: known[name] for name in names}
        with fetching(repo), ThreadPoolExecutor(8) as threads:
            found = threads.map(lambda name: get_hf_file_metadata(hf_hub_url(repo, name, revision=commit)), names)
            hashes = {name: str(metadata.etag) for name, metadata in zip(names, found, strict=True)}
        with suppress(DraftsmithError):  # The cache may be read-only.
            write_record(note, _FORMAT_VERSION, _Note(hashes))
        return hashes


def has_all_weights(checkpoint: Checkpoint) -> bool:
    """Return whether loading the whole model would download no weights. This asks nothing of the Hub."""
    folder = checkpoint.folder
    if (folder / _INDEX).is_file():
        return all((folder / name).exists() for name in set(read_json(folder / _INDEX).get("weight_map", {}).values()))
    return any(folder.glob("model*.safetensors")) or any(folder.glob("pytorch_model*.bin"))
