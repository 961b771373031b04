"""Loading a target and a drafter from the names that a user gives."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from os import PathLike, fspath
from typing import Any

from draftsmith.data.chat.format import ChatFormat
from draftsmith.data.chat.template import ChatOptions
from draftsmith.decode.batching.memory import KVBudget
from draftsmith.decode.control import Controllers
from draftsmith.decode.engine import Engine
from draftsmith.errors import DraftsmithError
from draftsmith.formats.folder import DrafterFolder
from draftsmith.heads.base import Drafter
from draftsmith.heads.methods.draft_model import DraftModel
from draftsmith.models.contrast import Contrast
from draftsmith.models.loading.in_memory import LoadedModel
from draftsmith.models.loading.target import Target, load_target
from draftsmith.options.decoding import PairConfig, Speculation
from draftsmith.options.loading import Loading
from draftsmith.progress import warn

NONE, NGRAM = "none", "ngram"
_DEFAULT_PAIR_CONFIG = PairConfig()


@dataclass(frozen=True)
class ModelPair:
    """A loaded target, its drafter, and the settings with which they speculate."""

    target: Target
    drafter: Drafter | None
    speculation: Speculation
    folder: DrafterFolder | None = None
    unadapted: Target | None = None  # the target without the drafter's adapter, if that is loaded already
    controllers: Controllers = field(default_factory=Controllers)

    @cached_property
    def chat(self) -> ChatFormat:
        """Prompts are rendered as they were for the drafter's training."""
        config = self.folder and self.folder.config
        return self.target.chat(config.chat if config else ChatOptions())

    def original(self) -> Target:
        """The target as it was before any adapter of the drafter's."""
        if not (self.folder and self.folder.adapter):
            return replace(self.target, contrast=None)
        return self.unadapted or load_target(self.target.source, self.target.loading)

    def engine(self, slots: int, budget: KVBudget | None = None) -> Engine:
        return Engine(self.target, self.drafter, self.speculation, slots, controllers=self.controllers, budget=budget)


def load_pair(
    target: str | LoadedModel | Target | None,
    drafter: str | DrafterFolder,
    speculation: Speculation,
    loading: Loading,
    pair_config: PairConfig = _DEFAULT_PAIR_CONFIG,
) -> ModelPair:
    folder = open_drafter(drafter, loading) if isinstance(drafter, str) else drafter
    drafter = drafter if isinstance(drafter, str) else drafter.name
    if pair_config.contrastive_beta and folder is None:
        raise _no_amateur(drafter)
    if target is None:
        if folder is None:
            raise DraftsmithError(f"The drafter {drafter!r} does not record a target. Name one with --target.")
        target = folder.own_target()
    unadapted = target if isinstance(target, Target) else None
    if folder and folder.adapter:
        warn(f"{drafter} brings an adapter that changes the target, so the output is not the original model's.")
        target = load_target(target.source if isinstance(target, Target) else target, loading, folder.adapter)
    elif not isinstance(target, Target):
        target = load_target(target, loading)

    if folder is None:
        if drafter == NGRAM and speculation.lookup is False:
            raise DraftsmithError("The drafter ngram is prompt lookup, so it cannot go with --no-lookup. Use none.")
        lookup = drafter == NGRAM or bool(speculation.lookup)
        return ModelPair(target, None, speculation.model_copy(update={"lookup": lookup}))

    model = folder.load(target, target.lm.dtype, towers=False).requires_grad_(False)
    kernels = model.tune("int8" if speculation.draft_int8 else "exact" if pair_config.contrastive_beta else "fp16")
    if speculation.draft_int8 and "int8" not in kernels:
        raise DraftsmithError("An int8 draft needs float32 on a CPU with torch's quantized kernels. Leave it off here.")
    if pair_config.contrastive_beta:
        if not isinstance(model, DraftModel):
            raise _no_amateur(drafter)
        warn("Contrastive decoding changes the output distribution: this is not what the target alone would write.")
        target = replace(
            target, contrast=Contrast(model.lm, pair_config.contrastive_alpha, pair_config.contrastive_beta)
        )
    return ModelPair(target, model, speculation, folder, unadapted)


def open_drafter(name: str, loading: Loading) -> DrafterFolder | None:
    """Plain decoding and lookup have no folder."""
    return None if name in (NONE, NGRAM) else DrafterFolder.open(name, loading.trust_remote_code)


def drafter_name(drafter: Any) -> str:
    if not isinstance(drafter, str | PathLike):
        raise DraftsmithError(
            f"A drafter is a folder or a Hub id, not {type(drafter).__name__}. Save it with `save_pretrained`."
        )
    return fspath(drafter)


def _no_amateur(drafter: str) -> DraftsmithError:
    return DraftsmithError(
        f"Contrastive decoding needs a draft model as its amateur, and {drafter} is none. Name a small language model."
    )
