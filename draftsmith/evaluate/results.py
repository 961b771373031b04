"""What an evaluation found. The reference is generated from the descriptions here and in `result_parts.py`."""

from dataclasses import asdict, dataclass, fields
from functools import cache
from html import escape
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self

from pydantic import ConfigDict, TypeAdapter, ValidationError

from draftsmith.errors import DraftsmithError
from draftsmith.evaluate.result_parts import (
    ByContext,
    Chain,
    Costs,
    Deployment,
    Divergence,
    Drift,
    Environment,
    Figures,
    Headline,
    Intervals,
    Latency,
    Perplexity,
    Recorded,
    Sample,
    Served,
    Settings,
    Skipped,
    WholeTraining,
    about,
)
from draftsmith.files import read_versioned, write_json
from draftsmith.progress import printable, with_interval

FORMAT_VERSION = 1
RESULTS = "results.json"


@dataclass(frozen=True, kw_only=True, repr=False)
class Evaluation:
    """The keys of `results.json`, as attributes. The figures at the top are those of the settings asked for.

    Whatever needs a clock is None after an evaluation of acceptance only.
    """

    # Keys that a later release adds to a part are kept.
    __pydantic_config__: ClassVar[ConfigDict] = ConfigDict(extra="allow")

    target: Annotated[str, about("The target's name.")]
    drafter: Annotated[str, about("The drafter's name.")]
    settings: Annotated[Settings, about("How the answers were decoded.")]
    environment: Annotated[Environment, about("Where that was.")]
    # These are the keys of `Figures`, which describes them.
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
    repetition: float
    tokens_per_second: float | None
    baseline_tokens_per_second: float | None
    speedup: float | None
    speedup_with_prefill: float | None = None
    intervals: Intervals
    latency: Latency | None
    baseline_latency: Latency | None
    seconds: dict[str, float] | None
    peak_memory_bytes: Annotated[
        int, about("The process's peak: its tensors on CUDA, and elsewhere all that was resident.")
    ]
    seen_in_training: Annotated[
        int | None,
        about(
            "The prompts whose tokens equal a training prompt's. It is null if the drafter does not record its prompts."
        ),
    ]
    identical: Annotated[
        int | None,
        about("The prompts whose greedy answers all equal plain decoding's. It is null with sampling or replay."),
    ]
    divergences: Annotated[list[Divergence], about("One for each answer that differs.")]
    perplexity: Annotated[Perplexity | None, about("With sampling.")]
    drift: Annotated[Drift | None, about("For a drafter that adapts its target.")]
    by_category: Annotated[dict[str, Figures], about("Grouped by the data's `category` column.")]
    by_context_length: Annotated[dict[str, Figures], about("Grouped by the prompt's length.")]
    by_proposer: Annotated[
        dict[str, Figures],
        about(
            "For `drafter`, `lookup` and `both`, as far as they were run. The figures at the top are those of the "
            "last, so judge training by `drafter`."
        ),
    ]
    chain: Annotated[Chain | None, about("What a serving engine runs.")]
    costs: Annotated[Costs | None, about("Timed in our decoder.")]
    served: Annotated[Served | None, about("With `--endpoint`.")]
    samples: Annotated[list[Sample], about("Three of the answers.")]
    training: Annotated[WholeTraining | None, about("In a run's own results.")] = None
    headline: Annotated[Headline | None, about("What the summary, the report and the model card show.")] = None
    deployment: Annotated[Deployment | None, about("If an engine or hardware was named.")] = None
    skipped: Annotated[
        dict[str, Skipped] | None, about("The rows left out in `reading`, `training` and `measuring`.")
    ] = None
    no_prediction: Annotated[str | None, about("Why there is no `deployment`, although one was asked for.")] = None
    target_fingerprint: Annotated[str | None, about("A digest of the target's weights, adapter and tokenizer.")] = None
    by_context: Annotated[ByContext | None, about("If `--max-context` or logs give a context to serve.")] = None
    by_images: Annotated[
        dict[str, Figures] | None,
        about("The drafter alone, `with images` and `without images`, if any prompt has one."),
    ] = None
    recorded: Annotated[Recorded | None, about("In the results of `eval`, if the drafter records it.")] = None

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
            predicted = self.deployment["by_concurrency"][0]["predicted_speedup"]
            rows["predicted speedup"] = f"{predicted:.2f}×, by {self.deployment['basis']}"
        return {name: printable(value) for name, value in rows.items()}

    @property
    def is_the_engines(self) -> bool:
        """Whether every figure comes from an engine's counters, and none from our decoder."""
        return bool(self.served and self.served.get("alone"))

    @property
    def credited(self) -> dict[str, Any]:
        """The headline. Results that were stored without one count every answer."""
        return dict(self.headline or {"by_proposer": self.by_proposer, "chain": self.chain, "gain_over_lookup": None})

    @property
    def engine_acceptance_length(self) -> float:
        """τ as an engine has it: counted by one, or else that of the fixed chain asked for, or of the usual chain."""
        credited = self.credited
        fixed = credited["by_proposer"].get("drafter") if self.settings["num_speculative_tokens"] else None
        return (self.served or fixed or credited["chain"] or vars(self))["mean_accepted_length"]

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
        known = {field.name: content[field.name] for field in fields(cls) if field.name in content}
        try:
            return _validator().validate_python(known)
        except ValidationError as error:
            first = error.errors()[0]
            key, problem = ".".join(map(str, first["loc"])), first["msg"].removeprefix("Value error, ")
            fault = (
                f"lacks some results, such as {key}" if first["type"] == "missing" else f"is damaged ({key}: {problem})"
            )
            raise DraftsmithError(f"{file} {fault}. Give one that `eval` or `train` wrote.") from None


@cache
def _validator() -> TypeAdapter[Any]:
    return TypeAdapter(Evaluation)
