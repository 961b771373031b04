"""Finding a model's files from its name, which is a folder or a Hub id with an optional `@revision`.

Either kind of name may refer to an adapter.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from traceback import walk_tb
from typing import Any

from huggingface_hub import hf_hub_download, snapshot_download
from huggingface_hub.errors import (
    GatedRepoError,
    HfHubHTTPError,
    HFValidationError,
    HTTPError,  # This is the error of the Hub client's HTTP library, which differs between releases.
    LocalEntryNotFoundError,
    RemoteEntryNotFoundError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
    StrictDataclassError,
    XetDownloadError,
)
from safetensors import SafetensorError
from transformers import AutoConfig, AutoTokenizer
from transformers.utils import TRANSFORMERS_DYNAMIC_MODULE_NAME, cached_file

from draftsmith.errors import DraftsmithError, UnsupportedModel, first_line

_OTHERWISE = "Give the Hub id or the folder of a causal language model"
_ADAPTER_CONFIG = "adapter_config.json"


class MissingRevision(DraftsmithError):
    """The model exists, but not at this revision."""


@dataclass(frozen=True)
class Checkpoint:
    name: str  # This is a folder, or a Hub id without its revision.
    revision: str | None
    folder: Path  # This is the local folder. For a Hub model, it is named after the commit.

    def has(self, filename: str) -> bool:
        return _find(self.name, self.revision, filename) is not None

    @property
    def has_adapter(self) -> bool:
        """Whether the folder holds an adapter, either alone or beside the model's weights."""
        return (self.folder / _ADAPTER_CONFIG).is_file()


def hub_parts(name: str) -> tuple[str, str | None]:
    repo, _, revision = name.partition("@")
    return (name, None) if Path(name).is_dir() else (repo, revision or None)


def lineage(name: str) -> list[Checkpoint]:
    """Return the base model's checkpoint, followed by the adapter's if `name` is an adapter.

    As in transformers, an adapter in a folder applies to any weights beside it, and an adapter on the Hub applies to
    the base model that it names. Some trainers save the base model's config beside an adapter.
    """
    repo, revision = hub_parts(name)
    with fetching(name):
        config = _find(repo, revision, "config.json")
        if not (file := _find(repo, revision, _ADAPTER_CONFIG)):
            if config:
                return [Checkpoint(repo, revision, config.parent)]
            if not Path(repo).is_dir():  # transformers hides why it found nothing, so ask the Hub for its error.
                hf_hub_download(repo, "config.json", revision=revision)
            raise FileNotFoundError("no config.json was found")
        adapter, settings = Checkpoint(repo, revision, file.parent), json.loads(file.read_bytes())
        # Looking for the adapter's weights downloads them.
        _ = adapter.has("adapter_model.safetensors") or adapter.has("adapter_model.bin")
    base, base_revision = settings.get("base_model_name_or_path"), settings.get("revision")
    weights = [*Path(repo).glob("model*.safetensors"), *Path(repo).glob("pytorch_model*.bin")]
    if config and (weights or base == repo):
        return [adapter]
    if not (base and isinstance(base, str)) or base == repo:
        raise DraftsmithError(
            f"The adapter {name} does not name its base model. Set base_model_name_or_path in its {_ADAPTER_CONFIG}."
        )
    return [*lineage(f"{base}@{base_revision}" if base_revision and not Path(base).is_dir() else base), adapter]


def load_config(name: str, trust_remote_code: bool = False) -> Any:
    base = lineage(name)[0]
    with fetching(name):
        # Download this file here, because transformers would treat a broken download as a missing file.
        base.has("generation_config.json")
        return AutoConfig.from_pretrained(base.name, revision=base.revision, trust_remote_code=trust_remote_code)


def fetch_small_files(name: str) -> None:
    """Download a Hub model's small files that transformers did not need, such as a processor's config."""
    repo, revision = hub_parts(name)
    if not Path(repo).is_dir():
        with fetching(name):
            snapshot_download(
                repo, revision=revision, allow_patterns=["*.json", "*.jinja", "*.txt", "*.model", "LICENSE*"]
            )


