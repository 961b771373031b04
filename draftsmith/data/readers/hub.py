"""Datasets on the Hugging Face Hub, named `owner/name` with an optional `@revision`. They are streamed."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from huggingface_hub import HfApi, RepoFile, constants
from huggingface_hub.errors import HTTPError, RevisionNotFoundError

from draftsmith.data.readers.arrow import choose_split, numbered, undecoded
from draftsmith.data.readers.textfile import Record
from draftsmith.errors import DraftsmithError, first_line

HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*(@\S+)?")


def hub_records(name: str, config: str | None, split: str | None) -> Iterator[Record]:
    with _opened(name, config, split) as dataset:
        yield from numbered(name, undecoded(dataset))


def pinned(name: str, earlier: str | None = None) -> str:
    """Add the current commit to `name`. An `earlier` pinned name is kept for as long as the Hub has its commit."""
    with _explained(name):
        try:
            return _with_commit(earlier or name)
        except RevisionNotFoundError:
            return _with_commit(name)


def file_ids(name: str) -> dict[str, str]:
    """The id of each file, by its path. Unlike the commit, these stay the same when the dataset's card is edited."""
    repo, _, revision = name.partition("@")
    with _explained(name):
        tree = HfApi().list_repo_tree(repo, repo_type="dataset", revision=revision or None, recursive=True)
        return {file.path: file.blob_id for file in tree if isinstance(file, RepoFile)}


def row_count(name: str, config: str | None, split: str | None) -> int | None:
    """If the card has no count, `datasets` asks the Hub for that of the latest commit, but only without a revision."""
    repo = name.partition("@")[0]
    with _opened(repo if name != repo and name == pinned(repo) else name, config, split) as dataset:
        counts = (dataset.info.splits or {}).get(str(dataset.split))
    return counts.num_examples or None if counts else None


def _with_commit(name: str) -> str:
    repo, _, revision = name.partition("@")
    return f"{repo}@{HfApi().dataset_info(repo, revision=revision or None).sha}"


@contextmanager
def _opened(name: str, config: str | None, split: str | None) -> Iterator[Any]:
    import datasets

    repo, _, revision = name.partition("@")
    with _explained(name):
        options = {"revision": revision} if revision else {}
        yield choose_split(name, datasets.load_dataset(repo, config, streaming=True, **options), split)


@contextmanager
def _explained(name: str) -> Iterator[None]:
    import datasets

    faults = OSError, ValueError, TypeError, RuntimeError, ImportError, HTTPError, datasets.exceptions.DatasetsError
    try:
        yield
    except faults as error:
        download = f"save it with `hf download --repo-type dataset {name.partition('@')[0]} --local-dir FOLDER`"
        if isinstance(error, ConnectionError) and (constants.HF_HUB_OFFLINE or datasets.config.HF_HUB_OFFLINE):
            problem = f"offline mode is on. Unset HF_HUB_OFFLINE and HF_DATASETS_OFFLINE, or {download} and name that."
        elif isinstance(error, ConnectionError) or (isinstance(error, HTTPError) and not isinstance(error, OSError)):
            problem = f"the connection failed ({first_line(error)}). Try again, or {download} and name that."
        elif isinstance(error, ImportError):  # a stream of loose audio files needs their codec even to stay undecoded
            problem = f"{first_line(error)}. Or {download} and name its metadata file."
        else:
            problem = f"{str(error).strip()}\nCheck the spelling and `hf auth login`. "
            problem += f"A config and a split are given as {name},config=NAME,split=NAME."
        raise DraftsmithError(
            f"{name} is not a local file or folder, and cannot be read as a Hub dataset: {problem}"
        ) from None
