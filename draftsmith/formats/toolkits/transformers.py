"""Assistants for transformers' `generate`. Its built-in block drafter has DFlash's layers under other names."""

from dataclasses import replace
from typing import Any

from torch import Tensor

from draftsmith.formats import refusals
from draftsmith.formats.base import Contents, Format, Launch
from draftsmith.formats.layouts import blocks
from draftsmith.formats.layouts.common import Config, Exported, Imported, Reader, renamed, trained_tensors
from draftsmith.heads.methods.dflash import DFlash
from draftsmith.heads.methods.draft_model import DraftModel
from draftsmith.models.anatomy import loading_class, scales_embeddings
from draftsmith.models.loading.target import Target

_MODEL_TYPE = "muse_glimmer_assistant"
_NAMES = {"fc.": "encoder.fc.", "hidden_norm.": "encoder.output_norm_enc."}


@refusals.for_target("The target scales its embeddings, and `drafter.bare_matrices` is on", refusals.of_layout("block"))
def _bare_embeddings(options: Any, target: Target) -> str | None:
    differs = scales_embeddings(target.lm) and options.bare_matrices
    return "it would scale the embeddings, so the drafter needs drafter.bare_matrices off" if differs else None


class Transformers(Format):
    name = "transformers"
    summary = "An assistant for transformers' `generate`. DFlash drafts over the whole vocabulary there."
    layouts = "language-model", "block"
    limits = (
        refusals.lacks("sliding_window"),
        refusals.lacks("causal_layers"),
        _bare_embeddings,
        refusals.lacks("previous_token_rank"),
        refusals.lacks("train_output"),
        refusals.outer_taps,
    )

    @property
    def methods(self) -> list[str]:
        """Of the block drafters, it runs only the plain one."""
        return [DraftModel.name, DFlash.name]

    def reader(self, config: Config) -> Reader | None:
        return _read if config.get("model_type") == _MODEL_TYPE else None

    def convert(self, head: DFlash, contents: Contents) -> Exported:
        config = {
            "architectures": ["MuseGlimmerAssistantModel"],
            **blocks.block_layers(head, _MODEL_TYPE),
            **blocks.block_keys(head),
            "block_size": head.options.block_size,
            **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),
        }
        return Exported(config, renamed(trained_tensors(head), _NAMES))

    def command(self, contents: Contents, launch: Launch) -> str:
        drafter, target = contents.drafter, launch.adapter or contents.base_model
        if isinstance(drafter, DraftModel):
            drafter_class, arguments = loading_class(drafter.lm), ""
        else:
            drafter_class, arguments = "AutoModel", ', speculation_type="dflash"'
        return (
            f"target = {loading_class(contents.target.lm)}.from_pretrained({target!r})\n"
            f"drafter = {drafter_class}.from_pretrained({launch.place!r}, dtype=target.dtype)\n"
            f"target.generate(**inputs, assistant_model=drafter{arguments})"
        )


def _read(config: Config, tensors: dict[str, Tensor]) -> Imported:
    imported = blocks.read_block(config, renamed(tensors, {theirs: ours for ours, theirs in _NAMES.items()}))
    return replace(imported, options=imported.options | {"bare_matrices": False})


TRANSFORMERS = Transformers()
