"""What a serving engine would make of a drafter: the best chain and its predicted speedup, by concurrency."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from draftsmith.errors import DraftsmithError
from draftsmith.evaluate.figures import FEWEST_PROMPTS
from draftsmith.evaluate.machine import device_name
from draftsmith.evaluate.prediction.cost_model import LONGEST, CostModel
from draftsmith.evaluate.prediction.engine_costs import (
    WORTHWHILE,
    DrafterShape,
    EngineCosts,
    costs_for,
    stored_costs,
    why_no_drafter_helps,
)
from draftsmith.evaluate.prediction.loads import LOADS, schedule_of
from draftsmith.evaluate.prediction.roofline import Machine, Roofline
from draftsmith.evaluate.result_parts import BestChain, Deployment
from draftsmith.evaluate.results import Evaluation
from draftsmith.formats import ENGINES
from draftsmith.formats.folder import DrafterFolder
from draftsmith.heads import METHODS
from draftsmith.models.hardware import gpu_key
from draftsmith.models.loading.in_memory import LoadedModel

USUAL_GPU = "h100"
CONCURRENCIES = 1, 8, 32, 128
USUAL_CONTEXT = 1024  # where no results record one
_LARGEST_BATCH = 4096
_SAMPLING_GAIN = 1.01  # Sampled drafts keep their logits in the engine's memory, so a tie goes to greedy ones.


@dataclass(frozen=True)
class Serving:
    """Where a drafter is to run. What is not named is as where it was measured."""

    engine: str | None = None
    hardware: str | None = None
    batch_size: int | None = None
    file_type: str | None = None  # of the target, in the engine's spelling

    def __post_init__(self) -> None:
        if self.engine is not None and self.engine not in ENGINES:
            raise DraftsmithError(f"There is no engine {self.engine!r}. The engines are: {', '.join(ENGINES)}.")
        if self.batch_size is not None and not 1 <= self.batch_size <= _LARGEST_BATCH:
            raise DraftsmithError(f"--batch-size takes 1 to {_LARGEST_BATCH:,} concurrent requests.")
        if self.hardware is not None:
            Machine.parse(self.hardware)

    def costs(self, target: str | None) -> list[EngineCosts]:
        """Return the costs that were measured in this engine, for the target with this fingerprint."""
        return stored_costs(target, self.engine, self.hardware, self.file_type) if self.engine else []


def why_no_prediction(results: Evaluation) -> str | None:
    if not (chain := results.credited["chain"]):
        return "it takes a drafter, and this is lookup or plain decoding alone"
    if (prompts := chain.get("prompts", results.prompts)) < FEWEST_PROMPTS:
        return f"it takes {FEWEST_PROMPTS} prompts whose answers do not loop, and there were {prompts}"
    return None


def usual_hardware(engine: str | None, device: torch.device, gpus: int) -> str | None:
    """Return the GPUs in use. On a CPU, a drafter for an engine that needs a GPU is taken to be bound for an H100."""
    return _assumed_hardware(engine, device.type, device_name(device), gpus)


def _assumed_hardware(engine: str | None, device: str, name: str, gpus: int) -> str | None:
    if key := gpu_key(name):
        return f"{gpus}x{key}" if gpus > 1 else key
    return USUAL_GPU if engine and not ENGINES[engine].serves_on_cpus and device == "cpu" else None


def samples_drafts(engine: str | None, method: str, chain: Mapping[str, Any]) -> bool:
    """Whether the engine can sample this method's drafts, and they are accepted more often than the likeliest ones."""
    if not (engine and METHODS[method].layout in ENGINES[engine].sampled_layouts and "sampled" in chain):
        return False
    length = min(chain["length"], chain["sampled"]["length"])
    greedy, sampled = (1 + sum(rule["cumulative_acceptance"][:length]) for rule in (chain, chain["sampled"]))
    return sampled > _SAMPLING_GAIN * greedy


def under_its_rule(engine: str | None, model: CostModel, chain: Mapping[str, Any]) -> CostModel:
    """Return the model of the engine's drafts, which may stop where the drafter is unsure if the engine can do that."""
    return model.with_best_stopping(chain) if engine and ENGINES[engine].stopping_flag else model


