"""What an evaluation found. docs/metrics.md defines each figure."""

from dataclasses import asdict, dataclass, fields
from html import escape
from pathlib import Path
from typing import Any, Self

from draftsmith.errors import DraftsmithError
from draftsmith.files import read_versioned, write_json
from draftsmith.progress import printable, with_interval

FORMAT_VERSION = 1
RESULTS = "results.json"


@dataclass(frozen=True, kw_only=True, repr=False)
class Evaluation:
    """The keys of `results.json`, as attributes. The figures at the top are those of the settings asked for.

    Whatever needs a clock is None after an evaluation of acceptance only.
    """

    target: str
    drafter: str
    settings: dict[str, Any]
    environment: dict[str, Any]
    prompts: int
    turns: int
    rounds: int
    drafted: int
    accepted: int
    tokens: int
    drafted_by_position: list[int]
    accepted_by_position: list[int]
    mean_accepted_length: float
    acceptance_rate: float
    conditional_acceptance: list[float]
    cumulative_acceptance: list[float]
    rejection_share: float
    tokens_per_second: float | None
    baseline_tokens_per_second: float | None
    speedup: float | None  # also None if every answer ended at its first token
    intervals: dict[str, list[float] | None]
    latency: dict[str, dict[str, float] | None] | None
    baseline_latency: dict[str, dict[str, float] | None] | None
    seconds: dict[str, float] | None
    peak_memory_bytes: int
    repetition: float
    seen_in_training: int | None  # None if the drafter does not record its prompts
    identical: int | None  # None under sampling
    divergences: list[dict[str, Any]]
    perplexity: dict[str, float] | None  # under sampling
    drift: dict[str, float] | None  # of an adapted target from the original
    by_category: dict[str, dict[str, Any]]
    by_context_length: dict[str, dict[str, Any]]
    by_proposer: dict[str, dict[str, Any]]  # "drafter", "lookup" and "both", as far as they were run
    chain: dict[str, Any] | None  # the drafter alone as a chain, which is what a serving engine runs
    costs: dict[str, Any] | None  # the cost model's inputs
    served: dict[str, Any] | None  # the counters of the engine at `--endpoint`
    samples: list[dict[str, Any]]
    training: dict[str, Any] | None = None  # of a run's own results
    headline: dict[str, Any] | None = None  # `by_proposer` and `chain` without the answers that loop
    deployment: dict[str, Any] | None = None  # the predictions for an engine or a card, if one was named
    skipped: dict[str, Any] | None = None  # the rows that were left out in reading, training and measuring
    no_prediction: str | None = None  # why there is no `deployment`, although one was named
    target_fingerprint: str | None = None

    def __repr__(self) -> str:
        return "\n".join(["Evaluation", *(f"  {name}: {value}" for name, value in self._overview().items())])

    def _repr_html_(self) -> str:
        rows = (f"<tr><th>{escape(name)}</th><td>{escape(value)}</td></tr>" for name, value in self._overview().items())
        return f"<table>{''.join(rows)}</table>"

    def _overview(self) -> dict[str, str]:
        rows = {"drafter": self.drafter, "target": self.target, "prompts": str(self.prompts)}
        for name, group in self.credited["by_proposer"].items():
            tokens, speedup = ((group[key], group["intervals"][key]) for key in ("mean_accepted_length", "speedup"))
            rows[f"tokens per round, {name}"] = with_interval(*tokens)
            rows |= {f"speedup, {name}": with_interval(*speedup, "×")} if group["speedup"] else {}
        if chain := self.credited["chain"]:
            rows[f"tokens per round, chain of {chain['length']}"] = f"{chain['mean_accepted_length']:.2f}"
        if self.served:
            rows["tokens per round in the engine"] = f"{self.served['mean_accepted_length']:.2f}"
        if self.deployment:
            speedup = self.deployment["by_concurrency"][0]["predicted_speedup"]
            rows["predicted speedup"] = f"{speedup:.2f}×, by {self.deployment['basis']}"
        return {name: printable(value) for name, value in rows.items()}

    @property
    def credited(self) -> dict[str, Any]:
        """The headline. Results that were stored without one count every answer."""
        return self.headline or {"by_proposer": self.by_proposer, "chain": self.chain, "gain_over_lookup": None}

    def to_dict(self) -> dict[str, Any]:
        return {"format_version": FORMAT_VERSION, **asdict(self)}

    def save(self, folder: Path) -> None:
        write_json(folder / RESULTS, self.to_dict())

    @classmethod
    def load(cls, folder: str | Path) -> Self:
        """Read a `results.json`, given it or its folder."""
        # Within a format version keys are only added, each with a default.
        file = Path(folder) / RESULTS if Path(folder).is_dir() else Path(folder)
        content = read_versioned(file, FORMAT_VERSION)
        try:
            return cls(**{field.name: content[field.name] for field in fields(cls) if field.name in content})
        except TypeError:
            raise DraftsmithError(f"{file} lacks some results. Give one that `eval` or `train` wrote.") from None
