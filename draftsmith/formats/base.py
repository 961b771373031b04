"""What every format says of itself."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from draftsmith.files import read_json, write_json, writing
from draftsmith.formats import refusals
from draftsmith.formats.folder import CONFIG, DrafterConfig
from draftsmith.formats.layouts.blocks import variant_of
from draftsmith.formats.layouts.common import Config, Exported, Reader
from draftsmith.formats.refusals import Refusal
from draftsmith.heads import METHODS
from draftsmith.heads.base import Drafter, Layout
from draftsmith.heads.methods.dflash import BlockHead
from draftsmith.heads.methods.draft_model import DraftModel
from draftsmith.models.loading.saving import checkpoint_dtype, resize_vocabulary, save_language_model
from draftsmith.models.loading.target import Target
from draftsmith.options.loading import dtype_name


@dataclass(frozen=True)
class Contents:
    """What an export is written from."""

    drafter: Drafter
    config: DrafterConfig
    target: Target
    base_model: str  # the model that an engine loads. For a LoRA target it is the one under the adapter
    length: int  # the tokens to draft
    # From each number of concurrent requests on, the tokens to draft. It is empty if one length suits all loads.
    schedule: Mapping[int, int] = field(default_factory=dict)
    samples_drafts: bool = False  # Drafts are sampled, and verified as a block.

    @property
    def method(self) -> str:
        """The method that other toolkits take the drafter for."""
        return variant_of(self.drafter).method if isinstance(self.drafter, BlockHead) else self.drafter.name


@dataclass(frozen=True, kw_only=True)
class Launch:
    """How an export is to be served."""

    place: str  # its folder or Hub id
    on_hub: bool = False
    adapter: str | None = None  # of a LoRA target
    lora_rank: int = 0
    concurrency: int | None = None  # the requests that must be able to run at once
    gpus: int = 1  # that the target is split over
    trust_remote_code: bool = False  # as the user has allowed for the target
    min_probability: float = 0.0  # below which a draft stops, in an engine that can do that
    file_type: str | None = None  # of the target, in an engine that converts it
    drafter_file_type: str | None = None


class Format(ABC):
    """A way of storing drafters. To add one, subclass this in a new file and list it in `formats/__init__.py`."""

    name: str
    summary: str  # for the reference
    layouts: tuple[Layout, ...] = ()  # those that it holds
    limits: tuple[Refusal, ...] = ()  # what it cannot hold of those, beside what no other toolkit can
    weight_files: tuple[str, ...] = ()  # the names of its weights, if they are not those that transformers uses
    engine: str | None = None  # the one that serves it, whose speedup is predicted

    @property
    def methods(self) -> list[str]:
        return [name for layout in self.layouts for name, method in METHODS.items() if method.layout == layout]

    @property
    def refusals(self) -> tuple[Refusal, ...]:
        return refusals.ADAPTED_TARGET, *refusals.unexportable_options(), *self.limits, refusals.output_bias

    def turned_off(self, method: str) -> dict[str, bool]:
        """Return the options that are on by default, and that a new head gives up so that this format can hold it."""
        lacking = (refusal.option for refusal in self._refusals_of(method) if refusal.option)
        return {option: False for option in lacking if refusals.default_of(METHODS[method], option) is True}

    def substitutes(self, method: str, options: Any) -> dict[str, bool]:
        """Return the options that take the place of those which a new head has given up."""
        return {
            refusal.substitute: not getattr(options, refusal.option)
            for refusal in self._refusals_of(method)
            if refusal.option and refusal.substitute
        }

    def _refusals_of(self, method: str) -> list[Refusal]:
        held = method in self.methods
        return [refusal for refusal in self.refusals if held and refusal.concerns(METHODS[method])]

    def reader(self, config: Config) -> Reader | None:
        """Return the function that reads a head with this config, if the config is in this format."""
        return None

    def write(self, folder: Path, contents: Contents) -> None:
        drafter, target = contents.drafter, contents.target
        with writing(folder):
            if isinstance(drafter, DraftModel):
                # Engines want the target's vocabulary size, padding included.
                resize_vocabulary(drafter.lm, target.lm.vocab_size)
                save_language_model(folder, drafter.lm, target.tokenizer, num_assistant_tokens=contents.length)
            else:
                self.convert(drafter, contents).save(folder)
        # Some engines run a drafter in the dtype of its own config, and fail if that is not the target's.
        write_json(folder / CONFIG, read_json(folder / CONFIG) | {"dtype": dtype_name(checkpoint_dtype(target))})

    def convert(self, head: Any, contents: Contents) -> Exported:
        """Return the config and the tensors of a head, whose layout is one of `layouts`."""
        raise NotImplementedError(f"{self.name} cannot convert the layout {head.layout}")

    @abstractmethod
    def command(self, contents: Contents, launch: Launch) -> str:
        """Return the command or the code that runs the export."""
