"""From the names that a user gives to a loaded target and drafter."""

from dataclasses import dataclass, field, replace
from functools import cached_property

from draftsmith.data.chat import ChatFormat
from draftsmith.data.template import ChatOptions
from draftsmith.decode.batching.memory import KVBudget
from draftsmith.decode.control import Controllers
from draftsmith.decode.engine import Engine
from draftsmith.decode.settings import Arrangement, Speculation
from draftsmith.errors import DraftsmithError
from draftsmith.formats.folder import DrafterFolder
from draftsmith.heads.base import Drafter
from draftsmith.heads.draft_model import DraftModel
from draftsmith.models.contrast import Contrast
from draftsmith.models.loading import Loading, Target, load_target
from draftsmith.progress import warn

NONE, NGRAM = "none", "ngram"
_AS_USUAL = Arrangement()


@dataclass(frozen=True)
class Pairing:
    """A target, what drafts for it, and how."""

    target: Target
    drafter: Drafter | None
    speculation: Speculation
    folder: DrafterFolder | None = None
    unadapted: Target | None = None  # the target without the drafter's adapter, if that is loaded already
    controllers: Controllers = field(default_factory=Controllers)

    @cached_property
    def chat(self) -> ChatFormat:
        """Prompts are rendered as they were for the drafter's training."""
        card = self.folder and self.folder.card
        return ChatFormat(self.target.tokenizer, card.chat if card else ChatOptions())

    def original(self) -> Target:
        """The target as it was before any adapter of the drafter's."""
        if not (self.folder and self.folder.adapter):
            return replace(self.target, contrast=None)
        return self.unadapted or load_target(self.target.identity.pinned, self.target.loading)

    def engine(self, slots: int, budget: KVBudget | None = None) -> Engine:
        return Engine(self.target, self.drafter, self.speculation, slots, controllers=self.controllers, budget=budget)


def load_pairing(
    target: str | Target | None,
    drafter: str,
    speculation: Speculation,
    loading: Loading,
    arrangement: Arrangement = _AS_USUAL,
) -> Pairing:
    folder = None if drafter in (NONE, NGRAM) else DrafterFolder.open(drafter, loading.trust_remote_code)
    if arrangement.contrastive_beta and folder is None:
        raise _no_amateur(drafter)
    if target is None:
        if folder is None:
            raise DraftsmithError(f"The drafter {drafter!r} does not record a target. Name one with --target.")
        target = folder.own_target()
    unadapted = None if isinstance(target, str) else target
    if folder and folder.adapter:
        warn(f"{drafter} brings an adapter that changes the target, so the output is not the original model's.")
        name = target if isinstance(target, str) else target.identity.pinned
        target = load_target(name, loading, folder.adapter)
    elif isinstance(target, str):
        target = load_target(target, loading)

    if folder is None:
        if drafter == NGRAM and speculation.lookup is False:
            raise DraftsmithError("The drafter ngram is prompt lookup, so it cannot go with --no-lookup. Use none.")
        lookup = drafter == NGRAM or bool(speculation.lookup)
        return Pairing(target, None, speculation.model_copy(update={"lookup": lookup}))

    model = folder.load(target, target.lm.dtype, towers=False).requires_grad_(False)
    kernels = model.tune("int8" if speculation.draft_int8 else "exact" if arrangement.contrastive_beta else "fp16")
    if speculation.draft_int8 and "int8" not in kernels:
        raise DraftsmithError("An int8 draft needs float32 on a CPU with torch's quantized kernels. Leave it off here.")
    if arrangement.contrastive_beta:
        if not isinstance(model, DraftModel):
            raise _no_amateur(drafter)
        warn("Contrastive decoding changes the output distribution: this is not what the target alone would write.")
        target = replace(
            target, contrast=Contrast(model.lm, arrangement.contrastive_alpha, arrangement.contrastive_beta)
        )
    return Pairing(target, model, speculation, folder, unadapted)


def _no_amateur(drafter: str) -> DraftsmithError:
    return DraftsmithError(
        f"Contrastive decoding needs a draft model as its amateur, and {drafter} is none. Name a small language model."
    )
