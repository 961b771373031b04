"""Identifying a target by its content, because a local folder has no revision and a Hub id can move."""

import hashlib
import json
from collections.abc import Iterable
from itertools import chain
from pathlib import Path
from typing import Any

import torch
import xxhash

from draftsmith.data.digests import sha256_of_files
from draftsmith.errors import DraftsmithError
from draftsmith.models.loading.checkpoint import load_tokenizer
from draftsmith.models.loading.multimodal import backbone_of
from draftsmith.schema import Schema

_DEFINING_FILES = "config.json", "model*.safetensors", "pytorch_model*.bin", "adapter_config.json", "adapter_model.*"
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # The keys are sizes in bytes.
_INCIDENTAL = "transformers_version", "use_cache"  # These config keys do not affect what a model computes.
_SKETCHED = 256
_FEW_ADDED_TOKENS = 64


class Identity(Schema):
    id: str
    revision: str | None
    fingerprint: str  # This digest covers the config, the weights, any adapter and the tokenizer.
    tokenizer: str  # This digest covers only the map from tokens to ids.
    hidden_size: int
    num_layers: int
    vocab_size: int

    @property
    def pinned(self) -> str:
        """A name that loads exactly these files again."""
        return f"{self.id}@{self.revision}" if self.revision else self.id


def digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]


def tokenizer_digest(tokenizer: Any) -> str:
    return digest(tokenizer.get_vocab())


def files_digest(folders: Iterable[Path]) -> str:
    files = [file for folder in folders for pattern in _DEFINING_FILES for file in sorted(folder.glob(pattern))]
    return digest(sha256_of_files(files))


def fingerprint_in_memory(model: Any, tokenizer: Any) -> str:
    """Return the fingerprint of a model that has no files, in the form `sketch-digest`.

    The weights are summed on their own devices, since they may take 140 GB.
    """
    sums = xxhash.xxh3_128()
    for weight in chain(model.parameters(), (buffer for buffer in model.buffers() if not buffer.is_floating_point())):
        bits = weight.detach().view(_INTEGERS[weight.element_size()])
        sums.update(bits.sum(dim=-1, dtype=bits.dtype).cpu().numpy().tobytes())
    config = {key: value for key, value in json.loads(model.config.to_json_string()).items() if key not in _INCIDENTAL}
    unmerged = [
        (module.active_adapters, module.disable_adapters, module.scaling)
        for module in model.modules()
        if hasattr(module, "lora_A")
    ]
    return f"{sketch(model)}-{digest(sums.hexdigest(), config, unmerged, tokenizer_digest(tokenizer))}"


def sketch(model: Any) -> str:
    """Hash the signs of a few values of each matrix. Fine-tuning flips some signs, but a change of dtype flips none."""
    matrices = [weight for weight in backbone_of(model).parameters() if weight.dim() == 2]
    return digest([weight[len(weight) // 2, :_SKETCHED].float().signbit().tolist() for weight in matrices])[:16]


def shares_tokens(recorded: Identity, tokenizer: Any, trust_remote_code: bool) -> bool:
    """Return whether `tokenizer` is the recorded one, apart from added tokens.

    Only a digest of the original is recorded. Removing the last few added tokens usually reproduces that digest, which
    avoids loading the original tokenizer.
    """
    tokens, added = dict(sorted(tokenizer.get_vocab().items())), tokenizer.get_added_vocab()
    for token in sorted(added, key=added.get, reverse=True)[:_FEW_ADDED_TOKENS]:
        if digest(tokens) == recorded.tokenizer:
            return True
        del tokens[token]
    if digest(tokens) == recorded.tokenizer:
        return True
    try:
        original = load_tokenizer(recorded.pinned, trust_remote_code)
    except DraftsmithError:
        return False
    return tokenizer_digest(original) == recorded.tokenizer and not _conflicts(original, tokenizer)


def require_same_tokens(name: str, tokenizer: Any, target_name: str, target_tokenizer: Any) -> None:
    """Refuse two tokenizers whose token maps differ.

    Embedding sizes are not compared, because models of one family pad their embeddings differently.
    """
    if differing := _conflicts(tokenizer, target_tokenizer):
        first, ours, theirs = differing[0], _by_id(tokenizer), _by_id(target_tokenizer)
        here, there = (repr(tokens[first]) if first in tokens else "missing" for tokens in (ours, theirs))
        raise DraftsmithError(
            f"{name} and {target_name} have different tokenizers: {len(ours):,} tokens against {len(theirs):,}, and "
            f"{len(differing):,} ids differ (id {first} is {here} in the one and {there} in the other). Choose a draft "
            "model of the target's family, or train one with `draftsmith train --method draft-model`."
        )


def _conflicts(one: Any, other: Any) -> list[int]:
    """Return the ids that the two tokenizers map to different tokens.

    An id is ignored if a fine-tune has only put an added token in a spare row, or in place of a reserved token.
    """
    ours, theirs = _by_id(one), _by_id(other)
    ordinary = (ours.keys() - one.added_tokens_decoder.keys()) | (theirs.keys() - other.added_tokens_decoder.keys())
    return sorted(i for i in ordinary if ours.get(i) != theirs.get(i))


def _by_id(tokenizer: Any) -> dict[int, str]:
    return {i: token for token, i in tokenizer.get_vocab().items()}
