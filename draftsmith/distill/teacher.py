"""The teacher, which writes a drafter's training answers and gives the target's hidden states for them.

It is either the target in this process or the target in vLLM servers (`served/`).
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar, Protocol

from draftsmith.decode.engine import Engine
from draftsmith.decode.sequence import Generation, Request
from draftsmith.models.loading.target import Target
from draftsmith.models.model import Features


class Writer(Protocol):
    """Answers many requests at once, without speculation. The methods mean what those of an `Engine` do."""

    target: Target
    slots: int
    taps: Sequence[int]

    def __len__(self) -> int: ...
    def add(self, request: Request) -> Generation: ...
    def remove(self, generation: Generation) -> None: ...
    def step(self) -> list[Generation]: ...
    def run(self, requests: Sequence[Request]) -> list[Generation]: ...
    def generations(self) -> list[Generation]: ...


class Teacher(ABC):
    target: Target
    # A remote teacher does not use the trainer's device, so any thread may ask it ahead of time. It can also be lost.
    is_remote: ClassVar[bool] = False

    @abstractmethod
    def writer(self, slots: int, taps: Sequence[int] = ()) -> Writer:
        """Return a writer whose generations keep the features at `taps`, if their requests ask for that."""

    @abstractmethod
    def features(self, sequences: Sequence[Sequence[int]], taps: Sequence[int]) -> Sequence[Features | None]:
        """Return the features of each sequence, or None for one that a server refuses.

        All the ranks that share the target call this together.
        """

    def cache_key(self, cache: Path) -> tuple[str, ...]:
        """Return what decides this teacher's output, besides the target's fingerprint and how it was loaded."""
        return ()

    def hold_to(self, run: Path, is_resumed: bool) -> None:  # noqa: B027
        """Make sure that the run in this folder keeps the teacher with which it began."""

    def close(self) -> None:  # noqa: B027
        """Release whatever the teacher holds outside this process."""


class LocalTeacher(Teacher):
    def __init__(self, target: Target) -> None:
        self.target = target

    def writer(self, slots: int, taps: Sequence[int] = ()) -> Writer:
        return Engine(self.target, slots=slots, taps=taps)

    def features(self, sequences: Sequence[Sequence[int]], taps: Sequence[int]) -> list[Features]:
        return self.target.lm.features(sequences, taps)
