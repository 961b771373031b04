"""The table: its rows, their goals and time boxes, and how it is filled in and printed."""

import sys
import time
from dataclasses import asdict, dataclass
from typing import Any

from benchmarks.gpu.sizes import BLOCK_LAYERS
from benchmarks.gpu.worker import Failure, Worker
from benchmarks.tables import print_table
from draftsmith.doctor.figures import Figure, described, number
from draftsmith.doctor.sizes import TREE_NODES, UNROLL

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Measurement:
    function: str  # by name, since only the worker imports it
    seconds: float  # its time box, which grows by whatever the earlier ones left of theirs


@dataclass(frozen=True)
class Row:
    work: str
    unit: str
    goal: float  # on one H100, at the size 8b
    ours: Measurement
    transformers: Measurement | None = None


# The boxes add up to seven and a half minutes. The first ones also load torch, make the model and compile the kernels.
MACHINE = Measurement("draftsmith.doctor.bench:Bench.describe", 60)
ROWS = (
    Row(
        "Plain step, batch 1",
        "ms",
        5.8,
        Measurement("draftsmith.doctor.decoding:plain_step", 80),
        Measurement("benchmarks.gpu.decoding:stock_step", 35),
    ),
    Row(
        f"Round with a tree of {TREE_NODES}",
        "plain steps",
        1.35,
        Measurement("draftsmith.doctor.decoding:tree_round", 55),
    ),
    Row(
        "Writing answers",
        "tokens/s",
        20_000,
        Measurement("benchmarks.gpu.decoding:writing", 55),
        Measurement("benchmarks.gpu.decoding:stock_writing", 55),
    ),
    Row(
        f"EAGLE-3 training, unroll {UNROLL}",
        "tokens/s",
        28_000,
        Measurement("draftsmith.doctor.training:eagle3_training", 50),
    ),
    Row(
        f"Block training, {BLOCK_LAYERS} layers",
        "draft positions/s",
        80_000,
        Measurement("benchmarks.gpu.blocks:block_training", 60),
    ),
)


@dataclass(frozen=True)
class Report:
    size: str
    machine: dict[str, Any] | Failure
    results: dict[Row, dict[str, Figure | Failure]]  # by who ran: "draftsmith", and perhaps "transformers"

    @classmethod
    def measure(cls, size: str, worker: Worker) -> "Report":
        deadline = time.monotonic()

        def run(measurement: Measurement) -> Any:
            nonlocal deadline
            started, deadline = time.monotonic(), deadline + measurement.seconds
            result = worker.run(measurement.function, deadline)
            name = measurement.function.partition(":")[2]
            print(f"{name} ({time.monotonic() - started:.0f} s) {_cell(result)}", file=sys.stderr)
            return result

        machine, results = run(MACHINE), {}
        for row in ROWS:
            sides = {"draftsmith": row.ours, "transformers": row.transformers}
            results[row] = {name: run(measurement) for name, measurement in sides.items() if measurement}
        return cls(size, machine, results)

    @property
    def failed(self) -> bool:
        results = [self.machine, *(result for sides in self.results.values() for result in sides.values())]
        return any(isinstance(result, Failure) for result in results)

    def to_json(self) -> dict[str, Any]:
        machine = asdict(self.machine) if isinstance(self.machine, Failure) else self.machine
        rows = [
            {"work": row.work, "unit": row.unit, "goal": row.goal} | {name: asdict(sides[name]) for name in sides}
            for row, sides in self.results.items()
        ]
        return {"format_version": FORMAT_VERSION, "size": self.size, "machine": machine, "rows": rows}

    def show(self) -> None:
        print(f"{_machine(self.machine)}\nRandom weights in bfloat16, size {self.size}.\n")
        headings = ["work", "Draftsmith", "goal (H100, 8b)", "transformers", "this device's limit", "path"]
        print_table(headings, [_cells(row, **sides) for row, sides in self.results.items()])
        for row, sides in self.results.items():
            for name, result in sides.items():
                print(f"- {row.work} ({name}): {result.error if isinstance(result, Failure) else result.detail}.")


def _machine(machine: dict[str, Any] | Failure) -> str:
    if isinstance(machine, Failure):
        return f"The device could not be measured: {machine.error}."
    return described(machine)


def _cells(row: Row, draftsmith: Figure | Failure, transformers: Figure | Failure | None = None) -> list[str]:
    limit, path = ("", "") if isinstance(draftsmith, Failure) else (number(draftsmith.limit), draftsmith.path)
    return [f"{row.work}, {row.unit}", _cell(draftsmith), number(row.goal), _cell(transformers), limit, path]


def _cell(result: object) -> str:
    return "failed" if isinstance(result, Failure) else number(result.value) if isinstance(result, Figure) else ""
