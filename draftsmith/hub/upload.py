"""Putting a folder on the Hugging Face Hub, in one commit."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import CommitOperation, CommitOperationAdd, CommitOperationDelete, HfApi, get_token
from huggingface_hub.errors import HfHubHTTPError, HFValidationError
from huggingface_hub.utils import validate_repo_id

from draftsmith.errors import DraftsmithError
from draftsmith.formats.folder import SIDECAR
from draftsmith.formats.foreign import TOKEN_MAP

# An engine loads every weight file that it finds, so those of an earlier push must not stay beside the new ones.
_REPLACED = ".safetensors", ".safetensors.index.json", TOKEN_MAP


def claim_repo(repo: str, public: bool) -> str:
    """Create the repository if need be, and make sure of the right to write to it. Returns its full id."""
    try:
        validate_repo_id(repo)
    except HFValidationError:
        raise DraftsmithError(f"{repo!r} is not the id of a Hub repository. Write it as owner/name.") from None
    if not get_token():
        raise DraftsmithError(f"Pushing to {repo} needs a token. Run `hf auth login`, or set HF_TOKEN.")
    api = HfApi()
    with _reported(repo):
        full = api.create_repo(repo, private=not public, exist_ok=True).repo_id
        api.auth_check(full, write=True)
        private, files = api.model_info(full).private, api.list_repo_files(full)
    if SIDECAR not in files and set(files) - {".gitattributes", "README.md"}:
        raise DraftsmithError(
            f"{full} holds files that no export wrote, and a push would replace them. Choose another."
        )
    if private == public:
        state, remedy = ("private", "Leave out --public") if private else ("public", "Add --public")
        raise DraftsmithError(f"{full} exists and is {state}. {remedy}, change that on the Hub, or choose another.")
    return full


def upload(folder: Path, repo: str) -> str:
    """Returns the commit's id. Until the commit is made, which comes last, the repository is as it was."""
    api = HfApi()
    files = {file.relative_to(folder).as_posix(): file for file in sorted(folder.rglob("*")) if file.is_file()}
    with _reported(repo):
        stale = [name for name in api.list_repo_files(repo) if name.endswith(_REPLACED) and name not in files]
        operations: list[CommitOperation] = [CommitOperationDelete(name) for name in stale]
        operations += [CommitOperationAdd(name, file) for name, file in files.items()]
        return api.create_commit(repo, operations, commit_message="Upload a drafter").oid


@contextmanager
def _reported(repo: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the client's transport, and so its errors' class, differs between its releases
        if isinstance(error, HfHubHTTPError) and error.response.status_code in (401, 403):
            raise DraftsmithError(
                f"The Hub refuses this token the right to write to {repo}. Run `hf auth login` with a write token, "
                "or choose a repository of your own."
            ) from None
        cause = str(error).strip().partition("\n")[0].rstrip(". ") or type(error).__name__
        raise DraftsmithError(f"Could not push to {repo}: {cause}. Run `draftsmith export --push` again.") from error
