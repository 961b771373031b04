"""What a drafter achieved at the end of its training, and how far below that an engine may fall by chance."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from draftsmith.evaluate.prediction.cost_model import CostModel
from draftsmith.evaluate.result_parts import Deployment, Recorded
from draftsmith.evaluate.results import RESULTS, Evaluation
from draftsmith.files import read_record, write_record
from draftsmith.formats.folder import HELD_OUT

FORMAT_VERSION = 1
EXPECTED = "expected.json"  # in an export, which has no results

FEWEST_REQUESTS, ENOUGH_REQUESTS = 5, 20  # for any verdict, and for one that needs no older counts
BROKEN_SHARE = 0.1  # of the recorded gain, τ − 1
_SMALLEST_FALL, _LARGEST_FALL = 0.15, 0.75  # of that gain
# These many standard errors are allowed. The traffic's is looked at again and again, and the recorded figure's once.
_TRAFFIC_ERRORS, _RECORDED_ERRORS = 3.5, 2.8
_USUAL_SPREAD = 0.5  # the standard deviation of one request's gain, as a share of the mean, if none was recorded


@dataclass(frozen=True)
class RoundCost:
    """A round of this chain takes `steps` plain steps at this load."""

    batch_size: int
    length: int
    steps: float


@dataclass(frozen=True)
class Expectation:
    mean_accepted_length: float
    interval: list[float] | None
    length: int
    conditional_acceptance: list[float]
    prompts: int
    rounds: int
    costs: list[RoundCost]
    basis: str | None  # of those costs

    @classmethod
    def of(cls, results: Evaluation, deployment: Deployment | None = None) -> Self | None:
        """It is for greedy drafts, which the printed commands give up only for a rule that accepts more."""
        if not (chain := results.credited["chain"]) or not chain["rounds"]:
            return None
        costs, basis = [], None
        if deployment := deployment or results.deployment:
            for row in deployment["by_concurrency"]:
                steps = row["mean_accepted_length"] / row["predicted_speedup"]
                costs.append(RoundCost(row["batch_size"], row["num_speculative_tokens"], steps))
            basis = deployment["basis"]
        elif results.costs:
            costs = [RoundCost(1, chain["length"], CostModel.measured(results).cost(chain["length"]))]
            basis = "costs timed in Draftsmith's decoder, not in the engine"
        bounds, prompts = chain.get("intervals", {}).get("mean_accepted_length"), chain.get("prompts", results.prompts)
        figures = chain["mean_accepted_length"], bounds, chain["length"], chain["conditional_acceptance"] or [0.0]
        return cls(*figures, prompts, chain["rounds"], costs, basis)

    @classmethod
    def read(cls, folder: Path | None) -> Self | None:
        """Read that of a run or an export. Other toolkits write files called `results.json` too."""
        if folder and (folder / EXPECTED).is_file():
            return read_record(folder / EXPECTED, FORMAT_VERSION, cls)
        is_run = folder and (folder / RESULTS).is_file() and (folder / HELD_OUT).is_file()
        return cls.of(Evaluation.load(folder)) if folder and is_run else None

    def save(self, folder: Path) -> None:
        write_record(folder / EXPECTED, FORMAT_VERSION, self)

    @property
    def recorded(self) -> Recorded:
        return {"length": self.length, "mean_accepted_length": self.mean_accepted_length, "interval": self.interval}

    @property
    def rounds_per_request(self) -> float:
        return self.rounds / self.prompts

    def line(self, longest: int) -> tuple[float, float]:
        """Return the gain of a chain of 1, and what each further token adds on average up to `longest`.

        An engine may vary the length. Gains flatten with it, so no mix of lengths gains less than this line says.
        """
        model = CostModel(self.conditional_acceptance, 0, 0)
        return model.tokens(1) - 1, (model.tokens(longest) - model.tokens(1)) / max(1, longest - 1)

    def gain(self, mean_length: float, longest: int) -> float:
        """Return the draft tokens that a round should accept, if rounds draft `mean_length` on average."""
        first, further = self.line(longest)
        return first * min(1, mean_length) + further * max(0, mean_length - 1)

    def least_share(self, rounds: float) -> float:
        """Return the share of the expected gain below which so many rounds show a clear fall.

        Requests differ far more than the rounds of one do, so the evidence is counted in requests.
        """
        gain = max(1e-6, self.mean_accepted_length - 1)
        spread = _USUAL_SPREAD
        if self.interval and self.prompts >= FEWEST_REQUESTS:
            spread = (self.interval[1] - self.interval[0]) / (2 * 1.96) * math.sqrt(self.prompts) / gain
        of_traffic = _TRAFFIC_ERRORS / math.sqrt(rounds / self.rounds_per_request)
        margin = spread * math.hypot(of_traffic, _RECORDED_ERRORS / math.sqrt(self.prompts))
        return 1 - min(_LARGEST_FALL, max(_SMALLEST_FALL, margin))

    def break_even(self, load: float, mean_length: float) -> float | None:
        """Return the τ at which a round only pays for itself, by the costs at the nearest load."""
        if not self.costs:
            return None
        nearest = min(self.costs, key=lambda cost: abs(math.log(cost.batch_size / max(1, load))))
        return 1 + (nearest.steps - 1) * mean_length / nearest.length
