"""Draftsmith's drafter folder: `config.json` and `model.safetensors`.

A draft model's folder is also an ordinary transformers folder, with our keys added to its config.
"""

from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from draftsmith.data.chat import ChatOptions
from draftsmith.errors import DraftsmithError
from draftsmith.files import read_json, read_versioned, write_json, writing
from draftsmith.heads import HEADS, draft_model
from draftsmith.heads.base import Drafter, Head
from draftsmith.heads.draft_model import DraftModel
from draftsmith.progress import warn
from draftsmith.schema import Schema
from draftsmith.target.identity import Identity, require_same_tokens, tokenizer_digest
from draftsmith.target.loading import Loading, Target, dtype_name, load_config, load_model, load_tokenizer
from draftsmith.target.support import adopt

FORMAT_VERSION = 1
CONFIG, WEIGHTS, ADAPTER, HELD_OUT = "config.json", "model.safetensors", "adapter", "heldout.jsonl"
RUN = "run.json"  # in the output folder of a training run


class Answers(Schema):
    """How the target wrote the answers that the drafter learnt from."""

    temperature: float
    max_new_tokens: int


class Card(Schema):
    """What a drafter records about itself."""

    method: str
    target: Identity
    taps: tuple[int, ...]
    options: dict[str, Any]
    chat: ChatOptions
    answers: Answers
    adapts_target: bool = False  # a LoRA adapter for the target lies beside the weights


@dataclass(frozen=True)
class DrafterFolder:
    """A folder that Draftsmith wrote, or else, with no card, the id or folder of any causal language model."""

    name: str
    card: Card | None

    @classmethod
    def open(cls, name: str) -> "DrafterFolder":
        config = Path(name) / CONFIG
        if not config.is_file() and (Path(name) / RUN).is_file():
            raise DraftsmithError(f"The run in {name} has not finished. Run its train command again to resume it.")
        if not config.is_file() or "draftsmith_version" not in read_json(config):
            load_config(name)  # so that a mistyped name is reported as such, and early
            return cls(name, None)
        content = read_versioned(config, FORMAT_VERSION)
        card = Card.parse({key: content[key] for key in Card.model_fields if key in content}, str(config))
        if card.method not in (*HEADS, draft_model.METHOD):
            raise DraftsmithError(f"{name} uses the method {card.method!r}, which this release lacks. Upgrade it.")
        return cls(name, card)

    @property
    def adapter(self) -> Path | None:
        return Path(self.name) / ADAPTER if self.card and self.card.adapts_target else None

    def load(self, target: Target, dtype: torch.dtype) -> Drafter:
        """The drafter, on the target's device. Loading is strict, and never unpickles one of our folders."""
        if self.card and self.card.method in HEADS:
            drafter: Drafter = self._load_head(self.card, target).to(target.lm.device, dtype)
        else:
            require_same_tokens(self.name, load_tokenizer(self.name), target.identity.id, target.tokenizer)
            loading = Loading().model_copy(update={"device": str(target.lm.device), "dtype": dtype_name(dtype)})
            drafter = DraftModel(target, adopt(self.name, load_model(self.name, loading)))
        if self.card and self.card.target.fingerprint != target.identity.fingerprint:
            warn(
                f"{self.name} was trained for {self.card.target.id}, and {target.identity.id} now has other weights. "
                "The output is unaffected, but fewer drafts may be accepted."
            )
        return drafter

    def _load_head(self, card: Card, target: Target) -> Head:
        self._require_same_shape(card.target, target)
        kind, file = HEADS[card.method], Path(self.name) / WEIGHTS
        try:
            tensors = load_file(file)
        except (OSError, SafetensorError) as error:
            raise DraftsmithError(f"Could not read {file}: {error}. Restore the file, or train again.") from error
        vocabulary = tensors.get("vocabulary", torch.empty(0))
        if not torch.equal(vocabulary, vocabulary.clamp(0, target.lm.vocab_size - 1).unique()) or not len(vocabulary):
            raise DraftsmithError(f"{file} has no valid draft vocabulary. Restore the file, or train again.")
        head = kind(target, kind.Options.parse(card.options, f"options in {self.name}"), vocabulary)
        expected = {name: tensor.shape for name, tensor in head.own_tensors().items()}
        found = {name: tensor.shape for name, tensor in tensors.items()}
        if wrong := sorted(name for name in expected | found if expected.get(name) != found.get(name)):
            raise DraftsmithError(
                f"{file} does not match its config: {', '.join(wrong[:4])} missing, unexpected or of another shape. "
                "Restore the folder, or train again."
            )
        head.load_state_dict(tensors, strict=False)
        return head

    def _require_same_shape(self, trained_for: Identity, target: Target) -> None:
        differences = [
            f"{key} {getattr(target.identity, key)} instead of {getattr(trained_for, key)}"
            for key in ("hidden_size", "num_layers", "vocab_size")
            if getattr(target.identity, key) != getattr(trained_for, key)
        ]
        if tokenizer_digest(target.tokenizer) != trained_for.tokenizer:
            differences.append("another tokenizer")
        if differences:
            raise DraftsmithError(
                f"{self.name} was trained for {trained_for.id}, and {target.identity.id} has {', '.join(differences)}. "
                "Use the drafter with its own target, or train one for this target."
            )


def save_drafter(folder: Path, drafter: Drafter, card: Card, tokenizer: Any) -> None:
    config: dict[str, Any] = {"format_version": FORMAT_VERSION, "draftsmith_version": version("draftsmith")}
    config |= card.model_dump(mode="json")
    with writing(folder):
        if isinstance(drafter, DraftModel):
            drafter.lm.model.save_pretrained(folder)
            tokenizer.save_pretrained(folder)
            config = read_json(folder / CONFIG) | config
        elif isinstance(drafter, Head):
            folder.mkdir(parents=True, exist_ok=True)
            save_file({name: tensor.contiguous() for name, tensor in drafter.own_tensors().items()}, folder / WEIGHTS)
    write_json(folder / CONFIG, config)
