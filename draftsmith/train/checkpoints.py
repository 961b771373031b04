"""Checkpoints, stored as whole tensors in safetensors files.

A run can therefore resume on any number of ranks, and nothing is unpickled. Each rank writes a share of the weights,
and their optimiser state, to its own pair of files. Version 1 had a single pair of files and no checksums.
"""

import zlib
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, dataclass, field
from itertools import chain
from pathlib import Path
from typing import TypeVar

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from draftsmith.errors import DraftsmithError, first_line
from draftsmith.files import PARTIAL, Damage, atomic, read_record, remove, write_json
from draftsmith.train.distributed.ranks import Ranks, gather_full, laid_out_like
from draftsmith.train.trainee import Trainee

T = TypeVar("T")

FORMAT_VERSION = 2
_STATE = "state.json"
_VERSION_1_FILES = "weights.safetensors", "optimizer.safetensors"
_OPTIMIZER_STATES = {"momentum"}, {"step", "exp_avg", "exp_avg_sq"}  # Muon's and AdamW's


@dataclass(frozen=True)
class Position:
    """How far a run has got, and which of its steps was the best so far."""

    step: int
    steps: int
    best_step: int | None = None
    best_loss: float | None = None


@dataclass(frozen=True)
class _Contents:
    # This maps each file's name to its CRC-32.
    files: dict[str, int | None] = field(default_factory=lambda: dict.fromkeys(_VERSION_1_FILES))


