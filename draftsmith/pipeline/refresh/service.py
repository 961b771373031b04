"""The folder of a drafter in service: its generations, and the link to the current one.

A generation's record is written when it is decided, and the link is switched after that. So a kill at any moment
leaves `current` on a whole drafter, and the next refresh finishes or repeats what was left.
"""

import shutil
import time
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from draftsmith.errors import DraftsmithError
from draftsmith.files import PARTIAL, atomic, read_record, remove, write_record
from draftsmith.formats.folder import RUN

FORMAT_VERSION = 1
CURRENT, GENERATIONS, EXPORT = "current", "generations", "export"
_RECORD, _PLAN, _REQUESTS = "generation.json", "plan.json", "requests.json"
_NOT_THE_DRAFTERS = ".*", RUN, "checkpoints", "corpus", "earlier", "continuation", EXPORT


@dataclass(frozen=True, kw_only=True)
class Generation:
    """The record of one refresh, or for number 0 of the drafter that was first in service."""

    number: int
    parent: int | None = None
    target: str
    weights: str  # a digest of the target's files, if they are local
    engine: str | None  # that it is exported for
    promoted: bool
    time: float = field(default_factory=time.time)
    rows: int = 0  # the new requests that it was given
    on_newest: dict[str, Any] | None = None  # its comparison with its parent, on the newest requests
    on_earlier: dict[str, Any] | None = None  # likewise, on its ancestors' held-out prompts
    command: str | None = None  # that serves it from `current`
    is_settled: bool = False  # Its files have been tidied and, if it was promoted, exported and put in service.


@dataclass(frozen=True)
class Plan:
    """What a refresh that has begun was asked to do. The same request resumes it."""

    request: str
    recipe: dict[str, Any]
    rows: int


@dataclass(frozen=True)
class _Requests:
    digests: list[str]


class Service:
    def __init__(self, path: Path) -> None:
        self.path, self.link = path, path / CURRENT

    def check(self) -> None:
        is_ours = (self.path / GENERATIONS).is_dir()
        if self.path.is_file() or not (is_ours or all(entry.name.startswith(".") for entry in self.path.glob("*"))):
            raise DraftsmithError(f"{self.path} holds files that no refresh wrote. Choose another --out.")

    def folder(self, number: int) -> Path:
        return self.path / GENERATIONS / f"{number:04d}"

    def drafter(self, number: int) -> Path:
        return self.folder(number) / "drafter"

    def generations(self) -> list[Generation]:
        files = (self.path / GENERATIONS).glob(f"[0-9]*/{_RECORD}")
        return sorted((read_record(file, FORMAT_VERSION, Generation) for file in files), key=lambda found: found.number)

    def current(self) -> Generation:
        """A rollback is made by pointing the link at an earlier generation."""
        promoted = (found for found in self.generations() if found.promoted)
        linked = [found for found in promoted if self.drafter(found.number).resolve() == self.link.resolve()]
        if not (linked and self.link.exists()):
            raise DraftsmithError(
                f"{self.link} does not point to a generation's drafter. Restore it, as in "
                f"`ln -sfn {GENERATIONS}/0000/drafter {self.link}`."
            )
        return linked[0]

    def ancestry(self, generation: Generation) -> list[int]:
        """Return the numbers of the generation and of those that it was trained on from, the newest first."""
        parents, numbers = {found.number: found.parent for found in self.generations()}, [generation.number]
        while (parent := parents.get(numbers[-1])) in parents:
            numbers.append(parent)
        return numbers

    def record(self, generation: Generation) -> None:
        write_record(self.folder(generation.number) / _RECORD, FORMAT_VERSION, generation)

    def plan(self, number: int) -> Plan | None:
        file = self.folder(number) / _PLAN
        return read_record(file, FORMAT_VERSION, Plan) if file.is_file() else None

    def save_plan(self, number: int, plan: Plan, requests: list[str]) -> None:
        write_record(self.folder(number) / _REQUESTS, FORMAT_VERSION, _Requests(requests))
        write_record(self.folder(number) / _PLAN, FORMAT_VERSION, plan)

    def requests(self, numbers: list[int]) -> set[str]:
        """Return the digests of the requests that were new to these generations."""
        files = (self.folder(number) / _REQUESTS for number in numbers)
        return {key for file in files if file.is_file() for key in read_record(file, FORMAT_VERSION, _Requests).digests}

    def adopt(self, drafter: Path) -> None:
        """Copy a drafter in as generation 0."""
        with atomic(self.drafter(0)) as partial:
            ignored = shutil.ignore_patterns(*_NOT_THE_DRAFTERS)
            shutil.copytree(drafter, partial, ignore=ignored, copy_function=shutil.copyfile)

    def settle(self, generation: Generation, command: str | None) -> Generation:
        """Put a promoted generation in service, and drop what was needed only to train it."""
        drafter = self.drafter(generation.number)
        for unneeded in (
            [drafter / "checkpoints", drafter / "corpus", drafter / RUN] if generation.promoted else [drafter]
        ):
            remove(unneeded)
        if generation.promoted:
            (staged := self.path / f"{PARTIAL}{CURRENT}").unlink(missing_ok=True)
            staged.symlink_to(drafter.relative_to(self.path), target_is_directory=True)
            staged.replace(self.link)
        self.record(settled := replace(generation, command=command, is_settled=True))
        return settled