@dataclass(frozen=True)
class Predictor:
    """Cost models for a drafter's results.

    They go by the engine's own costs where those were measured, else by the roofline if there is hardware, and else by
    the costs timed in our decoder.
    """

    results: Evaluation
    engine: str | None
    hardware: str | None
    roofline: Roofline | None = None
    stored: Sequence[EngineCosts] = ()
    shape: DrafterShape | None = None

    @classmethod
    def of(
        cls,
        results: Evaluation,
        folder: DrafterFolder | None,
        serving: Serving,
        trust_remote_code: bool = False,
        loaded_model: LoadedModel | None = None,
    ) -> "Predictor":
        """If no hardware is named, it is that of the results' own prediction, or else what `eval` would assume."""
        serves_on_cpus = serving.engine and ENGINES[serving.engine].serves_on_cpus
        on_its_cpu = serves_on_cpus and results.costs and results.environment["device"] == "cpu"
        predicted_for = results.deployment["hardware"] if results.deployment and not on_its_cpu else None
        where, is_asked = results.environment, serving.engine and folder
        assumed = _assumed_hardware(
            serving.engine, where["device"], where["hardware"], where.get("tensor_parallel_size", 1)
        )
        hardware = serving.hardware or predicted_for or (assumed if is_asked else None)
        if not (folder and results.chain):
            if serving.hardware:
                raise DraftsmithError("--hardware needs the results of a drafter, and these are of lookup alone.")
            return cls(results, serving.engine, None)
        stored = serving.costs(
            results.target_fingerprint or (folder.config.target.fingerprint if folder.config else None)
        )
        if not (hardware or stored):
            return cls(results, serving.engine, None)
        roofline = Roofline.of(folder, loaded_model or results.target, trust_remote_code)
        return cls(results, serving.engine, hardware, roofline, stored, DrafterShape.of(folder.method, roofline))

    @property
    def machine(self) -> Machine | None:
        return Machine.parse(self.hardware).holding(self.roofline.target) if self.hardware and self.roofline else None

    @property
    def samples_drafts(self) -> bool:
        return bool(self.shape and samples_drafts(self.engine, self.shape.method, self.results.credited["chain"]))

    @property
    def chain(self) -> Mapping[str, Any]:
        """The counts under the rule that the printed command chooses."""
        chain = self.results.credited["chain"]
        return chain["sampled"] if self.samples_drafts else chain

    def has_costs(self, batch_size: int | None = None) -> bool:
        return bool(self.results.chain and (self.machine or self.results.costs or self._in_engine(batch_size)))

    def model(self, batch_size: int | None = None) -> CostModel:
        return under_its_rule(self.engine, self.fixed_chain(batch_size), self.chain)

    def fixed_chain(self, batch_size: int | None = None) -> CostModel:
        if found := self._in_engine(batch_size):
            return CostModel.of(self.chain, found[0])
        if costs := self._by_roofline(batch_size):
            return CostModel.of(self.chain, costs)
        if self.results.costs and batch_size not in (None, timed := self.results.settings["batch_size"]):
            raise DraftsmithError(f"These costs were timed in a batch of {timed}. For another, add --hardware.")
        return CostModel.measured(self.results)

    def deployment(self, batch_size: int | None = None) -> Deployment:
        """Its first row is the one for `batch_size`. All of its rows rest on the same kind of costs."""
        if in_engine := self._in_engine(batch_size):
            sizes = [batch_size or 1, *sorted(filter(self._in_engine, (costs.batch_size for costs in self.stored)))]
            basis, loads = in_engine[1], sizes
        elif self.machine:
            sizes, basis = [batch_size or 1, *CONCURRENCIES], f"the roofline of {self.machine.name}"
            loads = [*LOADS, sizes[0]]
        else:
            sizes = loads = [batch_size or self.results.settings["batch_size"]]
            basis = f"costs timed on {self.results.environment['hardware']} in Draftsmith's decoder, not in the engine"
        rows = [_best_chain(self.model(size), size) for size in dict.fromkeys(sizes)]
        helps = in_engine and rows[0]["predicted_speedup"] >= WORTHWHILE
        return {
            "engine": self.engine,
            "hardware": self.hardware,
            "cards": (self.machine.count if self.machine else None) or 1,
            "basis": basis,
            "file_type": self.stored[0].file_type if in_engine else None,
            "warning": None if helps else why_no_drafter_helps(self.stored),
            "by_concurrency": rows,
            "schedule": schedule_of(self.model, loads) if len(set(loads)) > 1 else [],
            "sampled_drafts": self.samples_drafts,
        }

    def _by_roofline(self, batch_size: int | None) -> dict[str, Any] | None:
        if not (self.roofline and self.machine):
            return None
        context, longest = self.chain.get("context", USUAL_CONTEXT), max(LONGEST, self.chain["longest"] or 0)
        return self.roofline.costs(self.machine, batch_size or 1, context, longest)

    def _in_engine(self, batch_size: int | None) -> tuple[Mapping[str, Any], str] | None:
        otherwise = self._by_roofline(batch_size) or self.results.costs
        return costs_for(self.stored, self.shape, batch_size or 1, otherwise) if self.shape else None


def _best_chain(model: CostModel, batch_size: int) -> BestChain:
    length = model.best_length()
    return {
        "batch_size": batch_size,
        "num_speculative_tokens": length,
        "min_probability": model.min_probability,
        "mean_accepted_length": model.tokens(length),
        "predicted_speedup": 1 / model.time_per_token(length),
    }
