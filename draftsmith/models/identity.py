"""What a target is known by: a local folder has no revision, and a Hub id can move."""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from draftsmith.data.digests import sha256_of_files
from draftsmith.errors import DraftsmithError
from draftsmith.schema import Schema

_DEFINING_FILES = "config.json", "model*.safetensors", "pytorch_model*.bin", "adapter_config.json", "adapter_model.*"


class Identity(Schema):
    id: str
    revision: str | None
    fingerprint: str  # of the config, the weights, any adapter and the tokenizer
    tokenizer: str  # of the token map alone
    hidden_size: int
    num_layers: int
    vocab_size: int

    @property
    def pinned(self) -> str:
        """A name that loads these very files again."""
        return f"{self.id}@{self.revision}" if self.revision else self.id


def digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]


def tokenizer_digest(tokenizer: Any) -> str:
    return digest(tokenizer.get_vocab())


def files_digest(folders: Iterable[Path]) -> str:
    files = [file for folder in folders for pattern in _DEFINING_FILES for file in sorted(folder.glob(pattern))]
    return digest(sha256_of_files(files))


def require_same_tokens(name: str, tokenizer: Any, target_name: str, target_tokenizer: Any) -> None:
    """Compare token maps, not embedding sizes, which differ by their padding within one family."""
    ours, theirs = ({i: token for token, i in each.get_vocab().items()} for each in (tokenizer, target_tokenizer))
    if differing := sorted(i for i in ours.keys() | theirs.keys() if ours.get(i) != theirs.get(i)):
        first = differing[0]
        here, there = (repr(tokens[first]) if first in tokens else "missing" for tokens in (ours, theirs))
        raise DraftsmithError(
            f"{name} and {target_name} have different tokenizers: {len(ours):,} tokens against {len(theirs):,}, and "
            f"{len(differing):,} ids differ (id {first} is {here} in the one and {there} in the other). Choose a draft "
            "model of the target's family, or train one with `draftsmith train --method draft-model`."
        )