def load_tokenizer(name: str, trust_remote_code: bool = False) -> Any:
    """Load the model's tokenizer. An adapter that has none of its own uses its base model's."""
    base, *adapters = lineage(name)
    with fetching(name):
        owner = next((adapter for adapter in reversed(adapters) if adapter.has("tokenizer_config.json")), base)
        tokenizer = AutoTokenizer.from_pretrained(
            owner.name, revision=owner.revision, trust_remote_code=trust_remote_code
        )
        # Older multimodal checkpoints store the chat template only for their processor.
        if not tokenizer.chat_template and (file := _find(owner.name, owner.revision, "chat_template.json")):
            tokenizer.chat_template = json.loads(file.read_bytes()).get("chat_template")
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise DraftsmithError(f"{name} has no tokenizer files. Save the tokenizer into the same folder.")
    return tokenizer


def _find(name: str, revision: str | None, filename: str) -> Path | None:
    found = cached_file(name, filename, revision=revision, _raise_exceptions_for_missing_entries=False)
    return Path(found) if found else None


@contextmanager
def fetching(name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, ImportError, SafetensorError, StrictDataclassError) as error:
        raise _explained(name, error) from error
    except (HTTPError, XetDownloadError, RuntimeError) as error:
        if not _broken_download(error):
            raise
        raise _explained(name, error) from error
    except (AttributeError, KeyError, TypeError) as error:
        if not _comes_from_its_own_code(error):
            raise
        raise _explained(name, error) from error


def _comes_from_its_own_code(error: BaseException) -> bool:
    """A model's own code is often written for an older transformers, or has no class that transformers can run."""
    modules = (str(frame.f_globals.get("__name__")) for frame, _ in walk_tb(error.__traceback__))
    return any(TRANSFORMERS_DYNAMIC_MODULE_NAME in text for text in (str(error), *modules))


def _broken_download(error: BaseException | None) -> BaseException | None:
    """Return the download failure behind `error`, if there is one.

    Xet raises a plain `RuntimeError`, so the traceback is checked as well as the class.
    """
    if error is None or isinstance(error, HfHubHTTPError | LocalEntryNotFoundError):
        return None
    modules = (frame.f_globals.get("__name__") for frame, _ in walk_tb(error.__traceback__))
    if isinstance(error, HTTPError) or "huggingface_hub.file_download" in modules:
        return error
    return _broken_download(error.__cause__ or error.__context__)


def _explained(name: str, error: BaseException) -> DraftsmithError:
    """Turn a loading error into advice. The cause is in the Hub's own error, which transformers wraps."""
    causes, (repo, revision) = [error], hub_parts(name)
    while cause := causes[-1].__cause__:
        causes.append(cause)

    def among(kind: type[Exception]) -> Any:
        return next((cause for cause in causes if isinstance(cause, kind)), None)

    if "trust_remote_code" in str(error):
        return UnsupportedModel(f"{name} brings code of its own. Read it, and then add --trust-remote-code.")
    if "does not recognize this architecture" in str(error):
        return UnsupportedModel(f"Could not load the model {name!r}: {first_line(error)}.")
    if _comes_from_its_own_code(error):
        return UnsupportedModel(f"The code that {name} brings does not run here: {first_line(error)}.")
    if among(GatedRepoError):
        return DraftsmithError(
            f"{repo} is gated. Ask for access on its page on the Hub, and log in with `hf auth login` or HF_TOKEN."
        )
    if among(RevisionNotFoundError):
        return MissingRevision(f"{repo} has no revision {revision}. Leave it out to get the latest.")
    if among(RepositoryNotFoundError):
        problem = "it is neither a folder nor a model that the Hub shows you. "
        problem += f"{_OTHERWISE}; for a private one, run `hf auth login` first"
    elif among(HFValidationError):
        problem = f"there is no such folder, and that is not a Hub id. {_OTHERWISE}"
    elif among(RemoteEntryNotFoundError):
        problem = f"{first_line(among(RemoteEntryNotFoundError))} {_OTHERWISE}"
    elif refusal := among(HfHubHTTPError):
        problem = f"the Hub answered with status {refusal.response.status_code}. "
        problem += "Check your token and HF_ENDPOINT, or try later"
    elif among(LocalEntryNotFoundError):
        problem = f"the Hub cannot be reached ({first_line(causes[-1])}), and it is not in the cache. "
        problem += "Check the connection and HF_HUB_OFFLINE, or give a folder"
    elif broken := _broken_download(error):
        problem = f"its download broke off ({first_line(broken)}). "
        problem += "Check the connection and the free disk space, and run the command again"
    else:
        problem = f"{first_line(error)}. {_OTHERWISE}"
    return DraftsmithError(f"Could not load the model {name!r}: {problem}.")
