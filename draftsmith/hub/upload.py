"""Putting a folder on the Hugging Face Hub, in one commit."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from huggingface_hub import CommitOperation, CommitOperationAdd, CommitOperationDelete, HfApi, get_session, get_token
from huggingface_hub.errors import BadRequestError, HFValidationError
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, validate_repo_id

from draftsmith.errors import DraftsmithError
from draftsmith.formats.folder import SIDECAR
from draftsmith.formats.layouts.common import TOKEN_MAP
from draftsmith.hub.card import card_header, front_matter
from draftsmith.hub.refusals import pushing
from draftsmith.models.loading.checkpoint import hub_parts

# An engine loads every weight file that it finds, so those of an earlier push must not stay beside the new ones.
_REPLACED = ".safetensors", ".safetensors.index.json", TOKEN_MAP


def claim_repo(repo: str, public: bool, target: str, base_model: str | None) -> str:
    """Create the repository if need be, and make sure that it will take a drafter for `target`. Returns its full id."""
    try:
        validate_repo_id(repo)
    except HFValidationError:
        raise DraftsmithError(f"{repo!r} is not the id of a Hub repository. Write it as owner/name.") from None
    if not get_token():
        raise DraftsmithError(f"Pushing to {repo} needs a token. Run `hf auth login`, or set HF_TOKEN.")
    api, header = HfApi(), card_header(target, base_model or hub_parts(target)[0])
    if fault := pushing(repo, lambda: _fault_in(header)):
        raise DraftsmithError(
            f"The Hub would refuse the drafter's model card: {fault}. Its licence is copied from the README.md of "
            f"{target}. Correct that, or the base model's id."
        )
    full = pushing(repo, lambda: api.create_repo(repo, private=not public, exist_ok=True).repo_id)
    pushing(repo, lambda: api.auth_check(full, write=True))
    private, files = pushing(repo, lambda: (api.model_info(full).private, api.list_repo_files(full)))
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

    def commit() -> str:
        stale = [name for name in api.list_repo_files(repo) if name.endswith(_REPLACED) and name not in files]
        operations: list[CommitOperation] = [CommitOperationDelete(name) for name in stale]
        operations += [CommitOperationAdd(name, file) for name, file in files.items()]
        return api.create_commit(repo, operations, commit_message="Upload a drafter").oid

    return pushing(repo, commit)


def _fault_in(header: Mapping[str, Any]) -> str | None:
    """The client would ask this only at the commit. Its own `ModelCard.validate` sends no token."""
    card = {"content": front_matter(header), "repoType": "model"}
    try:
        hf_raise_for_status(
            get_session().post(f"{HfApi().endpoint}/api/validate-yaml", json=card, headers=build_hf_headers())
        )
    except BadRequestError as error:
        return " ".join((error.server_message or "it gives no reason").split()).rstrip(".")
    return None
