"""What each method could gain for a target, before any drafter exists. It needs only the target's config."""

from dataclasses import dataclass, replace

import torch

from draftsmith.errors import DraftsmithError
from draftsmith.evaluate.prediction.cost_model import LONGEST, CostModel
from draftsmith.evaluate.prediction.roofline import Machine, Roofline
from draftsmith.formats import ENGINES
from draftsmith.formats.design import Design
from draftsmith.heads import HEADS
from draftsmith.heads.base import SIZE_OPTIONS, Head, LayerOptions, default_vocab_size
from draftsmith.models.loading.outer_layers import load_shape
from draftsmith.models.loading.target import Target
from draftsmith.models.sizes import Sizes
from draftsmith.pipeline.planning.context import GPU_WINDOW
from draftsmith.pipeline.run.choosing import auto_order
from draftsmith.progress import log


@dataclass(frozen=True)
class Prospects:
    machine: Machine
    heads: dict[str, tuple[Roofline, int | None]]  # by method: its passes, and its longest draft

    @classmethod
    def of(cls, name: str, engine: str, hardware: str) -> "Prospects":
        """Each head that the engine serves has the size and the window that a long run on GPUs would give it."""
        target, heads = load_shape(name), {}
        for method in (method for method in auto_order() if method in HEADS and method in ENGINES[engine].methods):
            try:
                HEADS[method].check_target(target)
                head = _largest_head(HEADS[method], target, engine)
                obstacle = Design(method, head.options, False, target).obstacle(engine)
            except DraftsmithError as reason:
                obstacle = str(reason).rstrip(".")
            if obstacle:
                log(f"{method} is left out for {ENGINES[engine].title}: {obstacle}.")
            else:
                windowed = head.options.model_copy(update={"sliding_window": GPU_WINDOW})
                window = None if Design(method, windowed, False).obstacle(engine) else GPU_WINDOW
                heads[method] = replace(Roofline.of_loaded(head, target.lm), window=window), head.max_depth
        if not heads:
            raise DraftsmithError(f"{ENGINES[engine].title} serves no head for {name}. Try another --engine.")
        machine = Machine.parse(hardware).holding(work := next(iter(heads.values()))[0].target)
        if (weights := work.weights_read()) > (machine.count or 1) * machine.gpu.memory:
            raise DraftsmithError(
                f"The weights of {name} take {weights / 1e9:,.0f} GB, which {machine.name} cannot hold. Name more GPUs."
            )
        return cls(machine, heads)

    def model(self, method: str, load: int, context: int, acceptance: float) -> CostModel:
        roofline, longest = self.heads[method]
        costs = roofline.costs(self.machine, load, context, max(LONGEST, longest or 0))
        return CostModel.of({"conditional_acceptance": [acceptance], "longest": longest, "length": longest or 0}, costs)


def _largest_head(kind: type[Head], target: Target, engine: str) -> Head:
    largest = kind.gpu_sizes[0].options if kind.gpu_sizes else {}
    chosen = {**largest, **kind.options_for_engines(target), **ENGINES[engine].turned_off(kind.name)}
    if "mask_token_id" in kind.Options.model_fields:  # Any will do, and choosing one would need the tokenizer.
        chosen["mask_token_id"] = 0
    if issubclass(kind.Options, LayerOptions):
        sizes = kind.default_sizes(kind.Options(**chosen), Sizes.servable(target.lm), on_gpu=True)
        chosen |= {option: getattr(sizes, size) for option, size in SIZE_OPTIONS.items()}
    vocab_size = target.lm.vocab_size
    drafted = vocab_size if kind.drafts_whole_vocabulary else min(vocab_size, default_vocab_size(vocab_size))
    with torch.device("meta"):
        return kind(target, kind.Options(**chosen), torch.arange(drafted))
