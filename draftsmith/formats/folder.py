"""Opening whatever names a drafter, and Draftsmith's own folder: `config.json` and `model.safetensors`.

A draft model's folder is also an ordinary transformers folder, with our keys added to its config.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from draftsmith.data.chat.template import ChatOptions
from draftsmith.errors import DraftsmithError
from draftsmith.files import read_json, read_versioned, share_like, write_json, writing
from draftsmith.formats.foreign import may_be_foreign, read_foreign, read_tensors, recorded_target
from draftsmith.formats.layouts import mtp_module
from draftsmith.formats.layouts.common import CONFIG, WEIGHTS, Imported
from draftsmith.formats.locate import fetch_config, fetch_folder
from draftsmith.heads import DRAFT_MODEL, HEADS, METHODS
from draftsmith.heads.base import Drafter, Head
from draftsmith.heads.methods.draft_model import DraftModel
from draftsmith.heads.methods.native_mtp import NativeMtp
from draftsmith.models.anatomy import embedding_matrix
from draftsmith.models.checks.support import adopt
from draftsmith.models.loading.checkpoint import MissingRevision, hub_parts, lineage, load_config, load_tokenizer
from draftsmith.models.loading.identity import Identity, require_same_tokens, shares_tokens
from draftsmith.models.loading.saving import drop_config_keys, save_language_model
from draftsmith.models.loading.target import Target, load_model
from draftsmith.options.loading import Loading, dtype_name
from draftsmith.progress import warn
from draftsmith.schema import Schema
from draftsmith.version import __version__

FORMAT_VERSION = 1
ADAPTER, HELD_OUT = "adapter", "heldout.jsonl"
WEIGHT_FILES = "model*.safetensors"  # a large draft model has several
SIDECAR = "draftsmith.json"  # our own config, in every export
RUN = "run.json"  # in the output folder of a training run
_MARK = "draftsmith_version"


class Answers(Schema):
    """How the target wrote the answers that the drafter learnt from."""

    temperature: float
    max_new_tokens: int
    top_p: float | None = None


class DrafterConfig(Schema):
    """What a drafter records about itself."""

    method: str
    target: Identity
    taps: tuple[int, ...]
    options: dict[str, Any]
    chat: ChatOptions
    answers: Answers | None  # None if another toolkit trained it
    adapts_target: bool = False  # a LoRA adapter for the target lies beside the weights
    served_teacher: bool = False  # It learnt from a server, so its target may be too large to load.
    saw_images: bool = False  # Its training data had some.


@dataclass(frozen=True)
class DrafterFolder:
    """One of our folders, a head in another toolkit's format, or any causal language model."""

    name: str  # as it was given
    path: Path | None = None  # None for a language model that transformers will fetch
    config: DrafterConfig | None = None
    imported: Imported | None = None
    recorded_target: str | None = None

    @classmethod
    def open(cls, name: str, trust_remote_code: bool = False) -> "DrafterFolder":
        local, file = Path(name).is_dir(), Path(name) / CONFIG
        if name == NativeMtp.name and not local:  # the target's own, as it is
            return cls(name, imported=Imported(NativeMtp.name, {}, {}))
        if local and not file.is_file():
            if (Path(name) / RUN).is_file():
                raise DraftsmithError(f"The run in {name} has not finished. Run its train command again to resume it.")
            load_config(name, trust_remote_code)  # it may be an adapter, and is otherwise reported
            return cls(name, Path(name))
        content = read_json(file if local else (file := fetch_config(name)))
        if not (local or _MARK in content or may_be_foreign(content) or hub_parts(name)[1]):
            load_config(name, trust_remote_code)
            return cls(name)

        if local and (Path(name) / RUN).is_file() and not any(Path(name).glob(WEIGHT_FILES)):
            raise DraftsmithError(
                f"{Path(name) / WEIGHTS} is missing. Run its train command again to rebuild it from a checkpoint."
            )

        path = Path(name) if local else fetch_folder(name, file)
        holder = file if _MARK in content else path / SIDECAR
        config = _read_config(name, holder) if holder.is_file() else None
        imported = read_foreign(name, path, content) if _MARK not in content and may_be_foreign(content) else None
        if config and config.method == NativeMtp.name and _MARK not in content:
            imported = mtp_module.read(path, config.options, trust_remote_code)
        if config and imported and config.options.get("image_embeddings"):  # No other format records this.
            imported.options["image_embeddings"] = True
        if not (config or imported):
            load_config(str(path), trust_remote_code)
        return cls(name, path, config, imported, config.target.id if config else recorded_target(content))

    @property
    def method(self) -> str:
        return self.imported.method if self.imported else self.config.method if self.config else DRAFT_MODEL

    @property
    def options(self) -> dict[str, Any]:
        return (
            self.imported.options if self.imported else self.config.options if self.config else {"student": self.name}
        )

    @property
    def adapter(self) -> Path | None:
        return self.path / ADAPTER if self.path and self.config and self.config.adapts_target else None

    @property
    def served_teacher(self) -> bool:
        return bool(self.config and self.config.served_teacher)

    def draft_vocab_size(self) -> int | None:
        """Return the size of a head's draft vocabulary, if it records one."""
        tensors = self.imported.tensors if self.imported else read_tensors(self.path or Path(), [WEIGHTS])
        return len(tensors["vocabulary"]) if "vocabulary" in tensors else None

    def own_target(self) -> str:
        """The name of the target that it records, at the recorded revision for as long as the Hub has that."""
        if not self.recorded_target:
            raise DraftsmithError(f"The drafter {self.name!r} does not record a target. Name one with --target.")
        if not (self.config and self.config.target.revision):
            return self.recorded_target
        try:
            lineage(pinned := self.config.target.pinned)
        except MissingRevision:
            warn(f"{self.recorded_target} no longer has the revision {self.config.target.revision}. Using its latest.")
            return self.recorded_target
        return pinned

    def load(self, target: Target, dtype: torch.dtype, towers: bool = True) -> Drafter:
        """The drafter, on the target's device. Loading is strict. Without its `towers`, it cannot be saved again."""
        if self.method in HEADS:
            drafter: Drafter = self._load_head(target).to(target.lm.device, dtype)
        else:
            source, trusted = str(self.path or self.name), target.loading.trust_remote_code
            require_same_tokens(self.name, load_tokenizer(source, trusted), target.identity.id, target.tokenizer)
            settings = {"device": str(target.lm.device), "dtype": dtype_name(dtype), "trust_remote_code": trusted}
            model = load_model(source, Loading().model_copy(update=settings), towers=towers)
            drafter = DraftModel(target, adopt(self.name, model))
        if self.config and target.differs_from(self.config.target, adapted=self.config.adapts_target):
            warn(
                f"{self.name} was trained for {self.config.target.id}, and {target.identity.id} now has other weights. "
                "The output is unaffected, but fewer drafts may be accepted."
            )
        return drafter

    def _load_head(self, target: Target) -> Head:
        kind = HEADS[self.method]
        options = kind.Options.parse(self.options, f"options in {self.name}")
        if self.path is None:
            return kind(target, options, torch.arange(target.lm.vocab_size))
        if self.config:
            self._require_same_shape(self.config.target, target)
        if self.imported:
            tensors = {"vocabulary": torch.arange(target.lm.vocab_size)} | self.imported.tensors
            self._drop_embedding(tensors, target)
        else:
            tensors = read_tensors(self.path, [WEIGHTS])
        vocabulary = tensors.get("vocabulary", torch.empty(0))
        resized = self.config is not None and self.config.target.vocab_size != target.lm.vocab_size
        if resized and (vocabulary >= target.lm.vocab_size).any():
            raise self._needs_its_rows(target, "its draft vocabulary includes rows that are gone")
        if resized and (getattr(options, "mask_token_id", None) or 0) >= target.lm.vocab_size:
            raise self._needs_its_rows(target, "its mask token is in a row that is gone")
        if not torch.equal(vocabulary, vocabulary.clamp(0, target.lm.vocab_size - 1).unique()) or not len(vocabulary):
            raise DraftsmithError(
                f"{self.name} has no valid draft vocabulary for this target. Restore it, or train again."
            )
        head = kind(target, options, vocabulary)
        expected = {name: tensor.shape for name, tensor in head.own_tensors().items()}
        found = {name: tensor.shape for name, tensor in tensors.items()}
        if wrong := sorted(name for name in expected | found if expected.get(name) != found.get(name)):
            if resized and all(name in found and expected.get(name, [])[:1] == (head.vocab_size,) for name in wrong):
                raise self._needs_its_rows(target, f"its {wrong[0]} has a row for each of those")
            raise DraftsmithError(
                f"{self.name} does not match its config and {target.identity.id}: {', '.join(wrong[:4])} missing, "
                "unexpected or of another shape. Check the target, restore the folder, or train again."
            )
        head.float().load_state_dict(tensors, strict=False)
        return head

    def _needs_its_rows(self, target: Target, cause: str) -> DraftsmithError:
        assert self.config
        rows = self.config.target.vocab_size
        return DraftsmithError(
            f"{self.name} was trained for an embedding of {rows:,} rows, and {cause}: {target.identity.id} has "
            f"{target.lm.vocab_size:,}. Save it after resize_token_embeddings({rows}), or train a drafter for it."
        )

    def _drop_embedding(self, tensors: dict[str, torch.Tensor], target: Target) -> None:
        shipped, own = tensors.pop("embed_tokens.weight", None), embedding_matrix(target.lm)
        if shipped is not None and not (
            shipped.shape == own.shape and torch.allclose(shipped.to(own), own, 0.02, 1e-3)
        ):
            warn(f"{self.name} brings an embedding that is not this target's. The target's is used, as SGLang does.")

    def _require_same_shape(self, trained_for: Identity, target: Target) -> None:
        """The embeddings may differ by rows that hold no token, since `resize_token_embeddings` trims the padding."""
        fits_both = max(target.tokenizer.get_vocab().values()) < min(trained_for.vocab_size, target.lm.vocab_size)
        differences = [
            f"{key} {getattr(target.identity, key)} instead of {getattr(trained_for, key)}"
            for key in ("hidden_size", "num_layers", *(() if fits_both else ("vocab_size",)))
            if getattr(target.identity, key) != getattr(trained_for, key)
        ]
        if not shares_tokens(trained_for, target.tokenizer, target.loading.trust_remote_code):
            differences.append("another tokenizer")
        if differences:
            raise DraftsmithError(
                f"{self.name} was trained for {trained_for.id}, and {target.identity.id} has {', '.join(differences)}. "
                "Use the drafter with its own target, or train one for this target."
            )


