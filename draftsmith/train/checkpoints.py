"""Checkpoints: whole tensors in safetensors, so a run can resume on any number of ranks and nothing is unpickled."""

from dataclasses import asdict, dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from draftsmith.errors import DraftsmithError
from draftsmith.files import PARTIAL, atomic, read_versioned, remove, write_json
from draftsmith.train.ranks import Ranks, laid_out_like, whole
from draftsmith.train.trainee import Trainee

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Position:
    """Where a run stands."""

    step: int
    steps: int
    best_step: int | None = None
    best_loss: float | None = None


class Checkpoints:
    def __init__(self, folder: Path, keep: int) -> None:
        self.folder, self.keep = folder, keep

    def steps(self) -> list[int]:
        return sorted(int(path.name[5:]) for path in self.folder.glob("step-*") if path.name[5:].isdigit())

    def position(self) -> Position | None:
        if steps := self.steps():
            return Position(**read_versioned(self._path(steps[-1]) / "state.json", FORMAT_VERSION))
        return None

    def save(self, position: Position, trainee: Trainee, optimizer: torch.optim.Optimizer, ranks: Ranks) -> None:
        weights: dict[str, Tensor] = {}
        moments: dict[str, Tensor] = {}
        for name, weight in trainee.trained().items():
            weights[name] = whole(weight.detach()).cpu()
            moments |= {f"{name}/{kind}": whole(value).cpu() for kind, value in optimizer.state[weight].items()}
        if ranks.is_main and position.step not in self.steps():
            with atomic(self._path(position.step)) as partial:
                partial.mkdir()
                save_file(weights, partial / "weights.safetensors")
                save_file(moments, partial / "optimizer.safetensors")
                write_json(partial / "state.json", {"format_version": FORMAT_VERSION, **asdict(position)})
            self._prune(position)
        ranks.gather(None)

    @torch.no_grad()
    def load_weights(self, step: int, trainee: Trainee) -> None:
        stored, trained = self._read(step, "weights"), trainee.trained()
        if {name: each.shape for name, each in stored.items()} != {name: each.shape for name, each in trained.items()}:
            raise DraftsmithError(f"{self._path(step)} holds other weights than this recipe trains. Use a new --out.")
        for name, weight in trained.items():
            weight.copy_(laid_out_like(stored[name], weight))

    def load_optimizer(self, step: int, trainee: Trainee, optimizer: torch.optim.Optimizer) -> None:
        trained = trainee.trained()
        for key, value in self._read(step, "optimizer").items():
            name, _, kind = key.rpartition("/")
            weight = trained[name]
            optimizer.state[weight][kind] = laid_out_like(value, weight) if value.ndim else value.to(weight.device)

    def _read(self, step: int, part: str) -> dict[str, Tensor]:
        try:
            return load_file(self._path(step) / f"{part}.safetensors")
        except (OSError, SafetensorError) as error:
            raise DraftsmithError(
                f"Could not read {self._path(step)}: {error}. Remove that folder to resume from the one before it."
            ) from error

    def _prune(self, position: Position) -> None:
        for step in self.steps()[: -self.keep]:
            if step != position.best_step:
                # Renamed first, so that a kill cannot leave half a checkpoint under a checkpoint's name.
                self._path(step).rename(self.folder / f"{PARTIAL}{step}")
        for leftover in self.folder.glob(f"{PARTIAL}*"):
            remove(leftover)

    def _path(self, step: int) -> Path:
        return self.folder / f"step-{step:07d}"
