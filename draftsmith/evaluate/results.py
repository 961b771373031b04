"""What an evaluation found. docs/measuring.md defines each figure."""

import platform
from collections.abc import Iterable
from dataclasses import asdict, dataclass, fields
from importlib.metadata import version
from pathlib import Path
from typing import Any, Self

import torch

from draftsmith.decode.stats import Stats
from draftsmith.files import read_versioned, write_json
from draftsmith.target.loading import Target, dtype_name

FORMAT_VERSION = 1
RESULTS = "results.json"


@dataclass(frozen=True, kw_only=True)
class Evaluation:
    """The keys of `results.json`, as attributes. The figures at the top are those of the settings asked for."""

    target: str
    drafter: str
    settings: dict[str, Any]
    environment: dict[str, Any]
    prompts: int
    rounds: int
    drafted: int
    accepted: int
    tokens: int
    drafted_by_position: list[int]
    accepted_by_position: list[int]
    mean_accepted_length: float
    acceptance_rate: float
    tokens_per_second: float
    baseline_tokens_per_second: float
    speedup: float | None  # None if every answer ended at its first token
    identical: int | None  # None under sampling
    divergences: list[dict[str, Any]]
    by_category: dict[str, dict[str, Any]]
    by_proposer: dict[str, dict[str, Any]]  # "drafter", "lookup" and "both", as far as they were run
    drift: dict[str, float] | None  # of an adapted target from the original

    def to_dict(self) -> dict[str, Any]:
        return {"format_version": FORMAT_VERSION, **asdict(self)}

    def save(self, folder: Path) -> None:
        write_json(folder / RESULTS, self.to_dict())

    @classmethod
    def load(cls, folder: str | Path) -> Self:
        """Read the `results.json` in `folder`."""
        # Within a format version keys are only added, each with a default.
        content = read_versioned(Path(folder) / RESULTS, FORMAT_VERSION)
        return cls(**{field.name: content[field.name] for field in fields(cls) if field.name in content})


def figures(speculative: Iterable[Stats], plain: Iterable[Stats]) -> dict[str, Any]:
    """Ratios of sums over the prompts, never means of ratios."""
    each = list(speculative)
    total, baseline = sum(each, Stats()), sum(plain, Stats())
    return {
        "prompts": len(each),
        "rounds": total.rounds,
        "drafted": total.drafted,
        "accepted": total.accepted,
        "tokens": total.tokens,
        "drafted_by_position": list(total.drafted_by_position),
        "accepted_by_position": list(total.accepted_by_position),
        "mean_accepted_length": total.mean_accepted_length,
        "acceptance_rate": total.acceptance_rate,
        "tokens_per_second": total.tokens_per_second,
        "baseline_tokens_per_second": baseline.tokens_per_second,
        "speedup": total.tokens_per_second / baseline.tokens_per_second if total.rounds and baseline.rounds else None,
    }


def environment(target: Target) -> dict[str, Any]:
    device = target.lm.device
    return {
        "device": str(device),
        "hardware": torch.cuda.get_device_name(device) if device.type == "cuda" else _processor(),
        "threads": torch.get_num_threads(),
        "dtype": dtype_name(target.lm.dtype),
        "linear_kernels": target.lm.kernels,
        "python": platform.python_version(),
        **{package: version(package) for package in ("draftsmith", "torch", "transformers")},
    }


def _processor() -> str:
    return f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}"
