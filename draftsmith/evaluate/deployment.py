"""What a serving engine would make of a drafter: the best chain and its predicted speedup, by concurrency."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from draftsmith.errors import DraftsmithError
from draftsmith.evaluate.cost_model import LONGEST, CostModel
from draftsmith.evaluate.figures import FEWEST_PROMPTS
from draftsmith.evaluate.results import Evaluation
from draftsmith.evaluate.roofline import Machine, Roofline
from draftsmith.formats.folder import DrafterFolder
from draftsmith.formats.support import ENGINES, LLAMA_CPP
from draftsmith.models.borrowing import Borrowed
from draftsmith.models.cards import CARDS, card_of

_CONCURRENCIES = 1, 8, 32, 128
_USUAL_CONTEXT = 1024  # for results that do not record theirs
_LARGEST_BATCH = 4096


@dataclass(frozen=True)
class Serving:
    """Where a drafter is to run. What is not named is as where it was measured."""

    engine: str | None = None
    hardware: str | None = None
    batch_size: int | None = None

    def __post_init__(self) -> None:
        if self.engine is not None and self.engine not in ENGINES:
            raise DraftsmithError(f"There is no engine {self.engine!r}. The engines are: {', '.join(ENGINES)}.")
        if self.batch_size is not None and not 1 <= self.batch_size <= _LARGEST_BATCH:
            raise DraftsmithError(f"--batch-size takes 1 to {_LARGEST_BATCH:,} concurrent requests.")
        if self.hardware is not None:
            Machine.parse(self.hardware)


def can_predict(results: Evaluation) -> bool:
    """Whether the chain was measured on enough prompts for a speedup to be stated."""
    chain = results.credited["chain"]
    return bool(chain) and chain.get("prompts", results.prompts) >= FEWEST_PROMPTS


def usual_hardware(engine: str | None, device: torch.device, cards: int) -> str | None:
    """The cards in use. From a CPU, vLLM and SGLang are taken to be bound for an H100, and llama.cpp for that CPU."""
    if name := next((name for name, card in CARDS.items() if card == card_of(device)), None):
        return f"{cards}x{name}" if cards > 1 else name
    return "h100" if engine not in (None, LLAMA_CPP) and device.type == "cpu" else None


@dataclass(frozen=True)
class Predictor:
    """Cost models for a drafter's results: by the roofline if there is hardware, and else by the measured costs."""

    results: Evaluation
    hardware: str | None
    roofline: Roofline | None

    @classmethod
    def of(
        cls,
        results: Evaluation,
        folder: DrafterFolder | None,
        hardware: str | None,
        trust_remote_code: bool = False,
        borrowed: Borrowed | None = None,
    ) -> "Predictor":
        hardware = hardware or (results.deployment or {}).get("hardware")
        if not hardware:
            return cls(results, None, None)
        if not (folder and results.chain):
            raise DraftsmithError("--hardware needs the results of a drafter, and these are of lookup alone.")
        return cls(results, hardware, Roofline.of(folder, borrowed or results.target, trust_remote_code))

    @property
    def machine(self) -> Machine | None:
        return Machine.parse(self.hardware).holding(self.roofline.target) if self.hardware and self.roofline else None

    def model(self, batch_size: int | None = None) -> CostModel:
        chain, timed = self.results.credited["chain"], self.results.settings["batch_size"]
        if self.roofline and self.machine:
            context, longest = chain.get("context", _USUAL_CONTEXT), max(LONGEST, chain["longest"] or 0)
            return CostModel.of(chain, self.roofline.costs(self.machine, batch_size or 1, context, longest))
        if self.results.costs and batch_size not in (None, timed):
            raise DraftsmithError(f"These costs were timed in a batch of {timed}. For another, add --hardware.")
        return CostModel.measured(self.results)

    def deployment(self, engine: str | None, batch_size: int | None = None) -> dict[str, Any]:
        """Its first row is the one for `batch_size`."""
        sizes = (
            [batch_size or 1, *_CONCURRENCIES] if self.machine else [batch_size or self.results.settings["batch_size"]]
        )
        return {
            "engine": engine,
            "hardware": self.hardware,
            "cards": self.machine.count if self.machine else 1,
            "basis": f"the roofline of {self.machine.name}"
            if self.machine
            else f"costs timed on {self.results.environment['hardware']}",
            "by_concurrency": [{"batch_size": size, **_best_chain(self.model(size))} for size in dict.fromkeys(sizes)],
        }


def _best_chain(model: CostModel) -> Mapping[str, Any]:
    length = model.best_length()
    return {
        "num_speculative_tokens": length,
        "mean_accepted_length": model.tokens(length),
        "predicted_speedup": 1 / model.time_per_token(length),
    }