def _read_config(name: str, file: Path) -> DrafterConfig:
    content = read_versioned(file, FORMAT_VERSION)
    config = DrafterConfig.parse({key: content[key] for key in DrafterConfig.model_fields if key in content}, str(file))
    if config.method not in METHODS:
        raise DraftsmithError(f"{name} uses the method {config.method!r}, which this release lacks. Upgrade it.")
    return config


def config_content(config: DrafterConfig) -> dict[str, Any]:
    return {"format_version": FORMAT_VERSION, _MARK: __version__, **config.model_dump(mode="json")}


def forget_config(drafter: DraftModel) -> None:
    """Remove our keys from a draft model's config, since transformers would write them into every copy."""
    drop_config_keys(drafter.lm, _MARK, ["format_version", *DrafterConfig.model_fields])


def save_drafter(folder: Path, drafter: Drafter, config: DrafterConfig, tokenizer: Any) -> None:
    content = config_content(config)
    with writing(folder):
        if isinstance(drafter, DraftModel):
            save_language_model(folder, drafter.lm, tokenizer)
            content = read_json(folder / CONFIG) | content
        elif isinstance(drafter, Head):
            folder.mkdir(parents=True, exist_ok=True)
            save_file({name: tensor.contiguous() for name, tensor in drafter.own_tensors().items()}, folder / WEIGHTS)
    write_json(folder / CONFIG, content)
    share_like(folder / CONFIG, folder.rglob("*.safetensors"))
