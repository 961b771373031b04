"""The settings that a sweep tries, and what it has found of them so far."""

import shlex
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any, Self

from pydantic import Field, NonNegativeFloat

from draftsmith.errors import DraftsmithError
from draftsmith.evaluate.prediction.cost_model import best_of, monotone
from draftsmith.evaluate.results import RESULTS
from draftsmith.files import read_versioned, write_json
from draftsmith.options.decoding import BatchSize, DraftSize
from draftsmith.schema import Schema

FORMAT_VERSION = 1
SWEEP = "sweep.json"
_DEFAULT_CHAINS = 1, 2, 3, 4


class Cell(Schema):
    """One setting of a sweep. The traffic dictates the first three fields, and the sweep chooses among the others."""

    temperature: NonNegativeFloat
    top_p: float | None = Field(gt=0, le=1)
    batch_size: BatchSize
    drafter: str
    num_speculative_tokens: DraftSize | None = None
    tree_size: DraftSize | None = None

    @property
    def traffic(self) -> tuple[float, float | None, int]:
        return self.temperature, self.top_p, self.batch_size


def cells(
    drafters: Sequence[str],
    chains: Sequence[int],
    trees: Sequence[int],
    temperatures: Sequence[float],
    top_ps: Sequence[float],
    batch_sizes: Sequence[int],
) -> list[Cell]:
    sizes = [{"num_speculative_tokens": length} for length in chains or (() if trees else _DEFAULT_CHAINS)]
    sizes += [{"tree_size": size} for size in trees]
    nuclei: Sequence[float | None] = [*top_ps] or [None]
    axes = product(temperatures, nuclei, batch_sizes or [1], drafters, sizes)
    found = (
        Cell.parse(
            {"temperature": temperature, "top_p": top_p, "batch_size": batch, "drafter": drafter, **size}, "sweep"
        )
        for temperature, top_p, batch, drafter, size in axes
    )
    return list(dict.fromkeys(found))


def cell_of(result: dict[str, Any]) -> Cell:
    return Cell.model_validate({key: result[key] for key in Cell.model_fields})


def measured_cells(folder: Path) -> list[Cell]:
    file = folder / SWEEP
    return list(map(cell_of, read_versioned(file, FORMAT_VERSION)["results"])) if file.is_file() else []


def speed(result: dict[str, Any]) -> float:
    return result["speedup"] or result["predicted_speedup"] or 0.0


def _best_chains(results: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """Of chains that differ only in length, the one that `train` and `export` would choose from their rounds' costs."""
    groups: defaultdict[Cell, list[dict[str, Any]]] = defaultdict(list)
    for result in sorted(results, key=lambda cell: cell["num_speculative_tokens"] or 0):
        groups[cell_of(result | {"num_speculative_tokens": None})].append(result)
    best = []
    for group in groups.values():
        if timed := [cell for cell in group if speed(cell)]:
            costs = monotone([cell["mean_accepted_length"] / speed(cell) for cell in timed])
            group = [timed[best_of({at: costs[at] / cell["mean_accepted_length"] for at, cell in enumerate(timed)})]]
        best.append(group[0])
    return best


@dataclass
class Sweep:
    """`sweep.json`. What is `fixed` is the same for every cell, and so must be for a sweep that is resumed."""

    folder: Path
    fixed: dict[str, Any]
    results: list[dict[str, Any]]

    @classmethod
    def open(cls, folder: Path, fixed: dict[str, Any]) -> Self:
        if not (folder / SWEEP).exists():
            if folder.is_file() or any(not entry.name.startswith(".") for entry in folder.glob("*")):
                raise DraftsmithError(f"{folder} holds files that are not this sweep's. Choose another --out.")
            return cls(folder, fixed, [])
        stored = read_versioned(folder / SWEEP, FORMAT_VERSION)
        if changed := [key for key in stored["fixed"] | fixed if fixed.get(key) != stored["fixed"].get(key)]:
            raise DraftsmithError(f"{folder} holds another sweep, which differs in {changed[0]}. Choose another --out.")
        return cls(folder, fixed, stored["results"])

    def add(self, result: dict[str, Any]) -> None:
        self.results.append(result)
        content = {"fixed": self.fixed, "results": self.results, "recommended": self.recommended()}
        write_json(self.folder / SWEEP, {"format_version": FORMAT_VERSION, **content})

    def recommended(self) -> list[dict[str, Any]]:
        """For each kind of traffic, its fastest setting as flags: plain decoding's, if none pays."""
        best: dict[tuple[float, float | None, int], dict[str, Any]] = {}
        for result in sorted(_best_chains(self.results), key=speed):
            best[cell_of(result).traffic] = result
        return [{"flags": self._flags(result), "result": result} for _, result in sorted(best.items(), key=str)]

    def _flags(self, result: dict[str, Any]) -> str:
        if engine := self.fixed.get("engine"):
            export = [result["drafter"], "--target", result["target"], "--format", engine]
            export += ["--num-speculative-tokens", str(result["num_speculative_tokens"])]
            if self.fixed["hardware"] and (Path(result["drafter"]) / RESULTS).is_file():  # It decides the GPUs too.
                export += ["--hardware", self.fixed["hardware"]]
            return shlex.join(export) if speed(result) > 1 else "none"
        settings = self.fixed["flags"] | cell_of(result).model_dump() | {"target": result["target"]}
        words = [settings.pop("drafter"), "--lookup" if result["lookup"] else "--no-lookup"]
        if speed(result) <= 1:
            words = ["none"]
            settings |= {"num_speculative_tokens": None, "tree_size": None}
        for key, value in settings.items():
            flag = f"--{key.replace('_', '-')}"
            if key != "lookup" and value is not None and value is not False:
                for item in value if isinstance(value, list) else [value]:
                    words += [flag] if item is True else [flag, str(item)]
        return shlex.join(words)
