"""What a round cost in a running engine. `eval --endpoint` stores it in the cache, where every prediction finds it.

A round's cost depends on the drafter's shape and not on its weights, so one that was measured with an untrained head
predicts for a trained one.
"""

import math
import re
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from pydantic import PositiveFloat, TypeAdapter

from draftsmith.errors import DraftsmithError
from draftsmith.evaluate.prediction.cost_model import CostModel, monotone
from draftsmith.evaluate.prediction.roofline import Roofline
from draftsmith.files import default_cache, read_record, write_record
from draftsmith.formats import ENGINES
from draftsmith.models.loading.identity import digest
from draftsmith.progress import warn

FORMAT_VERSION = 1
_STRONG_ACCEPTANCE = 0.8  # about that of the best published heads
WORTHWHILE = 1.1  # a speedup
_SAME_SIZE = 1.25  # a factor between two drafters' weights. A draft vocabulary follows the data


@dataclass(frozen=True)
class DrafterShape:
    method: str
    weights: PositiveFloat  # that a drafting step multiplies by
    block_size: int

    @classmethod
    def of(cls, method: str, roofline: Roofline) -> Self:
        work = roofline.drafter
        return cls(method, work.active, roofline.block_size)

    def distance(self, other: "DrafterShape") -> float:
        alike = (self.method, self.block_size) == (other.method, other.block_size)
        return abs(math.log(self.weights / other.weights)) if alike else math.inf


@dataclass(frozen=True, kw_only=True)
class EngineCosts:
    """Costs are in the engine's own plain steps, and have the meanings of `CostModel`'s."""

    engine: str
    hardware: str
    drafter: DrafterShape
    file_type: str | None = None  # of the target, if the engine tells it
    batch_size: int = 1
    num_speculative_tokens: int  # that the server drafted
    verify: list[PositiveFloat] = field(default_factory=list)  # empty if only whole rounds could be timed
    first_draft_step: float
    further_draft_step: float
    catch_up: float = 0.0
    measured_at: float = field(default_factory=time.time)

    @classmethod
    def from_dict(cls, content: Mapping[str, Any]) -> Self:
        return TypeAdapter(cls).validate_python(content)

    @property
    def setup(self) -> tuple[str, str, str | None]:
        return self.engine, self.hardware, self.file_type

    @property
    def description(self) -> str:
        target = f" with a {self.file_type} target" if self.file_type else ""
        return f"in {engine_title(self.engine, self.engine)}{target} on {self.hardware}"

    def scaled(self, factor: float = 1.0) -> dict[str, Any]:
        """Return the costs of a drafter with `factor` times the weights, under the keys of timed costs."""
        keys = "first_draft_step", "further_draft_step", "catch_up"
        return {"verify": self.verify or [1.0]} | {key: factor * getattr(self, key) for key in keys}

    def round_cost(self, length: int) -> float:
        return CostModel.of({"conditional_acceptance": [], "longest": None}, self.scaled()).cost(length)

    def save(self, target: str) -> None:
        """`target` is its fingerprint. A newer measurement of the same thing replaces the older."""
        name = digest(self.setup, self.batch_size, self.drafter.method, self.drafter.weights, self.drafter.block_size)
        write_record(default_cache() / "engine-costs" / digest(target) / f"{name}.json", FORMAT_VERSION, self)


def stored_costs(
    target: str | None, engine: str | None, hardware: str | None = None, file_type: str | None = None
) -> list[EngineCosts]:
    """Return the latest measurement for the target that fits what is named, and then the others of the same setup."""
    found = []
    for file in (default_cache() / "engine-costs" / digest(target)).glob("[!.]*.json"):
        try:
            found.append(read_record(file, FORMAT_VERSION, EngineCosts))
        except DraftsmithError as error:
            cause = getattr(error, "problem", str(error).rstrip("."))
            warn(f"Some costs of an engine are left out: {cause}. `draftsmith eval --endpoint` measures them again.")
    wanted = engine, hardware and hardware_name(hardware), file_type
    fitting = [
        costs for costs in found if all(one in (None, other) for one, other in zip(wanted, costs.setup, strict=True))
    ]
    fitting.sort(key=lambda costs: -costs.measured_at)
    return [costs for costs in fitting if costs.setup == fitting[0].setup]


def engine_title(name: str | None, otherwise: str) -> str:
    return ENGINES[name].title if name and name in ENGINES else otherwise


def hardware_name(text: str) -> str:
    """Normalise the spelling of a value of `--hardware`."""
    return re.sub(r"^1x", "", text.lower().replace(" ", "").replace("×", "x"))


def costs_for(
    stored: Sequence[EngineCosts], drafter: DrafterShape, batch_size: int, otherwise: Mapping[str, Any] | None
) -> tuple[Mapping[str, Any], str] | None:
    """The drafter's costs, with what they rest on. One of an unmeasured shape drafts at the costs of `otherwise`."""
    stored = [measured for measured in stored if measured.batch_size == batch_size]
    nearest = min(stored, key=lambda measured: measured.drafter.distance(drafter), default=None)
    if nearest and nearest.drafter.distance(drafter) <= math.log(_SAME_SIZE):
        basis = f"costs measured {nearest.description}, with a drafter of this shape"
        return nearest.scaled(drafter.weights / nearest.drafter.weights), basis
    if otherwise and (newest := next((measured for measured in stored if measured.verify), None)):
        costs = {**otherwise, "verify": newest.verify, "catch_up": otherwise["further_draft_step"]}
        return costs, f"the cost of verifying measured {newest.description}, and an estimate of this drafter's own"
    return None


def why_no_drafter_helps(stored: Sequence[EngineCosts]) -> str | None:
    """Return a warning if verifying alone takes away what a strong drafter would gain."""
    if not (costs := next((measured for measured in stored if measured.verify), None)):
        return None
    free = CostModel([_STRONG_ACCEPTANCE], 0, 0, monotone(costs.verify))
    if (speedup := 1 / min(map(free.time_per_token, free.lengths))) >= WORTHWHILE:
        return None
    return (
        f"No drafter can help {costs.description}. A pass over 2 tokens costs {free.cost(1):.1f} plain steps there, "
        f"and one over 5 costs {free.cost(4):.1f}. Even a drafter that cost nothing and had {_STRONG_ACCEPTANCE:.0%} "
        f"of its tokens accepted would reach only {speedup:.2f}×. Serve without one, or measure another file type."
    )
