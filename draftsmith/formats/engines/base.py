"""What a serving engine says of itself, beyond its format."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType
from typing import Any, Protocol

from draftsmith.errors import DraftsmithError
from draftsmith.files import writing
from draftsmith.formats import ENGINES
from draftsmith.formats.base import Contents, Format
from draftsmith.formats.engines.counters import Counters, DraftCounts
from draftsmith.formats.layouts import blocks, eagle, mtp_module
from draftsmith.formats.layouts.common import Config, Reader
from draftsmith.heads.methods.native_mtp import NativeMtp
from draftsmith.registry import alternatives

ADAPTED_MODEL = "adapted"  # Requests ask for this model if the target is a LoRA adapter.
# No engine's code for these families can hand over their inner layers.
UNTAPPED = frozenset({"cohere", "gemma2", "gpt2", "opt", "phimoe"})


class Server(Protocol):
    """A connection to a running engine."""

    def completion(self, prompt: Sequence[int], tokens: int, settings: Mapping[str, Any]) -> Any: ...

    def properties(self) -> dict[str, Any]: ...


@dataclass(frozen=True)
class Timing:
    """How far an answer has come, by the server's own clock."""

    prefilled: int  # the prompt's tokens that were not cached
    prefill_ms: float
    written: int
    writing_ms: float
    drafted: int


class ServingEngine(Format):
    title: str  # as its makers write it
    metrics_prefix: str
    metrics_advice: str  # how to start it so that it publishes its counters
    sampling_names: Mapping[str, str] = MappingProxyType(
        {}
    )  # its own, for those of our settings that it calls otherwise
    serves_on_cpus: bool = False  # Otherwise a run on a CPU is taken to be bound for a GPU.
    stopping_flag: str | None = None  # that stops a draft where the drafter is unsure, if it has one
    has_file_types: bool = False  # whether it converts models to files of a chosen precision
    reports_timings: bool = False  # whether `timings` can be used

    def __init__(self) -> None:
        self.engine = self.name

    def reader(self, config: Config) -> Reader | None:
        return blocks.reader(config) or eagle.reader(config)

    def write(self, folder: Path, contents: Contents) -> None:
        if isinstance(contents.drafter, NativeMtp):
            with writing(folder):
                mtp_module.write(folder, contents.drafter, contents.target)
        else:
            super().write(folder, contents)

    def counters(self, metrics: str) -> Counters:
        return Counters.parse(metrics, self.metrics_prefix)

    def draft_counts(self, before: Counters, after: Counters, tokens: int) -> DraftCounts:
        """`tokens` were returned between the readings, without each answer's first. The default names are vLLM's."""
        counted = after.sums - before.sums
        names = "drafts", "draft_tokens", "accepted_tokens"
        return DraftCounts(*(counted[f"spec_decode_num_{name}"] for name in names))

    def file_type(self, name: str) -> str:
        """Check a file type that the user names, and return it in the engine's spelling."""
        raise NotImplementedError(f"{self.title} has no file types")

    def served_file_type(self, server: Server) -> str | None:
        """Return the file type of the target that a server runs."""
        return None

    def timings(self, server: Server, prompt: Sequence[int], tokens: int) -> list[Timing]:
        """Have the server write exactly `tokens` tokens, and return its timing at each."""
        raise NotImplementedError(f"{self.title} reports no timings")


def engines_with_file_types() -> list[ServingEngine]:
    return [engine for engine in ENGINES.values() if engine.has_file_types]


def checked_file_type(engine: str | None, name: str | None, flag: str) -> str | None:
    """Check the file type that the user gave with `flag`, and return it in the engine's spelling."""
    if name is None:
        return None
    if not (engine and ENGINES[engine].has_file_types):
        engines = alternatives(other.title for other in engines_with_file_types())
        raise DraftsmithError(f"{flag} is the type of a GGUF file, and so goes only with {engines}.")
    return ENGINES[engine].file_type(name)