class Checkpoints:
    def __init__(self, folder: Path, keep: int) -> None:
        self.folder, self.keep = folder, keep
        self._writer: ThreadPoolExecutor | None = None
        self._pending: Future[None] | None = None

    def steps(self) -> list[int]:
        return sorted(int(path.name[5:]) for path in self.folder.glob("step-*") if path.name[5:].isdigit())

    def position(self) -> Position | None:
        return self._state(steps[-1], Position) if (steps := self.steps()) else None

    @contextmanager
    def in_background(self) -> Iterator[None]:
        """Write checkpoints in a thread while training goes on. `save` then returns once the tensors are on the host.

        A failure to write is raised by the next `save` or `wait`, which all the ranks reach at the same step.
        """
        try:
            with ThreadPoolExecutor(1, "checkpoint") as self._writer:
                yield
                self.wait()
        finally:
            self._writer = self._pending = None

    def wait(self) -> None:
        """Block until the last checkpoint is on the disk."""
        if pending := self._pending:
            self._pending = None
            pending.result()

    def save(self, position: Position, trainee: Trainee, optimizer: torch.optim.Optimizer, ranks: Ranks) -> None:
        ranks.watchdog.progress(slow=True)
        self.wait()
        if ranks.on_main(lambda: position.step in self.steps()):
            return
        share = _own_share(trainee, optimizer, ranks)
        if self._writer:
            self._pending = self._writer.submit(self._write, position, share, ranks.for_a_thread())
        else:
            self._write(position, share, ranks)

    def _write(self, position: Position, share: dict[str, dict[str, Tensor]], ranks: Ranks) -> None:
        suffix = f"-{ranks.rank}" if ranks.rank else ""
        with atomic(self._path(position.step)) if ranks.is_main else nullcontext(Path()) as staging:
            staging = ranks.from_main(staging)
            paths = {part: staging / f"{part}{suffix}.safetensors" for part in share}
            written = ranks.on_each(lambda: [_write_file(paths[part], share[part]) for part in share if share[part]])
            if ranks.is_main:
                files = dict(chain.from_iterable(written))
                write_json(staging / _STATE, {"format_version": FORMAT_VERSION, **asdict(position), "files": files})
        ranks.on_main(lambda: self._prune(position))

    @torch.no_grad()
    def load_weights(self, step: int, trainee: Trainee) -> None:
        missing = trainee.trained()
        for name, tensor in self._tensors(step, "weights"):
            if (weight := missing.pop(name, None)) is None or weight.shape != tensor.shape:
                raise DraftsmithError(
                    f"{self._path(step)} holds other weights than this recipe trains. Use a new --out."
                )
            weight.copy_(laid_out_like(tensor, weight))
        if missing:
            raise self._damaged(step, f"it lacks the weight {min(missing)}")

    @torch.no_grad()
    def load_optimizer(self, step: int, trainee: Trainee, optimizer: torch.optim.Optimizer) -> None:
        trained = trainee.trained()
        for key, tensor in self._tensors(step, "optimizer"):
            name, _, kind = key.rpartition("/")
            if (weight := trained.get(name)) is None or tensor.shape not in (weight.shape, ()):
                raise self._damaged(step, f"its optimiser state {key} fits no weight")
            state = laid_out_like(tensor, weight) if tensor.ndim else tensor.to(weight.device, copy=True)
            optimizer.state[weight][kind] = state
        for name, weight in trained.items():
            if (kinds := set(optimizer.state[weight])) and kinds not in _OPTIMIZER_STATES:
                raise self._damaged(step, f"it lacks part of the optimiser state of {name}")

    def _state(self, step: int, kind: type[T]) -> T:
        try:
            return read_record(self._path(step) / _STATE, FORMAT_VERSION, kind, oldest=1)
        except Damage as damage:
            raise self._damaged(step, damage.problem) from None

    def _tensors(self, step: int, part: str) -> Iterator[tuple[str, Tensor]]:
        """Yield the tensors one at a time, so that a rank holds only its own shards and one whole tensor."""
        for name, checksum in self._state(step, _Contents).files.items():
            if name.startswith(part):
                path = self._path(step) / name
                try:
                    if checksum is not None and _checksum(path) != checksum:
                        raise self._damaged(step, f"{name} has changed since it was written")
                    with safe_open(path, "pt") as file:
                        yield from ((key, file.get_tensor(key)) for key in file.offset_keys())
                except (OSError, SafetensorError) as error:
                    raise self._damaged(step, f"{name} is missing or unreadable ({first_line(error)})") from error

    def _damaged(self, step: int, cause: str) -> DraftsmithError:
        return DraftsmithError(
            f"Could not read {self._path(step)}: {cause}. Remove that folder to resume from the one before it."
        )

    def _prune(self, position: Position) -> None:
        for step in self.steps()[: -self.keep]:
            if step != position.best_step:
                # The folder is renamed first, so that a kill cannot leave half a checkpoint under a checkpoint's name.
                self._path(step).rename(self.folder / f"{PARTIAL}{step}")
        for leftover in self.folder.glob(f"{PARTIAL}*"):
            remove(leftover)

    def _path(self, step: int) -> Path:
        return self.folder / f"step-{step:07d}"


def _own_share(trainee: Trainee, optimizer: torch.optim.Optimizer, ranks: Ranks) -> dict[str, dict[str, Tensor]]:
    """Copy the tensors that this rank writes to the host.

    Sharded tensors are gathered one at a time, and only the rank that owns a tensor keeps it.
    """
    trained = trainee.trained()
    owners = ranks.owners([weight.numel() for weight in trained.values()])
    share: dict[str, dict[str, Tensor]] = {"weights": {}, "optimizer": {}}
    for (name, weight), owner in zip(trained.items(), owners, strict=True):
        states = [("optimizer", f"{name}/{kind}", value) for kind, value in sorted(optimizer.state[weight].items())]
        for part, key, tensor in ("weights", name, weight.detach()), *states:
            joined = gather_full(tensor)
            if owner == ranks.rank:
                share[part][key] = joined.to("cpu", copy=True)
    return share


def _write_file(path: Path, tensors: dict[str, Tensor]) -> tuple[str, int]:
    with atomic(path) as partial:  # `atomic` also flushes the file from the machine that wrote it.
        save_file(tensors, partial)
        return path.name, _checksum(partial)


def _checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(1 << 24):
            checksum = zlib.crc32(block, checksum)
    return checksum
